"""The result of an evaluation: from played episodes to rows, and what is said beneath them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation.episodes._episode import (
    OPPONENT,
    Episode,
    are_competitive,
    are_repeats,
    distinct_games,
    scores_of,
)
from rl_tracking.evaluation.tables._publishing import (
    Measured,
    measurement,
    register_winner,
    store_for,
)
from rl_tracking.evaluation.tables._table import (
    ROWS_SHOWN,
    UNPAIRED,
    Layout,
    ResultTable,
    layout_of,
)
from rl_tracking.evaluation.workers._batch import BorrowedOpponents
from rl_tracking.results import CUSTOM, MODULES, RATES, RETURN, Metric, PlainConfig
from rl_tracking.scores import Measurement, actions_word, direction, merit
from rl_tracking.selection import (
    Estimate,
    ScoreStandings,
    estimate,
    paired_difference,
)
from rl_tracking.utils.spreadsheets import spreadsheet_text
from rl_tracking.utils.student import what_is_unseen
from rl_tracking.utils.text import interval_text, number_text

if TYPE_CHECKING:
    import pandas as pd

NAN = math.nan
_MOST_MODULES = 3


@dataclass(frozen=True)
class Row:
    """One checkpoint's line of a leaderboard. `row.mean` and `row["mean"]` are the same."""

    checkpoint: str
    mean: float = NAN
    ci_low: float = NAN
    ci_high: float = NAN
    std: float = NAN
    q10: float = NAN
    episodes: int = 0
    diff: float = NAN
    diff_low: float = NAN
    diff_high: float = NAN
    length_mean: float = NAN
    capped: int = 0
    selection_mean: float = NAN
    selection_episodes: int = 0
    distinct_games: int = 0
    opponents: str = ""
    metrics: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None

    def __getitem__(self, column: str) -> Any:
        return self.columns()[column]

    def columns(self) -> dict[str, Any]:
        own = {
            name: value for name, value in vars(self).items() if name not in ("metrics", "error")
        }
        return {**own, **self.metrics, "error": self.error}


class Leaderboard(ResultTable[Row]):
    """The result of `evaluate_checkpoints` or `select_best`: a row for each checkpoint.

    The best comes first, and those that failed come last. Print it, or use `best` or `to_pandas()`.
    """

    _done, _kind = "evaluated", "evaluation"

    def __init__(
        self,
        evaluator: Evaluator,
        counts: Mapping[str, int],
        selection: ScoreStandings | None = None,
    ) -> None:
        rows, self._episodes = _rows_of(evaluator, selection)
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
        candidate = next(each for each in self._candidates if each.label == best.checkpoint)
        source = "select_best" if self._is_selection else "evaluate_checkpoints"
        score = replace(self._score(best, opponents=""), source=source)
        return register_winner(candidate, score, name, uris, self._secret_keys)

    def _score(self, row: Row, opponents: str) -> Measurement:
        task, interval = self._envs[row.checkpoint].task, (row.mean, row.ci_low, row.ci_high)
        settings = {**self._settings, "env": self._played_on}
        return measurement(interval, row.episodes, settings, task, opponents)

    def files(self) -> dict[str, str]:
        """The tables as the text of files, by name."""
        return {
            "leaderboard.csv": self.to_csv(),
            "leaderboard.json": self.to_json(),
            "episodes.csv": spreadsheet_text(self.episodes_to_pandas()),
        }

    def _measured(self, row: Row) -> Measured:
        return Measured(
            row.checkpoint,
            self._score(row, row.opponents),
            {"mean": row.mean, "ci_low": row.ci_low, "ci_high": row.ci_high, **row.metrics},
            self._envs[row.checkpoint],
            row.opponents,
            is_placed_by_order=self._is_selection,
        )

    def _layout(self) -> Layout:
        return _layout(self._rows, self._settings)

    def _records(self) -> list[dict[str, Any]]:
        rows = [row.columns() for row in self._rows]
        names = dict.fromkeys(name for row in rows for name in row if name != "error")
        if not self._is_selection:
            del names["selection_mean"], names["selection_episodes"]
        for name in ("distinct_games", "opponents"):
            if not any(row[name] for row in rows):
                del names[name]
        return [{name: row.get(name, math.nan) for name in (*names, "error")} for row in rows]


