"""Which of a sweep's checkpoints deserve a place in its playoff. Nothing here touches a file."""

import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from rl_tracking.scores import top_k

SHORTLIST_SIZE = 16
_NEIGHBOURS = 5  # On each side


@dataclass(eq=False)
class Candidate:
    """A checkpoint, with the scores that its trial had around it. Higher is better in all."""

    key: str
    lineage: str  # Its trial, since PBT last replaced the weights
    merit: float | None
    nearby: list[float]
    awaited: int = _NEIGHBOURS  # How many later scores are still to be added
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def promise(self) -> float:
        """Half its own score, which shows a collapse, and half the trend, which has less luck."""
        trend = sum(self.nearby) / len(self.nearby) if self.nearby else -math.inf
        return trend if self.merit is None else (self.merit + trend) / 2


class Candidates:
    """The high scorers, the last weights of the leading trials, and the most promising others."""

    def __init__(self, size: int, keep_top_k: int | None) -> None:
        self.kept: list[Candidate] = []  # Oldest first
        self.worst = math.inf  # Of all merits that were noted
        self._top = min(keep_top_k or size, size // 2)  # These are the registered versions.
        self._lasts = max(1, size // 4)
        self._recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_NEIGHBOURS + 1))

    def note_score(self, lineage: str, merit: float) -> None:
        """Note each score, whether or not it has a checkpoint, and before that is offered."""
        self._recent[lineage].append(merit)
        self.worst = min(self.worst, merit)
        for candidate in self.kept:
            if candidate.awaited and candidate.lineage == lineage:
                candidate.nearby.append(merit)
                candidate.awaited -= 1

    def forget(self, lineage: str) -> None:
        self._recent.pop(lineage, None)

    def new(self, key: str, lineage: str, merit: float | None) -> Candidate:
        return Candidate(key, lineage, merit, list(self._recent.get(lineage, ())))

    def by_promise(self, *newer: Candidate) -> list[Candidate]:
        """The most promising first, and of equals the later."""
        return top_k([*self.kept, *newer][::-1], None, lambda candidate: candidate.promise)

    def by_need(self, *newer: Candidate) -> list[Candidate]:
        """In the order in which they get a place, if there is no room for all."""
        every, promising = [*self.kept, *newer], self.by_promise(*newer)
        scored = (candidate for candidate in every if candidate.merit is not None)
        top = top_k(scored, self._top, lambda candidate: candidate.merit)
        # With few trials, their next-to-last weights follow: a curriculum makes late scores low.
        seen: Counter[str] = Counter()
        age = {}
        for candidate in reversed(every):
            age[candidate] = seen[candidate.lineage]
            seen[candidate.lineage] += 1
        lasts = sorted(promising, key=age.__getitem__)[: self._lasts]
        return list(dict.fromkeys([*top[:1], *lasts[:1], *top, *lasts, *promising]))

    def trim(self, room: int, *newer: Candidate) -> list[Candidate]:
        """Add candidates, keep as many as there is room for, and return the others."""
        leaving = self.by_need(*newer)[room:]
        self.kept = [candidate for candidate in (*self.kept, *newer) if candidate not in leaving]
        return leaving
