"""Scores: what is measured, which of two is better, which can be compared, and their tags.

No other module spells a score's tag or decides between two scores.
"""

import json
import math
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Final, TypeVar

from rl_tracking._text import digest, shortened
from rl_tracking.results import RETURN_KEYS, PlainConfig, leaves

T = TypeVar("T")

BEST_SCORE = "best_score"  # A run's metric, and a tag of a sweep's parent run
DEFAULT_MODE = "max"


class Tag:
    """The names of a score's tags. They are stored, so they never change."""

    SCORE: Final = "score"
    METRIC: Final = "score_metric"
    MODE: Final = "score_mode"
    SOURCE: Final = "score_source"
    EPISODES: Final = "score_episodes"
    ENV: Final = "env"
    TASK: Final = "rl_tracking_task"
    RANKING: Final = "rl_tracking_sweep"  # Shared by the versions that one sweep ranked as one


# Keys of an env_config, in snake case, that tell runs apart and leave the problem as it is.
_NAMES_A_RUN = re.compile(
    # Any other seed, such as `map_seed`, may draw the problem itself.
    r"(?:(?:env|environment|game|sim|simulator|random|rng|np|numpy|torch|base|global|master|start"
    r"|initial|reset|episode|run|trial|worker|train|training|eval|evaluation|test)_)*"
    r"seeds?(?:_offset)?|random_state"
    r"|(?:\w+_)?(?:logs?|logging|out|output|results?|save|videos?|record|recording|monitor"
    r"|tensorboard|tmp|temp|cache|work|run|trial|experiment)_?(?:dir|directory|folder|path|file)"
    r"|checkpoint_dir|(?:\w+_)?(?:run|trial|worker|job|exp|experiment)_(?:id|name|index)"
    r"|(?:\w+_)?(?:host|hostname|ip)|server_(?:address|url)"
    r"|render|render_mode|headless|no_graphics|log_level|verbose|device"
)
_PORT = re.compile(r"(?:\w+_)?ports?")
_COUNT = re.compile(r"(?:n|num|min|max)_")
_LONGEST_TASK_TAG = 4000
_MOST_DIFFERENCES = 5


@dataclass(frozen=True)
class Task:
    """The problem that a score was earned on. Tasks with the same name are the same task.

    The name is the user's, or else is made of the env and its settings.
    """

    name: str
    env: str = field(default="", compare=False)
    # Each value as text, by its path. None if they were too many to store.
    settings: Mapping[str, str] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, env: str | None, env_config: Mapping[Any, Any], name: str | None = None) -> "Task":
        plain = _essence(PlainConfig(env_config, in_full=True).data)
        settings = {
            path: shortened(json.dumps(value, sort_keys=True, ensure_ascii=False), 60)
            for path, value in sorted(leaves(plain), key=lambda leaf: leaf[0])
            if value != {}
        }
        env = shortened(env or "", 100)
        mark = f"-{digest(json.dumps(settings), 8)}" if settings else ""
        return cls(name or (env or "default") + mark, env, settings)

    def to_tag(self) -> str:
        text = json.dumps(vars(self))
        is_short = len(text) <= _LONGEST_TASK_TAG
        return text if is_short else json.dumps(vars(self) | {"settings": None})

    @staticmethod
    @lru_cache(maxsize=256)  # A model's many versions share a few.
    def from_tag(text: str) -> "Task":
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            stored = json.loads(text)
            settings = stored["settings"] and {k: str(v) for k, v in stored["settings"].items()}
            return Task(str(stored["name"]), str(stored["env"]), settings)
        return Task(text)  # Someone has typed a name into the tag.

    def difference(self, other: "Task") -> str:
        """In words, what sets another task apart from this one."""
        if self.env and other.env and self.env != other.env:
            return f"env differs ({self.env!r} and {other.env!r})"
        ours, theirs = self.settings, other.settings
        if ours is None or theirs is None or ours == theirs:
            return f"task differs ({self.name!r} and {other.name!r})"
        keys = [
            f"{key} ({ours.get(key, 'not set')} and {theirs.get(key, 'not set')})"
            for key in sorted({*ours, *theirs})
            if ours.get(key) != theirs.get(key)
        ]
        return f"env_config differs in {_first_few(keys)}"

    def __str__(self) -> str:
        settings = [f"{key}={value}" for key, value in (self.settings or {}).items()]
        return f"{self.name} ({_first_few(settings)})" if settings else self.name


def _first_few(texts: Sequence[str]) -> str:
    more = len(texts) - _MOST_DIFFERENCES
    return ", ".join(texts[:_MOST_DIFFERENCES]) + (f" and {more} more" if more > 0 else "")