def _rows_of(
    evaluator: Evaluator, selection: ScoreStandings | None
) -> tuple[list[Row], list[dict[str, Any]]]:
    """A row for each candidate, and a record for each episode.

    In a `selection`, the winner's last episodes measure it, and the others chose it.
    """
    if selection:
        scores, final = selection.scores, selection.final_episodes
    else:
        played = {index: estimate(evaluator.scores(index)) for index in sorted(evaluator.places)}
        scores, final = dict(sorted(played.items(), key=lambda each: -each[1].mean)), 0
    labels = [candidate.label for candidate in evaluator.candidates]
    rows, records, winner = list[Row](), [], next(iter(scores), 0)
    for index, score in scores.items():
        episodes = evaluator.episodes[index]
        split = len(episodes) - final if index == winner else len(episodes)
        row = _row(evaluator, index, episodes[split:] or episodes, score)
        if final:
            chosen_by = list(evaluator.values(index)[:split])
            row = replace(row, selection_mean=_mean(chosen_by), selection_episodes=split)
        mean, low, high = _difference(evaluator, index, winner, final)
        rows.append(replace(row, diff=mean, diff_low=low, diff_high=high))
        for position, episode in enumerate(episodes):
            phase = {"phase": "selection" if position < split else "final"} if final else {}
            records.append({"checkpoint": labels[index], **phase, **episode_record(episode)})
    rows += [Row(labels[index], error=error) for index, error in sorted(evaluator.errors.items())]
    return rows, records


def _row(evaluator: Evaluator, index: int, reported: Sequence[Episode], score: Estimate) -> Row:
    """A candidate's own columns. In `score`, higher is better."""
    metric = evaluator.metric_of(index)
    values = scores_of(reported, metric)
    mean, *ends = merit(np.array(score), evaluator.options.mode).tolist()
    if are_repeats(evaluator.episodes[index]):  # They count as one, which has no interval.
        ends = [NAN]
    return Row(
        evaluator.candidates[index].label,
        mean=mean,
        ci_low=min(ends),
        ci_high=max(ends),
        std=float(np.std(values, ddof=1)) if len(values) > 1 else NAN,
        q10=float(np.quantile(values, 0.1)),
        episodes=len(values),
        length_mean=_mean([episode.length for episode in reported]),
        capped=sum(episode.capped for episode in reported),
        distinct_games=distinct_games(reported),
        opponents=evaluator.opponents_of(index),
        metrics=_other_means(reported, metric),
    )


def _difference(evaluator: Evaluator, index: int, winner: int, final: int) -> Estimate:
    """A candidate's scores less the winner's, on the seeds before the winner's `final` ones."""
    own, best = (
        (evaluator.opponents_of(each), evaluator.places[each].task) for each in (index, winner)
    )
    if own != best:  # The same seed is no help.
        return Estimate(NAN, NAN, NAN)
    shared = evaluator.values(winner)[: len(evaluator.episodes[winner]) - final]
    gap = (
        paired_difference(evaluator.values(index), shared)
        if len(shared)
        else Estimate(0.0, 0.0, 0.0)
    )
    if all(are_repeats(evaluator.episodes[each]) for each in (index, winner)):
        return Estimate(gap.mean, NAN, NAN)
    return gap


