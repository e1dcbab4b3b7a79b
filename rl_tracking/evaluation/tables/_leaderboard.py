"""The result of an evaluation, to look at, export or publish."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rl_tracking.evaluation._sources import Candidate
from rl_tracking.evaluation.episodes._episode import PlayedTask
from rl_tracking.evaluation.tables._display import leaderboard_layout
from rl_tracking.evaluation.tables._publishing import (
    Measured,
    publish,
    register_winner,
    remeasurement_of,
    store_for,
)
from rl_tracking.evaluation.tables._standings import Row
from rl_tracking.evaluation.tables._table import Layout, ResultTable
from rl_tracking.store import connect
from rl_tracking.utils.spreadsheets import spreadsheet_text

if TYPE_CHECKING:
    import pandas as pd


class Leaderboard(ResultTable[Row]):
    """The result of `evaluate_checkpoints` or `select_best`: a row for each checkpoint.

    The best comes first, and those that failed come last. Print it, or use `best` or `to_pandas()`.
    """

    _done = "evaluated"

    def __init__(
        self,
        rows: Sequence[Row],
        episodes: Sequence[Mapping[str, Any]],
        settings: Mapping[str, Any],
        candidates: Sequence[Candidate],
        uris: tuple[str | None, str | None],
        tasks: Mapping[str, PlayedTask],
        secret_keys: Sequence[str] = (),
    ) -> None:
        super().__init__(rows, settings)
        self._episodes = episodes
        self._candidates = {candidate.label: candidate for candidate in candidates}
        self._uris, self._secret_keys = uris, secret_keys
        self._tasks = tasks  # What each checkpoint played

    def episodes_to_pandas(self) -> "pd.DataFrame":
        """One row for each episode."""
        import pandas as pd

        return pd.DataFrame(self._episodes)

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
                self._tasks[row.checkpoint],
                row.opponents,
            )
            for row in self._rows
            if not row.error
        ]
        candidates, files = list(self._candidates.values()), leaderboard_files(self)
        client = connect(*store_for(self._uris, tracking_uri, registry_uri), create=True)
        names = experiment_name, run_name
        return publish(client, "evaluation", measured, candidates, self._settings, files, *names)

    def register_best(
        self, name: str, *, tracking_uri: str | None = None, registry_uri: str | None = None
    ) -> int:
        """Make the best checkpoint a version of the model `name`, and return its number."""
        best, uris = self.best, store_for(self._uris, tracking_uri, registry_uri)
        candidate = self._candidates[best.checkpoint]
        task = self._tasks[best.checkpoint].task
        return register_winner(candidate, best, self._settings, task, name, uris, self._secret_keys)

    def _layout(self) -> Layout:
        return leaderboard_layout(self._rows, self._settings)

    def _records(self) -> list[dict[str, Any]]:
        rows = [row.columns() for row in self._rows]
        names = dict.fromkeys(name for row in rows for name in row if name != "error")
        if "budget" not in self._settings:
            del names["selection_mean"], names["selection_episodes"]
        for name in ("distinct_games", "opponents"):
            if not any(row[name] for row in rows):
                del names[name]
        return [{name: row.get(name, math.nan) for name in (*names, "error")} for row in rows]


def leaderboard_files(board: Leaderboard) -> dict[str, str]:
    """A leaderboard as the artifacts of a run, by name."""
    return {
        "leaderboard.csv": board.to_csv(),
        "leaderboard.json": board.to_json(),
        "episodes.csv": spreadsheet_text(board.episodes_to_pandas()),
    }