def _essence(value: Any) -> Any:
    """Plain data without what only names a run, and with 1.0 as 1."""
    if isinstance(value, dict):
        return {key: _essence(item) for key, item in value.items() if not _names_a_run(key, item)}
    if isinstance(value, list):
        return [_essence(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _names_a_run(key: str, value: Any) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", key).lower().strip("_")
    if _COUNT.match(words):
        return False
    if _PORT.fullmatch(words):  # A harbour has a name, and is part of the problem.
        ports = value if isinstance(value, list) else [value]
        return all(port is None or str(port).isdecimal() for port in ports)
    return not isinstance(value, dict) and bool(_NAMES_A_RUN.fullmatch(words))


@dataclass(frozen=True)
class Objective:
    """What a score measures, on which task, and whether higher ("max") or lower ("min") is better.

    Scores that were stored before there were tasks have none, and `env` stands in for it.
    """

    metric: str
    mode: str = DEFAULT_MODE
    task: Task | None = None
    env: str = ""

    @classmethod
    def from_tags(cls, tags: Mapping[str, str]) -> "Objective":
        task = Task.from_tag(tags[Tag.TASK]) if tags.get(Tag.TASK) else None
        return cls(tags.get(Tag.METRIC, ""), tags.get(Tag.MODE, ""), task, tags.get(Tag.ENV, ""))

    def to_tags(self) -> dict[str, str]:
        task = self.task.to_tag() if self.task else ""
        tags = {Tag.METRIC: self.metric, Tag.MODE: self.mode, Tag.TASK: task, Tag.ENV: self.env}
        return {tag: text for tag, text in tags.items() if text}

    def why_incomparable(self, other: "Objective") -> str | None:
        if not same_metric(self.metric, other.metric):
            return f"their {Tag.METRIC} differs ({self.metric!r} and {other.metric!r})"
        if self.mode and other.mode and self.mode != other.mode:
            return f"their {Tag.MODE} differs ({self.mode!r} and {other.mode!r})"
        if self.task and other.task:
            return None if self.task == other.task else f"their {self.task.difference(other.task)}"
        if self.env and other.env and self.env != other.env:
            return f"their {Tag.ENV} differs ({self.env!r} and {other.env!r})"
        return None

    def __str__(self) -> str:
        where = self.task or self.env
        what = f"{self.metric or 'a score'} ({direction(self.mode)} is better)"
        return f"{what} on {where}" if where else what


@dataclass(frozen=True)
class Score:
    """A finite number that one set of weights earned, with what it measures and its evidence."""

    value: float
    objective: Objective
    source: str = ""  # "training", "evaluation", or the function that played the episodes
    episodes: int | None = None
    ranking: str = ""

    @classmethod
    def from_tags(cls, tags: Mapping[str, str]) -> "Score | None":
        if not math.isfinite(value := _number(tags.get(Tag.SCORE))):
            return None
        count = _number(tags.get(Tag.EPISODES))
        return cls(
            value,
            Objective.from_tags(tags),
            tags.get(Tag.SOURCE, ""),
            round(count) if math.isfinite(count) else None,
            tags.get(Tag.RANKING, ""),
        )

    def to_tags(self) -> dict[str, str]:
        episodes = "" if self.episodes is None else str(self.episodes)
        tags = {Tag.SOURCE: self.source, Tag.EPISODES: episodes, Tag.RANKING: self.ranking}
        known = {tag: text for tag, text in tags.items() if text}
        return {Tag.SCORE: repr(self.value), **self.objective.to_tags(), **known}

    @property
    def merit(self) -> float:
        return float(merit(self.value, self.objective.mode))

    def why_incomparable(self, other: "Score") -> str | None:
        """The reason, if any. A sweep's own scores compare even if it searched over a config."""
        if self.ranking and self.ranking == other.ranking:
            return None
        return self.objective.why_incomparable(other.objective)

    def beats(self, other: "Score") -> bool:
        return self.merit > other.merit and not self.why_incomparable(other)


@dataclass(frozen=True)
class Remeasurement:
    """A version's score measured again after training, with its 95% interval."""

    mean: float
    ci_low: float
    ci_high: float
    episodes: float
    metric: str
    env: str
    run_id: str = ""

    @classmethod
    def from_tags(cls, tags: Mapping[str, str]) -> "Remeasurement | None":
        numbers = [
            _number(tags.get(f"eval_{n}")) for n in ("mean", "ci_low", "ci_high", "episodes")
        ]
        texts = [tags.get(f"eval_{name}", "") for name in ("metric", "env", "run_id")]
        return None if math.isnan(numbers[0]) else cls(*numbers, *texts)  # type: ignore[arg-type]

    def to_tags(self) -> dict[str, str]:
        return {f"eval_{name}": str(value) for name, value in vars(self).items() if value != ""}


def _number(text: str | None) -> float:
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


def is_better(value: float, other: float | None, mode: str) -> bool:
    """Whether `value` beats `other`. A tie does not, so the earlier one keeps its place."""
    return other is None or bool(merit(value, mode) > merit(other, mode))


def top_k(items: Iterable[T], keep: int | None, merit_of: Callable[[T], float | None]) -> list[T]:
    """The best `keep` of `items`, best first. Give them oldest first; None keeps them all.

    Of equal scores the older leads. Items without a score follow, and of those the newer leads.
    """
    merits = [(merit_of(item), item) for item in items]
    scored = sorted(((m, item) for m, item in merits if m is not None), key=lambda pair: -pair[0])
    unscored = [item for m, item in reversed(merits) if m is None]
    return [*(item for _, item in scored), *unscored][:keep]


def comparable_groups(
    items: Iterable[T], objective_of: Callable[[T], Objective], ranking_of: Callable[[T], Hashable]
) -> list[list[T]]:
    """The items in groups whose scores all compare, in the order of their first items.

    Items of one ranking stay together. Two rankings compare if each objective of either has its
    match in the other.
    """
    rankings: dict[Hashable, list[T]] = {}
    for item in items:
        rankings.setdefault(ranking_of(item), []).append(item)
    groups: list[tuple[set[frozenset[Objective]], list[T]]] = []
    for members in rankings.values():
        objectives = frozenset(map(objective_of, members))
        fitting = (g for g in groups if all(_match(objectives, other) for other in g[0]))
        if (group := next(fitting, None)) is None:
            groups.append(group := (set(), []))
        group[0].add(objectives)
        group[1].extend(members)
    return [members for _, members in groups]


def _match(first: frozenset[Objective], second: frozenset[Objective]) -> bool:
    return first == second or all(
        any(not objective.why_incomparable(other) for other in theirs)
        for ours, theirs in ((first, second), (second, first))
        for objective in ours
    )
