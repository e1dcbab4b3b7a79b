"""From played episodes to the rows of a leaderboard."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_tracking.evaluation.episodes._episode import (
    OPPONENT,
    Episode,
    are_competitive,
    distinct_games,
)
from rl_tracking.evaluation.episodes._metrics import RETURN
from rl_tracking.scores import RATES
from rl_tracking.selection import LOW_QUANTILE, EpisodeScores, estimate, paired_difference

NAN = math.nan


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


def measured_row(
    label: str,
    metric: str,
    reported: Sequence[Episode],
    compared: Sequence[Episode],
    best: EpisodeScores,
    selected: bool,
) -> Row:
    """A checkpoint's row. `reported` gives its score, and `compared` is set against `best`."""
    scores, own = scores_of(reported, metric), scores_of(compared, metric)
    difference = paired_difference(own, best) if compared else (0.0, 0.0, 0.0)
    return Row(
        label,
        *estimate(scores),
        float(np.std(scores, ddof=1)) if len(scores) > 1 else NAN,
        float(np.quantile(scores, LOW_QUANTILE)),
        len(scores),
        *difference,
        length_mean=_mean([episode.length for episode in reported]),
        capped=sum(episode.capped for episode in reported),
        selection_mean=_mean(list(own)) if selected else NAN,
        selection_episodes=len(own) if selected else 0,
        distinct_games=distinct_games(reported),
        metrics=_other_means(reported, metric),
    )


def episode_record(episode: Episode) -> dict[str, Any]:
    """An episode as a row of a table."""
    return {
        "seed": episode.seed,
        RETURN: episode.total_reward,
        "length": episode.length,
        "capped": episode.capped,
        **{f"agents/{agent}/return": value for agent, value in episode.agent_returns.items()},
        **{name: episode.score(name) for name in _of_modules(episode, RETURN)},
        **{f"custom_metrics/{name}": value for name, value in episode.metrics.items()},
        **({"seats": episode.seats} if episode.modules else {}),
        **({} if episode.outcome is None else {"outcome": episode.outcome}),
    }


def _of_modules(episode: Episode, what: str) -> list[str]:
    return [f"modules/{module}/{what}" for module in sorted(set(episode.modules.values()))]


def _other_means(episodes: Sequence[Episode], metric: str) -> dict[str, float]:
    records = [episode_record(episode) for episode in episodes]
    for episode, record in zip(episodes, records, strict=True):
        for agent, module in episode.modules.items() if episode.outcome is not None else ():
            if module == OPPONENT:  # An agent's column says how the checkpoint does on that seat.
                record.pop(f"agents/{agent}/return", None)
    names = sorted({name for record in records for name in record if "/" in name})
    if metric != RETURN:
        names.insert(0, RETURN)
    means = {f"{name}_mean": _mean([record.get(name, NAN) for record in records]) for name in names}
    rates = list(RATES) if episodes[0].outcome is not None else []
    if are_competitive(episodes) or (rates and episodes[0].sides):
        rates += sorted({name for e in episodes for rate in RATES for name in _of_modules(e, rate)})
    return means | {name: _mean([episode.score(name) for episode in episodes]) for name in rates}


def scores_of(episodes: Sequence[Episode], metric: str) -> EpisodeScores:
    return np.array([episode.score(metric) for episode in episodes], dtype=float)


def _mean(values: list[float]) -> float:
    """The mean of the values that exist: an agent may be absent, and a metric may not apply."""
    present = [value for value in values if not math.isnan(value)]
    return float(np.mean(present)) if present else NAN
