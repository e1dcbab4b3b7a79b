"""From played episodes to the rows of a leaderboard."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rl_tracking.evaluation._baselines import Baselines
from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation._judging import Judge, Player, lead, turned
from rl_tracking.evaluation.episodes._episode import (
    OPPONENT,
    Episode,
    are_competitive,
    are_repeats,
    distinct_games,
)
from rl_tracking.results import CUSTOM, MODULES, RATES, RETURN, Metric
from rl_tracking.scores import MET, UNDECIDED, Fitness, Mean, Span, joint_verdict, merit
from rl_tracking.selection import Estimate, ScoreStandings, estimate, worst_column, worst_estimate

NAN = math.nan
_NO_DIFFERENCE: dict[str, Any] = {"diff": 0.0, "diff_low": 0.0, "diff_high": 0.0}
_NO_PLAIN_COLUMN = ("metrics", "error", "fitness", "span", "metric_spans")


@dataclass(frozen=True)
class Row:
    """One player's line of a leaderboard. `row.mean` and `row["mean"]` are the same."""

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
    baseline: bool = False
    fitness: Fitness | None = None
    # What bounds the intervals that are printed: the score's, and by name those of `metrics`
    span: Span | None = field(default=None, repr=False)
    metric_spans: Mapping[str, Span | None] = field(default_factory=dict, repr=False)

    def __getitem__(self, column: str) -> Any:
        return self.columns()[column]

    @property
    def limits(self) -> str:
        """The verdict on all limits: "met", "broken" or "undecided". Empty if there are none."""
        return self.fitness.verdict if self.fitness else ""

    @property
    def shown(self) -> Mean:
        """The mean with its interval, as it is printed."""
        return Mean(self.mean, self.ci_low, self.ci_high).shown(self.episodes, self.span)

    def columns(self) -> dict[str, Any]:
        own = {k: v for k, v in vars(self).items() if k not in _NO_PLAIN_COLUMN}
        tightest = self.fitness.tightest if self.fitness else []
        verdicts = {
            f"limits/{each.metric}": joint_verdict(
                r.verdict for r in tightest if r.metric == each.metric
            )
            for each in tightest
        }
        return {**own, "limits": self.limits, **verdicts, **self.metrics, "error": self.error}


def rows_of(
    evaluator: Evaluator, baselines: Baselines, selection: ScoreStandings | None
) -> tuple[list[Row], list[dict[str, Any]]]:
    """A row for each candidate and each baseline, and a record for each episode.

    In a `selection`, the winner's last episodes measure it, and the others chose it.
    """
    judge = Judge(evaluator, baselines)
    scores = selection.scores if selection else best_first(evaluator)
    final = selection.final_episodes if selection else 0
    labels = [candidate.label for candidate in evaluator.candidates]
    rows, records, winner = list[Row](), [], next(iter(scores), 0)
    span = span_of(evaluator, baselines)
    for index, score in scores.items():
        last, episodes = final if index == winner else 0, evaluator.episodes[index]
        row = _row(labels[index], (evaluator, index), score, judge.of(index, last), last)
        row = replace(row, span=span)
        if span and selection and score.low < worst_estimate(evaluator.scores(index, last)).low:
            # The selection has allowed for a failure that these episodes lack.
            row = replace(row, span=_span([*span, merit(score.low, evaluator.options.mode)]))
        if selection and index == winner and not final and row.fitness:
            row = replace(row, fitness=_unconfirmed(row.fitness))
        split = len(evaluator.seeds(index)) - last
        if final:
            chosen_by = merit(worst_column(evaluator.scores(index)[:split]), evaluator.options.mode)
            row = replace(row, selection_mean=_mean(list(chosen_by)), selection_episodes=split)
        is_comparable = evaluator.opponents_of(index) == evaluator.opponents_of(winner)
        if is_comparable:
            row = _with_difference(row, (evaluator, index), (evaluator, winner), final)
        rows.append(row if split or index != winner else replace(row, **_NO_DIFFERENCE))
        for position, episode in enumerate(episodes):
            is_final = position >= split * len(evaluator.scenarios)
            phase = {"phase": "final" if is_final else "selection"} if final else {}
            records.append({"checkpoint": labels[index], **phase, **episode_record(episode)})
    for at, name in enumerate(baselines.names if scores else ()):
        played, error = baselines.played, baselines.error_of(at)
        if error or played is None:
            rows.append(Row(name, error=error, baseline=True))
            continue
        row = _row(name, (played, at), worst_estimate(played.scores(at)), judge.own((played, at)))
        row = replace(row, baseline=True, span=span)
        rows.append(_with_difference(row, (played, at), (evaluator, winner)))
        phase = {"phase": "baseline"} if final else {}
        records += [{"checkpoint": name, **phase, **episode_record(e)} for e in played.episodes[at]]
    rows += [Row(labels[index], error=error) for index, error in sorted(evaluator.errors.items())]
    return rows, records


