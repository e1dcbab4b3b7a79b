"""The result of an evaluation: its rows and settings, and registering its best."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from rl_tracking.errors import RLTrackingError
from rl_tracking.evaluation._baselines import Baselines
from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation.episodes._episode import are_competitive
from rl_tracking.evaluation.tables._board_text import layout_of_a_board
from rl_tracking.evaluation.tables._publishing import (
    Measured,
    measurement,
    register_winner,
    store_for,
)
from rl_tracking.evaluation.tables._rows import Row, rows_of
from rl_tracking.evaluation.tables._table import Layout, ResultTable
from rl_tracking.evaluation.workers._batch import BorrowedOpponents
from rl_tracking.results import RETURN, PlainConfig
from rl_tracking.scores import BROKEN, Measurement
from rl_tracking.selection import ScoreStandings
from rl_tracking.utils.spreadsheets import spreadsheet_text

if TYPE_CHECKING:
    import pandas as pd


class Leaderboard(ResultTable[Row]):
    """The result of `evaluate_checkpoints` or `select_best`: a row for each checkpoint.

    The best comes first, then any baselines, and those that failed come last. Print it, or use
    `best` or `to_pandas()`.
    """

    _done, _kind = "evaluated", "evaluation"

    def __init__(
        self,
        evaluator: Evaluator,
        baselines: Baselines,
        counts: Mapping[str, int],
        selection: ScoreStandings | None = None,
    ) -> None:
        rows, self._episodes = rows_of(evaluator, baselines, selection)
        settings = settings_of(evaluator) | {name: int(count) for name, count in counts.items()}
        super().__init__(evaluator, rows, settings)
        self._is_selection, self._secret_keys = selection is not None, evaluator.options.secrets
        labels = [candidate.label for candidate in evaluator.candidates]
        self._envs = {labels[index]: each for index, each in evaluator.places.items()}
        self._played_on = settings["env"]
        steps = evaluator.options.max_episode_steps
        if steps < EvaluationOptions.max_episode_steps and any(row.capped for row in rows):
            self._envs = {label: each.cut_at(steps) for label, each in self._envs.items()}
            self._played_on = f"{settings['env']} cut at {steps} steps"

    def episodes_to_pandas(self) -> "pd.DataFrame":
        """One row for each episode."""
        import pandas as pd

        return pd.DataFrame(self._episodes)

    def register_best(
        self, name: str, *, tracking_uri: str | None = None, registry_uri: str | None = None
    ) -> int:
        """Make the best checkpoint a version of the model `name`, and return its number."""
        best, uris = self.best, store_for(self._uris, tracking_uri, registry_uri)
        if best.fitness and best.limits == BROKEN:
            raise RLTrackingError(
                "No checkpoint meets the limits, so none is registered. The closest is "
                f"{best.checkpoint}: {best.fitness.unmet_text} log_model registers it all the same."
            )
        candidate = next(each for each in self._candidates if each.label == best.checkpoint)
        source = "select_best" if self._is_selection else "evaluate_checkpoints"
        score = replace(self._score(best, opponents=""), source=source)
        return register_winner(candidate, score, name, uris, self._secret_keys)

    def _score(self, row: Row, opponents: str) -> Measurement:
        task, interval = self._envs[row.checkpoint].task, (row.mean, row.ci_low, row.ci_high)
        settings = {**self._settings, "env": self._played_on}
        return measurement(interval, row.episodes, settings, task, opponents, row.fitness, row.span)

    def files(self) -> dict[str, str]:
        """The tables as the text of files, by name."""
        return {
            "leaderboard.csv": self.to_csv(),
            "leaderboard.json": self.to_json(),
            "episodes.csv": spreadsheet_text(self.episodes_to_pandas()),
        }

    def _measured(self, row: Row) -> Measured | None:
        if row.baseline:
            return None
        return Measured(
            row.checkpoint,
            self._score(row, row.opponents),
            {"mean": row.mean, "ci_low": row.ci_low, "ci_high": row.ci_high, **row.metrics},
            self._envs[row.checkpoint],
            row.opponents,
            is_placed_by_order=self._is_selection or bool(row.limits),
        )

    def _layout(self) -> Layout:
        return layout_of_a_board(self._rows, self._settings)

    def _records(self) -> list[dict[str, Any]]:
        rows = [row.columns() for row in self._rows]
        names = dict.fromkeys(name for row in rows for name in row if name != "error")
        if not self._is_selection:
            del names["selection_mean"], names["selection_episodes"]
        for name in ("distinct_games", "opponents", "baseline", "limits"):
            if not any(row[name] for row in rows):
                del names[name]
        return [{name: row.get(name, math.nan) for name in (*names, "error")} for row in rows]


def settings_of(evaluator: Evaluator) -> dict[str, Any]:
    """How the episodes were played, as plain data with secrets masked."""
    options = evaluator.options
    plain = partial(PlainConfig, keys=options.secrets, known=evaluator.secrets)
    scenarios = {name: plain(own).data for name, own in (options.scenarios or {}).items()}
    # Configs that differ only in a seed or a port are one task, which the first describes.
    places = [evaluator.places[index] for index in sorted(evaluator.places, reverse=True)]
    envs = list({place.task: place.env for place in places}.values())
    return {
        "env": envs[0] if len(envs) == 1 else f"{len(envs)} different envs",
        "env_config": plain(options.env_config or {}).data,
        "metric": evaluator.metric,
        "mode": options.mode,
        "deterministic": bool(options.deterministic),
        "max_episode_steps": int(options.max_episode_steps),
        "batch_size": int(options.batch_size or evaluator.slots),
        **({"scenarios": scenarios, "aggregate": options.aggregate} if scenarios else {}),
        **({"require": dict(options.require)} if options.require else {}),
        **({} if evaluator.is_paired else {"paired": False}),
        **{name: value for name, value in _game_settings(evaluator).items() if value},
    }


def _game_settings(evaluator: Evaluator) -> dict[str, Any]:
    episodes, module = [e for own in evaluator.episodes for e in own], evaluator.options.module
    opponent = evaluator.opponent if episodes else None
    is_sum = evaluator.metric == RETURN and isinstance(opponent, BorrowedOpponents | None)
    sums = {episode.total_reward for episode in episodes}
    return {
        "module": module and str(module),
        "opponent": opponent and opponent.name,
        "opening_moves": max(
            (participants.opening_moves for participants in evaluator.participants.values()),
            default=0,
        ),
        "returns_cancel": is_sum and len(sums) == 1 and are_competitive(episodes),
    }
