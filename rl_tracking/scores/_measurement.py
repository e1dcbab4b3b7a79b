"""A measurement: one number for one set of weights, with what it measures and what it rests on."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Final

from rl_tracking.results import PLAYED_PREFIX, Metric
from rl_tracking.scores._fitness import Fitness, Mean, Span
from rl_tracking.scores._task import Task
from rl_tracking.utils.student import what_is_unseen
from rl_tracking.utils.text import counted, shortened

BEST_SCORE = "best_score"  # A run's metric, and a tag of a sweep's parent run
DEFAULT_MODE = "max"


class Tag:
    """The names of a score's tags. They are stored, so they never change."""

    SCORE: Final = "score"
    METRIC: Final = "score_metric"
    MODE: Final = "score_mode"
    SOURCE: Final = "score_source"
    EPISODES: Final = "score_episodes"
    ACTIONS: Final = "score_actions"
    MODULES: Final = "score_modules"  # The trained modules, if the score is their return alone
    OPPONENTS: Final = "score_opponents"
    WEIGHTS: Final = "score_weights"  # Set if other weights than the version's earned the score
    ERA: Final = "rl_tracking_era"
    RECENCY: Final = "rl_tracking_recency"
    EXCESS: Final = "rl_tracking_excess"
    NEEDS_PLAYOFF: Final = "rl_tracking_needs_playoff"  # To show that it meets its sweep's limits
    PROVISIONAL: Final = "provisional"  # The version was ranked by `score` ahead of a playoff.
    ENV: Final = "env"
    TASK: Final = "rl_tracking_task"
    RANKING: Final = "rl_tracking_sweep"  # Shared by the versions that one sweep ranked as one


@dataclass(frozen=True)
class Objective:
    """What a score measures, on which task, and whether higher ("max") or lower ("min") is better.

    Scores that were stored before there were tasks have none, and `env` stands in for it.
    """

    metric: str
    mode: str = DEFAULT_MODE
    task: Task | None = None
    env: str = ""
    opponents: str = ""  # Those that its episodes had, in words

    @classmethod
    def from_tags(cls, tags: Mapping[str, str]) -> "Objective":
        return cls(
            metric=tags.get(Tag.METRIC, ""),
            mode=tags.get(Tag.MODE, ""),
            task=Task.from_tag(tags[Tag.TASK]) if tags.get(Tag.TASK) else None,
            env=tags.get(Tag.ENV, ""),
            opponents=tags.get(Tag.OPPONENTS, ""),
        )

    def to_tags(self) -> dict[str, str]:
        tags = {
            Tag.METRIC: self.metric,
            Tag.MODE: self.mode,
            Tag.TASK: self.task.to_tag() if self.task else "",
            Tag.ENV: self.env,
            Tag.OPPONENTS: shortened(self.opponents, 1000),
        }
        return {tag: text for tag, text in tags.items() if text}

    def why_incomparable(self, other: "Objective") -> str | None:
        """Why scores by the two cannot be compared, or None if they can."""
        if not same_metric(self.metric, other.metric):
            return f"their {Tag.METRIC} differs ({self.metric!r} and {other.metric!r})"
        if self.mode and other.mode and self.mode != other.mode:
            return f"their {Tag.MODE} differs ({self.mode!r} and {other.mode!r})"
        if self.opponents and other.opponents and self.opponents != other.opponents:
            return f"their opponents differ ({self.opponents!r} and {other.opponents!r})"
        if self.task and other.task:
            return None if self.task == other.task else f"their {self.task.difference(other.task)}"
        if self.env and other.env and self.env != other.env:
            return f"their {Tag.ENV} differs ({self.env!r} and {other.env!r})"
        return None

    def __str__(self) -> str:
        where = self.task or self.env
        what = f"{self.metric or 'a score'} ({direction(self.mode)} is better)"
        against = f" against {self.opponents}" if self.opponents else ""
        return (f"{what} on {where}" if where else what) + against