def span_of(evaluator: Evaluator, baselines: Baselines) -> Span | None:
    """The lowest and the highest score of all episodes, whoever played them."""
    tables = [
        each.table(index, each.metric_of(index)).ravel()
        for each in filter(None, (evaluator, baselines.played))
        for index in each.places
        if each.episodes[index]
    ]
    return _span(np.concatenate(tables)) if tables else None


def _span(scores: Any) -> Span | None:
    finite = np.asarray(scores)[np.isfinite(scores)]
    return (float(finite.min()), float(finite.max())) if len(finite) else None


def _unconfirmed(fitness: Fitness) -> Fitness:
    """The episodes that chose a winner cannot show that it meets a limit."""
    limits = [
        replace(each, verdict=UNDECIDED, advice="No time was left for new episodes.")
        if each.verdict == MET
        else each
        for each in fitness.limits
    ]
    return replace(fitness, limits=limits)


def best_first(evaluator: Evaluator) -> dict[int, Estimate]:
    """The candidates with their merits. Those that meet the limits lead, and then the closest."""
    played = {index: worst_estimate(evaluator.scores(index)) for index in sorted(evaluator.places)}
    judge = Judge(evaluator)

    def place(index: int) -> tuple[bool, float, float]:
        fitness = judge.own((evaluator, index)) or Fitness()
        return fitness.verdict != MET, max(0, fitness.excess), -played[index].mean

    return {index: played[index] for index in sorted(played, key=place)}


def _row(
    label: str, player: Player, score: Estimate, fitness: Fitness | None, last: int = 0
) -> Row:
    """A player's own columns, from its `last` seeds or from all. In `score`, higher is better."""
    evaluator, index = player
    mode, reported = evaluator.options.mode, evaluator.latest(index, last)
    values = merit(worst_column(evaluator.scores(index, last)), mode)
    mean, low, high = turned(score, mode)
    is_repeated = are_repeats(evaluator.episodes[index])  # They count as one: no interval.
    metrics = _other_means(reported, evaluator.metric_of(index))
    spans = {}
    for name in evaluator.options.episode_metrics or ():
        by_seed = [_mean(list(row)) for row in evaluator.table(index, Metric(CUSTOM, name), last)]
        present = np.array([each for each in by_seed if math.isfinite(each)])
        _, *ends = estimate(present) if len(present) and not is_repeated else (NAN, NAN, NAN)
        metrics |= {f"{CUSTOM}/{name}_ci_low": ends[0], f"{CUSTOM}/{name}_ci_high": ends[1]}
        spans[f"{CUSTOM}/{name}"] = _span(present)
    return Row(
        label,
        mean=mean,
        ci_low=NAN if is_repeated else low,
        ci_high=NAN if is_repeated else high,
        std=float(np.std(values, ddof=1)) if len(values) > 1 else NAN,
        q10=float(np.quantile(values, 0.1)),
        episodes=len(values),
        length_mean=_mean([episode.length for episode in reported]),
        capped=sum(episode.capped for episode in reported),
        distinct_games=distinct_games(reported),
        opponents=evaluator.opponents_of(index),
        metrics=_numbers_of(fitness or Fitness()) | metrics,
        fitness=fitness,
        metric_spans=spans,
    )


def _numbers_of(fitness: Fitness) -> dict[str, float]:
    numbers = {
        f"scenarios/{name}/{what}": number
        for name, mean in fitness.scenarios.items()
        for what, number in vars(mean).items()
    }
    for each in sorted(fitness.tightest, key=lambda r: r.limit.excess(r.mean)):  # Closest last
        numbers[f"limits/{each.metric}/mean"] = each.mean
        numbers[f"limits/{each.metric}/at_worst"] = each.at_worst
    return numbers


def _with_difference(row: Row, player: Player, winner: Player, final: int = 0) -> Row:
    """A row with its scores less the winner's, on the seeds before the winner's `final` ones."""
    mean, low, high = turned(lead(player, winner, final), player[0].options.mode)
    if all(are_repeats(evaluator.episodes[index]) for evaluator, index in (player, winner)):
        low = high = NAN
    return replace(row, diff=mean + 0.0, diff_low=low + 0.0, diff_high=high + 0.0)


def episode_record(episode: Episode) -> dict[str, Any]:
    """An episode as a row of a table."""
    return {
        "seed": episode.seed,
        **({"scenario": episode.scenario} if episode.scenario else {}),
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