def episode_record(episode: Episode) -> dict[str, Any]:
    """An episode as a row of a table."""
    return {
        "seed": episode.seed,
        RETURN: episode.total_reward,
        "length": episode.length,
        "capped": episode.capped,
        **{f"agents/{agent}/return": value for agent, value in episode.agent_returns.items()},
        **{str(metric): episode.score(metric) for metric in _of_modules(episode, RETURN)},
        **{f"custom_metrics/{name}": value for name, value in episode.metrics.items()},
        **({"seats": episode.seats} if episode.modules else {}),
        **({} if episode.outcome is None else {"outcome": episode.outcome}),
    }


def _of_modules(episode: Episode, what: str) -> list[Metric]:
    return [Metric(MODULES, what, module) for module in sorted(set(episode.modules.values()))]


def _other_means(episodes: Sequence[Episode], metric: Metric) -> dict[str, float]:
    records = [episode_record(episode) for episode in episodes]
    for episode, record in zip(episodes, records, strict=True):
        for agent, module in episode.modules.items():
            # An agent's column says how the checkpoint does on that seat.
            if module == OPPONENT and episode.outcome is not None:
                record.pop(f"agents/{agent}/return", None)
    names = sorted({name for record in records for name in record if "/" in name})
    if not metric.is_return:
        names.insert(0, RETURN)
    means = {f"{name}_mean": _mean([record.get(name, NAN) for record in records]) for name in names}
    rates = [Metric.asked_for(rate) for rate in RATES if episodes[0].outcome is not None]
    if are_competitive(episodes) or (rates and episodes[0].sides):
        of_modules = {each for e in episodes for rate in RATES for each in _of_modules(e, rate)}
        rates += sorted(of_modules, key=str)
    return means | {str(rate): _mean([each.score(rate) for each in episodes]) for rate in rates}


def _mean(values: list[float]) -> float:
    """The mean of the values that exist: an agent may be absent, and a metric may not apply."""
    present = [value for value in values if not math.isnan(value)]
    return float(np.mean(present)) if present else NAN


