"""Scores that were measured again after training, and how they overrule those from training."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from rl_tracking.scores._games import GAME_TAG
from rl_tracking.scores._ordering import best_scores
from rl_tracking.scores._score import Objective, Score, Tag, number_in, sample_text
from rl_tracking.utils.student import what_is_unseen
from rl_tracking.utils.text import interval_text, number_text

T = TypeVar("T")

# The `eval_*` tags show the latest measurement, of whatever kind. This one lists those that rank.
_PLACINGS_TAG = "rl_tracking_placings"
_MOST_PLACINGS = 20  # A tag holds 5,000 characters.
_NUMBERS = ("mean", "ci_low", "ci_high", "episodes")
_TEXTS = ("metric", "env", "run_id", "actions")
# What a version's description and `list_models` say better than its tags do
DETAIL_TAGS = (
    *(Tag.TASK, Tag.ACTIONS, Tag.MODULES, Tag.OPPONENTS, Tag.ERA, Tag.RECENCY),
    *(GAME_TAG, _PLACINGS_TAG, "eval_actions"),
)


class Placing(NamedTuple):
    """A version's place among those that were measured together, on their own objective."""

    contest: str
    time_ms: int
    place: int  # From 1. Equal scores may share one.
    playoff_of: str = ""  # The ranking of the sweep, if the contest was its playoff


@dataclass(frozen=True)
class Remeasurement:
    """A version's score measured again, with its 95% interval. It ranks if it has a placing."""

    mean: float
    ci_low: float
    ci_high: float
    episodes: float
    metric: str
    env: str
    run_id: str = ""
    actions: str = ""
    placing: Placing | None = None

    @classmethod
    def from_tags(cls, tags: Mapping[str, str]) -> "Remeasurement | None":
        """The one that the `eval_*` tags show."""
        fields: dict[str, Any] = {name: number_in(tags.get(f"eval_{name}")) for name in _NUMBERS}
        shown = cls(**fields, **{name: tags.get(f"eval_{name}", "") for name in _TEXTS})  # type: ignore[arg-type]
        same = (
            each.placing
            for each in _placed_measurements(tags)
            if (each.mean, each.episodes, each.run_id) == (shown.mean, shown.episodes, shown.run_id)
        )
        return None if math.isnan(shown.mean) else replace(shown, placing=next(same, None))

    @classmethod
    def columns(cls, tags: Mapping[str, str]) -> dict[str, Any]:
        """A version's cells in a table."""
        shown = cls.from_tags(tags)
        numbers = {f"eval_{name}": getattr(shown, name, math.nan) for name in _NUMBERS}
        texts = {f"eval_{name}": getattr(shown, name, "") or None for name in _TEXTS}
        return numbers | texts | {"eval_ranks": bool(shown and shown.placing)}

    @property
    def is_constant(self) -> bool:
        """Whether all episodes scored the same. Only then is the mean at an interval's end."""
        return self.mean in (self.ci_low, self.ci_high) and self.episodes > 1

    def __str__(self) -> str:
        interval = interval_text(self.ci_low, self.ci_high)
        text = (
            f"{number_text(self.mean)} {interval}".strip()
            + f" over {sample_text(self.episodes, self.actions)}"
        )
        if math.isnan(self.ci_low) and self.episodes > 1:
            text += "; the seeds had no effect, so all count as one"
        elif self.is_constant:
            text += f"; all scored the same, which {what_is_unseen(self.episodes)}"
        return text

    def to_tags(self, earlier: Mapping[str, str] | None = None) -> dict[str, str]:
        """The tags that add it to a version with the `earlier` ones."""
        values = {name: getattr(self, name) for name in _NUMBERS + _TEXTS}
        tags = {f"eval_{name}": str(value) for name, value in values.items() if value != ""}
        return tags | self.placing_tags(earlier or {})

    def placing_tags(self, earlier: Mapping[str, str]) -> dict[str, str]:
        """The tags that let it rank, and leave the measurement that is shown as it is."""
        if self.placing is None:
            return {}
        latest = {each.placing: each for each in (self, *_placed_measurements(earlier))}
        records = [
            [*placing, *(getattr(each, name) for name in _NUMBERS), each.run_id, each.actions]
            for placing, each in latest.items()
            if placing
        ]
        return {_PLACINGS_TAG: json.dumps(records[:_MOST_PLACINGS])}


def _placed_measurements(tags: Mapping[str, str]) -> list[Remeasurement]:
    """The measurements that rank, latest first."""
    found: list[tuple[int, Remeasurement]] = []
    with suppress(ValueError, TypeError):  # Anyone can edit a tag.
        for contest, time_ms, place, sweep, *rest in json.loads(tags.get(_PLACINGS_TAG, "[]")):
            placing = Placing(str(contest), int(time_ms), int(place), str(sweep))
            mean, low, high, count = map(float, rest[:4])
            run_id, actions = map(str, rest[4:6])
            again = Remeasurement(mean, low, high, count, "", "", run_id, actions, placing)
            found.append((placing.time_ms, again))
    return [again for _, again in sorted(found, key=lambda pair: -pair[0])]


