"""Which of a sweep's checkpoints deserve a place in its playoff. Nothing here touches a file."""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from rl_tracking.scores import Measurement, best_scores, top_k

SHORTLIST_SIZE = 16
_NEIGHBOURS = 5  # On each side
_SAFEST = 2  # The best within a limit are often within it only by luck.


@dataclass(eq=False)
class Entry:
    """A checkpoint, with the merits of the scores that its trial had around it."""

    key: str
    lineage: str  # Its trial, since PBT last replaced the weights
    score: Measurement | None
    nearby: list[float]
    awaited: int = _NEIGHBOURS  # How many later scores are still to be added
    facts: dict[str, Any] = field(default_factory=dict)
    iteration: int = 0

    @property
    def task(self) -> str:
        task = self.score and self.score.objective.task
        return task.name if task else ""

    @property
    def promise(self) -> float:
        """Half its own score, which shows a collapse, and half the trend, which has less luck."""
        trend = sum(self.nearby) / len(self.nearby) if self.nearby else -math.inf
        return (self.score.merit + trend) / 2 if self.score else trend


def _is_unranked(entries: list[Entry]) -> bool:
    """Whether their scores say little, being constant or against changing opponents."""
    scores = [each.score for each in entries if each.score]
    if any(score.era for score in scores):
        return True
    return any(score.recency for score in scores) and len({score.merit for score in scores}) == 1


def _spread(entries: list[Entry]) -> list[Entry]:
    """In an order whose every beginning is spread over training. Self-play can collapse."""
    rest = sorted(entries, key=lambda entry: entry.iteration)
    leaving = []
    while len(rest) > 1:
        marks = [0, *(entry.iteration for entry in rest)]
        gaps = [after - before for before, after in zip(marks, marks[2:], strict=False)]
        leaving.append(rest.pop(gaps.index(min(gaps))))
    return [*rest, *reversed(leaving)]


def _by_their_limits(entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """The few that were furthest from breaking a limit, and all that were within them."""
    excess = {e: e.score.excess for e in entries if e.score and e.score.excess is not None}
    measured = [entry for entry in excess if excess[entry] < math.inf]
    safest = sorted(measured, key=excess.__getitem__)[:_SAFEST]
    return safest, [entry for entry in measured if excess[entry] <= 0]


class Entries:
    """The high scorers, the last weights of the leading trials, and the most promising others."""

    def __init__(self, size: int, keep_top_k: int | None) -> None:
        self.kept: list[Entry] = []  # Oldest first
        self.worst = math.inf  # Of all merits that were noted
        self._top = min(keep_top_k or size, size // 2)  # These are the registered versions.
        self._lasts = max(1, size // 4)
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_NEIGHBOURS + 1))

    def note_score(self, lineage: str, merit: float) -> None:
        """Note each score, whether or not it has a checkpoint, and before that is offered."""
        self._recent[lineage].append(merit)
        self.worst = min(self.worst, merit)
        for entry in self.kept:
            if entry.awaited and entry.lineage == lineage:
                entry.nearby.append(merit)
                entry.awaited -= 1

    def forget(self, lineage: str) -> None:
        self._recent.pop(lineage, None)

    def new(self, key: str, lineage: str, score: Measurement | None, iteration: int = 0) -> Entry:
        return Entry(key, lineage, score, list(self._recent.get(lineage, ())), iteration=iteration)

    def by_promise(self, *newer: Entry) -> list[Entry]:
        """The most promising first, and of equals the later."""
        every = [*self.kept, *newer][::-1]
        if _is_unranked(every):
            return top_k(every, None, lambda entry: entry.iteration)
        return top_k(every, None, lambda entry: entry.promise)

    def by_need(self, *newer: Entry) -> list[Entry]:
        """In the order in which they get a place, if there is no room for all."""
        every, promising = [*self.kept, *newer], self.by_promise(*newer)
        scored = (entry for entry in every if entry.score)
        top = best_scores(scored, self._top, lambda entry: entry.score)
        # With few trials, their next-to-last weights follow: a curriculum makes late scores low.
        seen: Counter[str] = Counter()
        age = {}
        for entry in reversed(every):
            age[entry] = seen[entry.lineage]
            seen[entry.lineage] += 1
        lasts = sorted(promising, key=age.__getitem__)[: self._lasts]
        others = _spread(every) if _is_unranked(every) else promising
        # Where `env_config` is searched, the highest scores may only be those of its easiest value.
        tasks = {each.task: each for each in reversed(promising) if each.task}
        leaders = [each for each in promising if len(tasks) > 1 and tasks.get(each.task) is each]
        safest, allowed = _by_their_limits(promising)
        # Training may misjudge a limit, as it samples actions. So high scorers keep some places.
        others = [each for pair in zip_longest(allowed, others) for each in pair if each]
        first = *top[:1], *safest[:1], *lasts[:1], *leaders
        return list(dict.fromkeys([*first, *top, *safest, *lasts, *others]))

    def trim(self, room: int, *newer: Entry) -> list[Entry]:
        """Add entries, keep as many as there is room for, and return the others."""
        leaving = self.by_need(*newer)[room:]
        self.kept = [entry for entry in (*self.kept, *newer) if entry not in leaving]
        return leaving