def settings_of(evaluator: Evaluator) -> dict[str, Any]:
    """How the episodes were played, as plain data with secrets masked."""
    options = evaluator.options
    # Configs that differ only in a seed or a port are one task, which the first describes.
    places = [evaluator.places[index] for index in sorted(evaluator.places, reverse=True)]
    envs = list({place.task: place.env for place in places}.values())
    return {
        "env": envs[0] if len(envs) == 1 else f"{len(envs)} different envs",
        "env_config": PlainConfig(
            options.env_config or {}, keys=options.secrets, known=evaluator.secrets
        ).data,
        "metric": evaluator.metric,
        "mode": options.mode,
        "deterministic": bool(options.deterministic),
        "max_episode_steps": int(options.max_episode_steps),
        "batch_size": int(options.batch_size or evaluator.slots),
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


def _layout(rows: Sequence[Row], settings: Mapping[str, Any]) -> Layout:
    played = [row for row in rows if not row.error]
    shown = played[:ROWS_SHOWN]
    others = _other_columns(shown)
    header = ["mean", "95% interval", "std", "q10", "episodes", "vs best"]
    cells = [
        [
            number_text(row.mean),
            interval_text(row.ci_low, row.ci_high),
            number_text(row.std),
            number_text(row.q10),
            str(row.episodes),
            f"{number_text(row.diff)} {interval_text(row.diff_low, row.diff_high)}"
            if row is not shown[0]
            else "",
            *(number_text(row.metrics.get(name, math.nan)) for name in others),
        ]
        for row in shown
    ]
    notes = _about_the_scores(played, settings) if played else []
    return layout_of(rows, header + _headings(others), cells, notes)


def _headings(names: Sequence[str]) -> list[str]:
    """The names without their namespaces, unless one could then be taken for another metric."""
    short = [re.sub("^(custom_metrics|agents|modules)/", "", name) for name in names]
    headings = []
    for name, brief in zip(names, short, strict=True):
        metric = Metric.logged(name)
        looks_built_in = metric.namespace == CUSTOM and str(metric) != metric.name
        headings.append(name if looks_built_in or short.count(brief) > 1 else brief)
    return headings


def _other_columns(rows: Sequence[Row]) -> list[str]:
    """The further metrics that a terminal has room for. A league has four for each module."""
    names = list(dict.fromkeys(name for row in rows for name in row.metrics))
    modules = [name for name in names if re.fullmatch("modules/.+/return_mean", name)]
    is_shown = "win_rate" not in names and 1 < len(modules) <= _MOST_MODULES
    return [n for n in names if not n.startswith("modules/") or (is_shown and n in modules)]


def _about_the_scores(rows: Sequence[Row], settings: Mapping[str, Any]) -> list[str]:
    better = direction(settings["mode"])
    actions = actions_word(sampled=not settings["deterministic"])
    against = f", against {settings['opponent']}" if "opponent" in settings else ""
    paired = [row for row in rows[1:] if row.opponents == rows[0].opponents]
    ties = sum(not _is_apart(row) for row in paired)
    notes = [
        f"Ranked by {settings['metric']} ({better} is better) on {settings['env']}, "
        f"with {actions} actions{against}.",
        *_about_the_games(rows, settings),
    ]
    if rows[0].selection_episodes:
        notes.append(
            f"The winner's score is from {rows[0].episodes} seeds unused in selection, where it "
            f"had {number_text(rows[0].selection_mean)}. Other rows show their selection episodes."
        )
    elif ties:
        notes.append(
            f"{ties} other(s) cannot be told from the first, whose score is partly luck. "
            "select_best() or --budget measures the winner again."
        )
    if not settings.get("paired", True):
        notes.append(UNPAIRED)
    varied = [row for row in rows if not _repeats(row)]
    repeating = sum(_repeats(row) and not row.distinct_games for row in rows)
    if repeating:
        notes.append(
            f"The seeds had no effect: {repeating} checkpoint(s) played one and the same episode "
            "every time, so their number adds no certainty, and they have no interval."
        )
    steady = [row.episodes for row in varied if not row.std > 1e-12 * abs(row.mean)]
    if steady:
        notes.append(
            f"{len(steady)} checkpoint(s) scored the same in every episode. That is no certainty: "
            f"{steady[0]} episode(s) {what_is_unseen(steady[0])}."
        )
    capped = sum(row.capped for row in rows)
    if capped:
        notes.append(f"{capped} episode(s) were cut at {settings['max_episode_steps']} steps.")
    return notes


def _repeats(row: Row) -> bool:
    return row.episodes > 1 and math.isnan(row.ci_low)


def _is_apart(row: Row) -> bool:
    if _repeats(row) and math.isnan(row.diff_low):
        return row.diff != 0
    return row.diff_high < 0 or row.diff_low > 0


def _about_the_games(rows: Sequence[Row], settings: Mapping[str, Any]) -> Iterator[str]:
    strangers = sum(row.opponents != rows[0].opponents for row in rows)
    if strangers:
        yield (
            f"{strangers} checkpoint(s) met other opponents than the first, so their scores do not "
            "compare with it. opponent= (--opponent) gives all the same."
        )
    if settings.get("returns_cancel"):
        yield (
            "The agents' returns cancel, so their sum ranks nothing. Pass opponent= (--opponent), "
            "or let the checkpoints play each other with rate_checkpoints (rl-tracking rate)."
        )
    games, distinct = (sum(row[name] for row in rows) for name in ("episodes", "distinct_games"))
    moves = settings.get("opening_moves")
    if moves:
        yield f"Each game began with {moves} random move(s); {distinct} of {games} were distinct."
    elif distinct and any(map(_repeats, rows)):
        yield (
            f"The seeds had no effect. Only {distinct} of {games} games were distinct, and repeats "
            "give no interval. deterministic=False (--sample) or opening_moves (--opening-moves) "
            "varies them."
        )