def score_tags(tags: Mapping[str, str]) -> dict[str, str]:
    """Of a version's tags, those that say how good its weights are."""
    names = {tag for name, tag in vars(Tag).items() if name.isupper()}
    names |= {_PLACINGS_TAG, *(f"eval_{name}" for name in _NUMBERS + _TEXTS)}
    return {tag: text for tag, text in tags.items() if tag in names}


class Evidence:
    """All that a version's tags say about how good it is."""

    def __init__(self, tags: Mapping[str, str]) -> None:
        self.measurements = _placed_measurements(tags)  # Those that rank, latest first
        self.is_provisional = Tag.PROVISIONAL in tags and not self.measurements
        self._contests = {m.placing.contest: (m.placing, m) for m in self.measurements if m.placing}
        self._ranking = tags.get(Tag.RANKING, "")
        self.trained = Score.from_tags(tags)
        # What stands against versions that it has not met. Last weights may lack a training score.
        self.score = self.trained
        if self.score is None and self.measurements:
            mean, objective = self.measurements[0].mean, Objective.from_tags(tags)
            self.score = Score(mean, objective, "playoff", ranking=self._ranking)

    def ranking_metrics(self, created_ms: int) -> dict[str, tuple[float, int]]:
        """The numbers that rank it, each with its time. One from another task is none of them."""
        points: dict[str, tuple[float, int]] = {}
        if self.trained:
            points[Tag.SCORE] = self.trained.value, created_ms
        if self.measurements and (latest := self.measurements[0]).placing:
            points["eval_mean"] = latest.mean, latest.placing.time_ms
        return points

    def playoff_of(self, ranking: str) -> Placing | None:
        """Its place in the latest playoff of a sweep."""
        placings = (placing for placing, _ in self._contests.values())
        return next((each for each in placings if ranking and each.playoff_of == ranking), None)

    @property
    def own_playoff(self) -> Placing | None:
        return self.playoff_of(self._ranking)

    def is_ahead_of(self, other: "Evidence") -> bool | None:
        """Whether it did better where both were measured together. None if they never were.

        The latest contest decides, unless it could not tell them apart and an earlier was longer.
        """
        verdict, episodes = None, 0.0
        for contest, (placing, ours) in self._contests.items():
            if contest in other._contests:
                their_placing, theirs = other._contests[contest]
                if (played := ours.episodes + theirs.episodes) > episodes:
                    verdict, episodes = placing.place < their_placing.place, played
                    if ours.ci_low > theirs.ci_high or theirs.ci_low > ours.ci_high:
                        break
        if verdict is None and (self._won_over(other) or other._won_over(self)):
            return self._won_over(other)
        return verdict

    def _won_over(self, other: "Evidence") -> bool:
        """Whether it won the playoff of the other's sweep, which that did not reach or finish."""
        placing = self.playoff_of(other._ranking)
        if placing is None or placing.place > 1:
            return False
        return (theirs := other.own_playoff) is None or theirs.time_ms < placing.time_ms


def by_evidence(ranked: Sequence[T], evidence_of: Callable[[T], Evidence]) -> list[T]:
    """Items that are in the order of their scores, with each moved up above those that it beat."""
    evidence = [evidence_of(item) for item in ranked]
    unplaced = dict.fromkeys(index for index, each in enumerate(evidence) if each.measurements)
    order: dict[int, None] = {}
    for first in range(len(ranked)):
        waiting = [] if first in order else [first]
        while waiting:
            unplaced.pop(last := waiting[-1], None)  # So a circle of verdicts ends too.
            ahead = (index for index in unplaced if evidence[index].is_ahead_of(evidence[last]))
            if (better := next(ahead, None)) is None:
                order[waiting.pop()] = None
            else:
                waiting.append(better)
    return [ranked[index] for index in order]


def sweep_top_k(
    items: Iterable[T], keep: int | None, evidence_of: Callable[[T], Evidence]
) -> list[T]:
    """The best of one sweep's versions: by its playoff, and else as `best_scores` has them.

    No other measurement counts here, so publishing one deletes nothing.
    """
    pairs = [(item, evidence_of(item)) for item in items]
    pairs = best_scores(pairs, None, lambda pair: pair[1].trained)
    placings = [evidence.own_playoff for _, evidence in pairs]
    placed = sorted((-p.time_ms, p.place, index) for index, p in enumerate(placings) if p)
    if any(evidence.is_provisional for _, evidence in pairs):  # The sweep has trained on.
        placed = placed[:1]
    order = dict.fromkeys([*(index for *_, index in placed), *range(len(pairs))])
    return [pairs[index][0] for index in order][:keep]
