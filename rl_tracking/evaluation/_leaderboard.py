"""The result of an evaluation, to look at, export or publish."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_tracking.errors import CheckpointError
from rl_tracking.evaluation._display import as_html, as_text
from rl_tracking.evaluation._episode import PlayedTask
from rl_tracking.evaluation._publishing import publish, register_winner
from rl_tracking.evaluation._sources import Candidate
from rl_tracking.evaluation._spreadsheets import spreadsheet_text
from rl_tracking.evaluation._standings import Row
from rl_tracking.store import connect

if TYPE_CHECKING:
    import pandas as pd


class Leaderboard:
    """Checkpoints best first, then those that failed.

    It comes from `evaluate_checkpoints` or `select_best`.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        episodes: Sequence[Mapping[str, Any]],
        settings: Mapping[str, Any],
        candidates: Sequence[Candidate],
        uris: tuple[str | None, str | None],
        tasks: Mapping[str, PlayedTask] | None = None,
    ) -> None:
        self._rows, self._episodes, self._settings = list(rows), episodes, settings
        self._candidates = {candidate.label: candidate for candidate in candidates}
        self._uris = uris
        self._tasks = tasks or {}  # What each checkpoint played

    @property
    def best(self) -> Row:
        """The first row. `load_model(board.best.checkpoint)` loads it."""
        if error := self._rows[0].error:
            raise CheckpointError(f"No checkpoint could be evaluated. The first said: {error}")
        return self._rows[0]

    @property
    def settings(self) -> dict[str, Any]:
        """How the episodes were played, with secrets masked."""
        return dict(self._settings)

    def to_pandas(self) -> "pd.DataFrame":
        """One row for each checkpoint."""
        import pandas as pd

        return pd.DataFrame(self._records())

    def episodes_to_pandas(self) -> "pd.DataFrame":
        """One row for each episode."""
        import pandas as pd

        return pd.DataFrame(self._episodes)

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return the table as CSV, and write it to `path` if one is given."""
        return _written(spreadsheet_text(self.to_pandas()), path)

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return the rows as a JSON list, and write it to `path` if one is given."""
        records = [
            {name: None if _is_not_finite(value) else value for name, value in record.items()}
            for record in self._records()
        ]
        return _written(json.dumps(records, indent=2) + "\n", path)

    def publish(
        self,
        experiment_name: str | None = None,
        *,
        run_name: str | None = None,
        tracking_uri: str | None = None,
        registry_uri: str | None = None,
    ) -> str:
        """Store the table and every episode in a new MLflow run, and return the run's id.

        Registered versions get `eval_*` tags; their `score` from training stays as it is. If they
        played their own task and objective, the result ranks them from now on. Nothing is deleted.
        """
        files = files_of(self)
        client = connect(*self._store(tracking_uri, registry_uri), create=True)
        return publish(
            client,
            self._rows,
            self._candidates,
            self._tasks,
            self._settings,
            files,
            experiment_name,
            run_name,
        )

    def register_best(
        self, name: str, *, tracking_uri: str | None = None, registry_uri: str | None = None
    ) -> int:
        """Make the best checkpoint a version of the model `name`, and return its number."""
        best, uris = self.best, self._store(tracking_uri, registry_uri)
        candidate = self._candidates[best.checkpoint]
        task = self._tasks[best.checkpoint].task if self._tasks else None
        return register_winner(candidate, best, self._settings, task, name, *uris)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return as_text(self._rows, self._settings)

    def _repr_html_(self) -> str:
        return as_html(self._rows, self._settings)

    def _store(self, tracking: str | None, registry: str | None) -> tuple[str | None, str | None]:
        """The store's URIs. A registry goes with its tracking store, so a new one inherits none."""
        return (tracking, registry) if tracking else (self._uris[0], registry or self._uris[1])

    def _records(self) -> list[dict[str, Any]]:
        rows = [row.columns() for row in self._rows]
        names = dict.fromkeys(name for row in rows for name in row if name != "error")
        if "budget" not in self._settings:
            del names["selection_mean"], names["selection_episodes"]
        return [{name: row.get(name, math.nan) for name in (*names, "error")} for row in rows]


def files_of(board: Leaderboard) -> dict[str, str]:
    """A leaderboard as the artifacts of a run, by name."""
    return {
        "leaderboard.csv": board.to_csv(),
        "leaderboard.json": board.to_json(),
        "episodes.csv": spreadsheet_text(board.episodes_to_pandas()),
    }


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _written(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8", errors="backslashreplace")
    return text