@dataclass(frozen=True)
class Contest:
    """A playoff or a published evaluation, as one of the versions that played in it saw it."""

    id: str
    time_ms: int
    # From 1; equal scores may share one. None if it did not measure the version's objective.
    place: int | None
    playoff_of: str = ""  # The ranking of the sweep, if it was its playoff
    run_id: str = ""  # The run that it was published as
    # Of a playoff, where that is known: how many could not be told from its winner, and whether
    # the winner's score is from seeds that had no part in choosing it
    ties: int | None = None
    is_fresh: bool | None = None


@dataclass(frozen=True)
class Measurement:
    """A finite number that one set of weights earned, in training or in episodes that we played."""

    value: float
    objective: Objective
    source: str = ""  # "training", "evaluation", "playoff", or the function that played
    episodes: int | None = None
    actions: str = ""  # "greedy" or "sampled", where that is known
    low: float = math.nan  # With `high`, its 95% interval
    high: float = math.nan
    contest: Contest | None = None
    fitness: Fitness | None = field(default=None, compare=False)
    span: Span | None = field(default=None, compare=False)
    # The rest is for scores from training.
    ranking: str = ""
    modules: str = ""
    era: int = 0  # How often its trial's opponents had changed
    recency: int = 0  # Its iteration, if the score was constant and so said nothing
    excess: float | None = None  # How far its episodes were beyond a limit; see `Limit.excess`

    @classmethod
    def from_tags(cls, tags: Mapping[str, str], value_tag: str = Tag.SCORE) -> "Measurement | None":
        """The score from training in a version's tags, or with BEST_SCORE in a run's."""
        value = number_in(tags.get(value_tag))
        if not math.isfinite(value):
            return None
        return cls(
            value,
            Objective.from_tags(tags),
            source=tags.get(Tag.SOURCE, ""),
            episodes=count_in(tags.get(Tag.EPISODES)),
            actions=tags.get(Tag.ACTIONS, ""),
            ranking=tags.get(Tag.RANKING, ""),
            modules=tags.get(Tag.MODULES, ""),
            era=count_in(tags.get(Tag.ERA)) or 0,
            recency=count_in(tags.get(Tag.RECENCY)) or 0,
            excess=number_in(tags[Tag.EXCESS]) if Tag.EXCESS in tags else None,
        )

    def to_tags(self) -> dict[str, str]:
        """The `score*` tags of a version that has this as its score from training."""
        tags = {
            Tag.SOURCE: self.source,
            Tag.EPISODES: "" if self.episodes is None else str(self.episodes),
            Tag.RANKING: self.ranking,
            Tag.ACTIONS: self.actions,
            Tag.MODULES: self.modules,
            Tag.ERA: str(self.era or ""),
            Tag.RECENCY: str(self.recency or ""),
            Tag.EXCESS: "" if self.excess is None else repr(self.excess),
        }
        known = {tag: text for tag, text in tags.items() if text}
        return {Tag.SCORE: repr(self.value), **self.objective.to_tags(), **known}

    def to_record(self) -> dict[str, Any]:
        """A played measurement as JSON data. Its task goes by name."""
        objective = self.objective
        return {
            "mean": self.value,
            "ci_low": None if math.isnan(self.low) else self.low,
            "ci_high": None if math.isnan(self.high) else self.high,
            "episodes": self.episodes,
            "metric": objective.metric,
            "mode": objective.mode,
            "task": objective.task.name if objective.task else None,
            "env": objective.env,
            "opponents": objective.opponents,
            "actions": self.actions,
            "source": self.source,
            **({"span": list(self.span)} if self.span else {}),
            **(vars(self.contest) if self.contest else {}),
            **(self.fitness.to_record() if self.fitness else {}),
        }

    @classmethod
    def from_record(cls, text: str) -> "Measurement | None":
        try:
            record = json.loads(text)
            place, task = count_in(record["place"]), record["task"]
            found = cls(
                float(record["mean"]),
                Objective(
                    metric=str(record["metric"]),
                    mode=str(record["mode"]),
                    task=Task(str(task)) if task else None,
                    env=str(record["env"]),
                    opponents=str(record["opponents"]),
                ),
                source=str(record["source"]),
                episodes=count_in(record["episodes"]),
                actions=str(record["actions"]),
                low=number_in(record["ci_low"]),
                high=number_in(record["ci_high"]),
                contest=Contest(
                    id=str(record["id"]),
                    time_ms=count_in(record["time_ms"]) or 0,
                    place=place,
                    playoff_of=str(record["playoff_of"]),
                    run_id=str(record["run_id"]),
                    ties=count_in(record.get("ties")),
                    is_fresh=record.get("is_fresh"),
                ),
                fitness=Fitness.from_record(record),
                span=_span_in(record.get("span")),
            )
        except (ValueError, TypeError, KeyError):  # Anyone can edit a tag.
            return None
        return found if math.isfinite(found.value) else None

    def placed(self, contest: Contest, own: Task | None) -> "Measurement":
        """As a contest's result for a version whose task is `own`, and by that name if it fits."""
        played = self.objective.task
        is_own = own and played and own.is_played_as(played)
        objective = replace(self.objective, task=own) if is_own else self.objective
        return replace(self, objective=objective, contest=contest)

    @property
    def merit(self) -> float:
        """The value, turned so that higher is better."""
        return float(merit(self.value, self.objective.mode))

    @property
    def breach(self) -> float:
        """How far it is beyond its limits. 0 if its means are within them, or it has none."""
        return max(0.0, self.fitness.excess if self.fitness else self.excess or 0)

    @property
    def mean(self) -> Mean:
        """Its value, with the interval that people are shown; see `Mean.shown`."""
        return Mean(self.value, self.low, self.high).shown(self.episodes, self.span)

    def fitness_table(self) -> tuple[list[str], list[list[str]]]:
        assert self.fitness
        return self.fitness.table(self.objective.metric, self.mean, self.episodes, self.span)

    @property
    def has_fixed_opponents(self) -> bool:
        return bool(self.objective.opponents and not self.era)

    @property
    def is_constant(self) -> bool:
        """Whether all episodes scored the same. Only then is the mean at an interval's end."""
        return self.value in (self.low, self.high) and (self.episodes or 0) > 1

    @property
    def sample(self) -> str:
        return sample_text(self.episodes, self.actions)

    def __str__(self) -> str:
        text = f"{self.mean} over {self.sample}"
        if self.is_constant:
            return f"{text}; all scored the same, which {what_is_unseen(self.episodes or 0)}"
        if self.contest and math.isnan(self.low) and (self.episodes or 0) > 1:
            return f"{text}; the seeds had no effect, so all count as one"
        return text


