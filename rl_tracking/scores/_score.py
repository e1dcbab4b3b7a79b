"""A score from training: what it measures, and which of two is better."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

from rl_tracking.results import RETURN_KEYS
from rl_tracking.scores._task import Task
from rl_tracking.utils.text import shortened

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
    opponents: str = ""  # The untrained modules of the config that its episodes had

    @classmethod
    def from_tags(cls, tags: Mapping[str, str]) -> "Objective":
        task = Task.from_tag(tags[Tag.TASK]) if tags.get(Tag.TASK) else None
        metric, mode, env = (tags.get(tag, "") for tag in (Tag.METRIC, Tag.MODE, Tag.ENV))
        return cls(metric, mode, task, env, tags.get(Tag.OPPONENTS, ""))

    def to_tags(self) -> dict[str, str]:
        task = self.task.to_tag() if self.task else ""
        tags = {Tag.METRIC: self.metric, Tag.MODE: self.mode, Tag.TASK: task, Tag.ENV: self.env}
        tags[Tag.OPPONENTS] = shortened(self.opponents, 1000)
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
class Score:
    """A finite number that one set of weights earned, with what it measures and its evidence."""

    value: float
    objective: Objective
    source: str = ""  # "training", "evaluation", or the function that played the episodes
    episodes: int | None = None
    ranking: str = ""
    actions: str = ""  # "greedy" or "sampled", where that is known
    modules: str = ""
    # Both order the scores of one ranking only; see `best_scores`.
    era: int = 0  # How often its trial's opponents had changed
    recency: int = 0  # Its iteration, if the score was constant and so said nothing

    @classmethod
    def from_tags(cls, tags: Mapping[str, str]) -> "Score | None":
        if not math.isfinite(value := number_in(tags.get(Tag.SCORE))):
            return None
        count = number_in(tags.get(Tag.EPISODES))
        return cls(
            value,
            Objective.from_tags(tags),
            tags.get(Tag.SOURCE, ""),
            round(count) if math.isfinite(count) else None,
            tags.get(Tag.RANKING, ""),
            tags.get(Tag.ACTIONS, ""),
            tags.get(Tag.MODULES, ""),
            *(_count_in(tags.get(tag, "")) for tag in (Tag.ERA, Tag.RECENCY)),
        )

    def to_tags(self) -> dict[str, str]:
        episodes = "" if self.episodes is None else str(self.episodes)
        tags = {
            Tag.SOURCE: self.source,
            Tag.EPISODES: episodes,
            Tag.RANKING: self.ranking,
            Tag.ACTIONS: self.actions,
            Tag.MODULES: self.modules,
            Tag.ERA: str(self.era or ""),
            Tag.RECENCY: str(self.recency or ""),
        }
        known = {tag: text for tag, text in tags.items() if text}
        return {Tag.SCORE: repr(self.value), **self.objective.to_tags(), **known}

    @property
    def merit(self) -> float:
        """The value, turned so that higher is better."""
        return float(merit(self.value, self.objective.mode))

    @property
    def has_fixed_opponents(self) -> bool:
        return bool(self.objective.opponents and not self.era)

    @property
    def standing(self) -> tuple[int, float, int]:
        """What orders the scores of one ranking."""
        return self.era, self.merit, self.recency

    def why_incomparable(self, other: "Score") -> str | None:
        """Why the two cannot be compared, or None. The scores of one sweep always can."""
        if self.ranking and self.ranking == other.ranking:
            return None
        return self.objective.why_incomparable(other.objective)

    def beats(self, other: "Score") -> bool:
        if self.why_incomparable(other):
            return False
        return (
            self.standing > other.standing
            if self.ranking == other.ranking
            else self.merit > other.merit
        )


def _count_in(text: str) -> int:
    return int(text) if text.isdecimal() else 0


def number_in(text: str | None) -> float:
    try:
        return float(text or "nan")
    except ValueError:  # Anyone can edit a tag.
        return math.nan


def same_metric(first: str, second: str) -> bool:
    """Whether two keys measure one thing. The mean return goes by several names."""
    return first == second or any(
        {first, second} <= {prefix + key for key in RETURN_KEYS} for prefix in ("", "evaluation/")
    )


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
    count = "one result" if episodes is None else f"{episodes:.0f} episode{'s' * (episodes != 1)}"
    return f"{count} with {actions} actions" if actions else count


def is_better(value: float, other: float | None, mode: str) -> bool:
    """Whether `value` beats `other`. A tie does not, so the earlier one keeps its place."""
    return other is None or bool(merit(value, mode) > merit(other, mode))
