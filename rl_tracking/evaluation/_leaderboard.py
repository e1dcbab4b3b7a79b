"""The result of an evaluation, to look at, export or publish."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rl_tracking._spreadsheets import json_text, spreadsheet_text, written
from rl_tracking.errors import CheckpointError
from rl_tracking.evaluation._display import as_html, as_text, leaderboard_layout
from rl_tracking.evaluation._episode import PlayedTask
from rl_tracking.evaluation._publishing import (
    Measured,
    publish,
    register_winner,
    remeasurement_of,
    store_for,
)
from rl_tracking.evaluation._sources import Candidate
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
        return written(spreadsheet_text(self.to_pandas()), path)

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return the rows as a JSON list, and write it to `path` if one is given."""
        return written(json_text(self._records()), path)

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
        measured = [
            Measured(
                row.checkpoint,
                remeasurement_of(row, self._settings),
                {"mean": row.mean, "ci_low": row.ci_low, "ci_high": row.ci_high, **row.metrics},
                self._tasks.get(row.checkpoint),
                row.opponents,
            )
            for row in self._rows
            if not row.error
        ]
        candidates, files = list(self._candidates.values()), files_of(self)
        client = connect(*store_for(self._uris, tracking_uri, registry_uri), create=True)
        names = experiment_name, run_name
        return publish(client, "evaluation", measured, candidates, self._settings, files, *names)

    def register_best(
        self, name: str, *, tracking_uri: str | None = None, registry_uri: str | None = None
    ) -> int:
        """Make the best checkpoint a version of the model `name`, and return its number."""
        best, uris = self.best, store_for(self._uris, tracking_uri, registry_uri)
        candidate = self._candidates[best.checkpoint]
        task = self._tasks[best.checkpoint].task if self._tasks else None
        return register_winner(candidate, best, self._settings, task, name, *uris)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return as_text(leaderboard_layout(self._rows, self._settings))

    def _repr_html_(self) -> str:
        return as_html(leaderboard_layout(self._rows, self._settings))

    def _records(self) -> list[dict[str, Any]]:
        rows = [row.columns() for row in self._rows]
        names = dict.fromkeys(name for row in rows for name in row if name != "error")
        if "budget" not in self._settings:
            del names["selection_mean"], names["selection_episodes"]
        for name in ("distinct_games", "opponents"):
            if not any(row[name] for row in rows):
                del names[name]
        return [{name: row.get(name, math.nan) for name in (*names, "error")} for row in rows]


def files_of(board: Leaderboard) -> dict[str, str]:
    """A leaderboard as the artifacts of a run, by name."""
    return {
        "leaderboard.csv": board.to_csv(),
        "leaderboard.json": board.to_json(),
        "episodes.csv": spreadsheet_text(board.episodes_to_pandas()),
    }