def number_in(text: Any) -> float:
    try:
        return float(text)
    except (ValueError, TypeError):  # Anyone can edit a tag.
        return math.nan


def _span_in(ends: Any) -> Span | None:
    if ends is None:
        return None
    lowest, highest = ends
    return float(lowest), float(highest)


def count_in(text: Any) -> int | None:
    number = number_in(text)
    return round(number) if math.isfinite(number) else None


def same_metric(first: str, second: str) -> bool:
    """Whether two keys measure one thing. The mean return goes by several names."""
    ours, theirs = Metric.logged(first), Metric.logged(second)
    is_played = first.startswith(PLAYED_PREFIX) or second.startswith(PLAYED_PREFIX)
    return first == second or (ours == theirs and ours.is_return and not is_played)


def merit(value: Any, mode: str) -> Any:
    """A number or an array, turned so that higher is better. Turning it twice gives it back."""
    return -value if mode == "min" else value


def direction(mode: str) -> str:
    """Which is better, as a word: "higher" or "lower"."""
    return "higher" if merit(1, mode) > 0 else "lower"


def actions_word(*, sampled: bool) -> str:
    return "sampled" if sampled else "greedy"


def sample_text(episodes: float | None, actions: str) -> str:
    """What a number rests on, such as "5 episodes with greedy actions"."""
    count = "one result" if episodes is None else counted(round(episodes), "episode")
    return f"{count} with {actions} actions" if actions else count
