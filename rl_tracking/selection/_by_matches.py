"""Elimination by ratings from matches."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rl_tracking.selection._elimination import (
    CLEAR_CONFIDENCE,
    Budget,
    Elimination,
    OutOfTimeError,
    Standings,
    rounds_for,
)
from rl_tracking.selection._intervals import (
    Estimate,
    estimate,
)
from rl_tracking.selection._ratings import Fit, Match, Pair, fit_ratings, schedule

_GAMES_FOR_A_CANDIDATE = 8  # It takes so much room to let one in.


@dataclass(frozen=True)
class MatchStandings(Standings):
    """Each score is a share of the points against all the others."""

    tied: list[int]  # Those that could not be told from the winner


class Matches(Protocol):
    """Plays matches, and keeps their results."""

    def play(self, matches: Sequence[Match], is_final: bool) -> None:
        """Play on new seeds. It may raise OutOfTimeError."""

    def pairs(self) -> list[Pair]:
        """All results so far, but for those of players that failed."""

    def has_failed(self, player: int) -> bool: ...


def eliminate_by_matches(
    matches: Matches,
    by_need: Sequence[int],
    budget: int,
    *,
    defender: int | None = None,
    affordable: Callable[[], float] = lambda: math.inf,
) -> MatchStandings | None:
    """Choose by ratings from matches. Of equals, the lower number leads. None: no match ended.

    The arguments are as for `eliminate`.
    """
    elimination = _ByMatches(matches, by_need, Budget(budget), affordable)
    elimination.choose(defender)
    return elimination.measure() if matches.pairs() else None


class _ByMatches(Elimination):
    _fewest_final = 4  # Two pairs

    def __init__(
        self,
        matches: Matches,
        by_need: Sequence[int],
        budget: Budget,
        affordable: Callable[[], float],
    ) -> None:
        super().__init__(budget, affordable)
        self._matches, self._by_need = matches, by_need
        self._left_some_out = False  # For lack of time

    def _play(self, matches: Sequence[Match], *, is_final: bool = False) -> None:
        self._spent += 2 * sum(match.pairs for match in matches)
        self._matches.play(matches, is_final)

    def _can_decide(self) -> bool:
        return bool(self._alive and self._matches.pairs())

    def _admit(self) -> None:
        self._play([Match(self._by_need[0], self._by_need[1], 1)])  # It shows what a game costs.
        count = max(2, self._episodes_left()[0] // _GAMES_FOR_A_CANDIDATE)
        self._alive = sorted(self._by_need[:count])
        self._left_some_out = count < len(self._by_need) and self._is_short_of_time()

    def _play_a_round(self) -> None:
        before, size = self._spent, len(self._alive)
        for part in (0.2, 0.5, 1):  # Each part shows how much time the rest will take.
            done, room = self._spent - before, self._episodes_left()[0]
            games_each = int(2 * (part * (room + done) / rounds_for(size) - done) / size)
            if not (done or self._dropped):  # Without these, some would have no rating.
                games_each = max(games_each, 4)
            if games_each >= 2:
                self._play(_trimmed(schedule(self._alive, games_each, self._spent), room))
        if not self._matches.pairs():
            self._alive = []
            return
        fit = fit_ratings(self._matches.pairs())
        ranked = self._alive = _by_rating(self._alive, fit)
        self._keep([i for i in ranked if fit.lead(ranked[0], i, CLEAR_CONFIDENCE).low <= 0])

    def measure(self) -> MatchStandings:
        """Have the winner play all the others again. If it fails now, it is out."""
        fit = fit_ratings(self._matches.pairs())
        winner = _by_rating(self._alive or list(fit.places), fit)[0]
        # By rating and not by round, since a defender may have outlasted better ones.
        others = _by_rating([each for each in fit.places if each != winner], fit)
        lap, chosen, fresh = 2 * len(others), len(self._matches.pairs()), list[float]()
        _, final, _ = self._episodes_left()
        laps = min(max(1, final // lap), (self._budget.total - self._spent) // lap)
        with suppress(OutOfTimeError):
            while laps > 0:  # Only whole laps count, since any other mix of opponents misstates it.
                now = int(min(laps, max(1, self._affordable() / 3 // lap)))
                self._play([Match(winner, other, now) for other in others], is_final=True)
                fresh, laps = [pair.points for pair in self._matches.pairs()[chosen:]], laps - now
        if self._matches.has_failed(winner):
            winner, fresh = others.pop(0), []
        scores = {each: fit.against_the_field(each) for each in (winner, *others)}
        if len(fresh) > 1:
            mean, low, high = estimate(np.array(fresh))
            scores[winner] = Estimate(mean, max(low, 0.0), min(high, 1.0))
        # A game's cost is known only roughly, so it takes more than a small shortfall.
        for_choosing = self._budget.total - self._budget.shares(self._budget.total)[0]
        is_short = self._spent + self._affordable() < for_choosing
        return MatchStandings(
            scores=scores,
            final_episodes=2 * len(fresh) if len(fresh) > 1 else 0,
            was_shortened=is_short or self._has_timed_out or self._left_some_out,
            tied=[each for each in others if fit.lead(winner, each).low <= 0],
        )


def _trimmed(matches: list[Match], games: int) -> list[Match]:
    """The same matches, with fewer pairs if rounding has made them too many."""
    if 2 * sum(match.pairs for match in matches) <= games:
        return matches
    return [match._replace(pairs=max(1, match.pairs - 1)) for match in matches]


def _by_rating(players: Sequence[int], fit: Fit) -> list[int]:
    rated = sorted(player for player in players if player in fit.places)
    return sorted(rated, key=lambda player: -round(fit.rating(player).mean, 3))
