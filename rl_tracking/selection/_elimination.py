"""The one elimination rule: find the best in the episodes and time that there are, and measure it.

The worst third leaves round by round, and any that is clearly worse at once. The winner then plays
seeds that had no part in choosing it. The evidence is each one's own scores, or else matches.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rl_tracking.errors import ArgumentError
from rl_tracking.selection._intervals import (
    Estimate,
)

SMALLEST_BUDGET = 10  # Of a playoff
FEWEST_FINAL_EPISODES, _MOST_FINAL_EPISODES = 20, 200  # Of `select_best`
_LARGE_FIELD = 17  # Above this, half leave in a round: more rounds would each be too short.
CLEAR_CONFIDENCE = 0.99


class OutOfTimeError(Exception):
    """The episodes that were asked for did not finish in time."""


@dataclass(frozen=True)
class Budget:
    """Episodes in all, and of those the winner's `final` ones if they are not left to the rule."""

    total: int
    final: int | None = None
    has_spare: bool = False  # Whether some are set aside for the winner's other way of acting
    baselines: int = 0  # Each plays the winner's final episodes too.

    def shares(self, total: int) -> tuple[int, int]:
        """The final and the spare episodes, if there is time for `total`."""
        final = max(3 * total // 20, min(20, total // 4))
        final = min(final, total // (2 + 2 * self.baselines))
        if self.final:
            final = self.final * total // self.total
        spare = min(max(total // 20, min(10, total // 8)), final, (total - final) // 4)
        return final, spare if self.has_spare else 0


def budget_for_all(
    budget: int, candidates: int, final_episodes: int | None, scenarios: int = 1, baselines: int = 0
) -> Budget:
    """A budget in which every candidate plays, or else an error that names one.

    It counts seeds, each of which is an episode in every scenario.
    """
    seeds, measured = budget // scenarios, 1 + baselines
    if candidates == 1:
        final_episodes = final_episodes or max(1, seeds // measured)
    final = final_episodes or min(max(seeds // 5, FEWEST_FINAL_EPISODES), _MOST_FINAL_EPISODES)
    needed = 2 * (candidates - 1)
    if final_episodes is None:
        final = min(final, seeds - needed, seeds // (2 * measured) if baselines else final)
        final = max(final, FEWEST_FINAL_EPISODES)
    if seeds < needed + measured * final:
        choosing, measuring = scenarios * needed, scenarios * measured * final
        raise ArgumentError(
            f"budget={budget} is too small for {candidates} checkpoint(s): choosing takes at "
            f"least {choosing} episodes, and measuring the winner {measuring}. "
            f"Pass budget={choosing + measuring} or more."
        )
    return Budget(seeds, final, baselines=baselines)


@dataclass(frozen=True)
class Standings:
    """The candidates that played, and how the winner was measured."""

    scores: dict[int, Estimate]  # Best first. The winner's is from its final episodes, if any.
    final_episodes: int  # They had no part in choosing. 0 if no time was left.
    was_shortened: bool  # For lack of time

    @property
    def order(self) -> list[int]:
        return list(self.scores)

    @property
    def winners_score(self) -> Estimate:
        return next(iter(self.scores.values()))


def _next_size(size: int) -> int:
    return min(size - 1, math.ceil(size / 2 if size > _LARGE_FIELD else 2 * size / 3))


def rounds_for(size: int) -> int:
    return 1 + rounds_for(_next_size(size)) if size > 1 else 0


class Elimination(ABC):
    """The rule, with its account of episodes. A subclass gathers and weighs the evidence."""

    _fewest_final: int  # That give an interval

    def __init__(self, budget: Budget, affordable: Callable[[], float]) -> None:
        self._budget, self._affordable = budget, affordable
        self._alive: list[int] = []  # Best first
        self._dropped: list[int] = []
        self._spent = 0
        self._has_timed_out = False

    def choose(self, defender: int | None) -> None:
        try:
            self._admit()
            while len(self._alive) > 1:
                staying = _next_size(len(self._alive))
                self._play_a_round()
                if len(self._alive) > staying:
                    claims = [self._alive[0], defender, *self._spared(), *self._alive]
                    self._keep([i for i in dict.fromkeys(claims) if i in self._alive][:staying])
        except OutOfTimeError:
            self._has_timed_out = True
            if not self._can_decide():
                raise

    def _episodes_left(self) -> tuple[int, int, int]:
        """The episodes that are left for choosing, and those for the winner's two measurements."""
        total = self._total()
        final, spare = self._budget.shares(total)
        final = max(final, self._fewest_final)
        set_aside = max(final, self._for_confirming()) + self._budget.baselines * final + spare
        return total - set_aside - self._spent, final, spare

    def _total(self) -> int:
        return int(min(self._budget.total, self._spent + self._affordable()))

    def _for_confirming(self) -> int:
        """The episodes that are kept for showing that limits are met."""
        return 0

    def _is_short_of_time(self) -> bool:
        return self._has_timed_out or self._spent + self._affordable() < self._budget.total

    def _keep(self, staying: Sequence[int | None]) -> None:
        self._dropped[:0] = [index for index in self._alive if index not in staying]
        self._alive = [index for index in self._alive if index in staying]

    def _spared(self) -> list[int]:
        """Those that stay for another round whatever their rank, as the defender does."""
        return []

    @abstractmethod
    def _admit(self) -> None:
        """Let in as many as there is room for."""

    @abstractmethod
    def _play_a_round(self) -> None:
        """Spend a round's share of what is left, rank the living, and drop the clearly worse."""

    @abstractmethod
    def _can_decide(self) -> bool:
        """Whether enough has been played for a verdict."""
