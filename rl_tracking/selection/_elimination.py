"""Finding the best candidate in the episodes and the time that there are, and measuring it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from rl_tracking.scores import top_k
from rl_tracking.selection._budgets import SMALLEST_BUDGET, Budget
from rl_tracking.selection._intervals import (
    EpisodeScores,
    Estimate,
    estimate_again,
    paired_difference,
)

# Plays these candidates on these episode numbers; higher is better. Failures are left out.
# The flag says that the episodes measure the winner. It may raise OutOfTimeError.
TimedPlay = Callable[[Sequence[int], range, bool], Mapping[int, EpisodeScores]]

_FIRST_ROUND = 2  # Episodes of each candidate
_ROOM_FOR_A_CANDIDATE = 4
_LARGE_FIELD = 17  # Above this, half leave in a round: more rounds would each be too short.
# The favourite of training starts ahead by this many standard deviations of one episode, in its
# total. So training breaks near ties, and counts for nothing once episodes leave no doubt.
_HEAD_START = 2
# No gap is clear in fewer episodes, and no tie in fewer than twice as many.
_FEWEST_FOR_CLEAR = 15
_CLEAR_CONFIDENCE = 0.99


class OutOfTimeError(Exception):
    """The episodes that were asked for did not finish in time."""


@dataclass(frozen=True)
class Standings:
    """The candidates that played, best first, and how the winner was measured."""

    order: list[int]
    final_episodes: range  # They had no part in choosing. Empty if no time was left.
    score: Estimate | None  # The winner's, from those
    spare: int  # How many episodes are left for trying the winner's other way of acting
    was_shortened: bool  # For lack of time


def eliminate(
    play: TimedPlay,
    candidates: int,
    budget: Budget,
    *,
    by_need: Sequence[int] | None = None,
    defender: int | None = None,
    affordable: Callable[[], float] = lambda: math.inf,
    worst: float = math.inf,
) -> Standings:
    """Drop the worst third round by round, then measure the winner on episodes not yet played.

    With `by_need`, candidates are numbered from the one that training favours most, and if there
    is no room for all, the first of it play. The `defender` reaches the last round unless it is
    clearly worse. `affordable` says how many more episodes the time allows. `worst` is the lowest
    score that training saw, which hints at the cost of a failure.
    """
    elimination = _Elimination(play, candidates, budget, affordable)
    elimination.choose(by_need, defender)
    return elimination.measure(worst)


def _next_size(size: int) -> int:
    return min(size - 1, math.ceil(size / 2 if size > _LARGE_FIELD else 2 * size / 3))


def _rounds(size: int) -> int:
    return 1 + _rounds(_next_size(size)) if size > 1 else 0


def _lead(scores: EpisodeScores, others: EpisodeScores) -> float:
    """The mean difference over the episodes that both have played."""
    return float(np.mean(scores[: len(others)] - others[: len(scores)]))


def _did_better(scores: EpisodeScores, others: EpisodeScores, winners: EpisodeScores) -> bool:
    """Whether it came closer to the winner than the other, and beat that or matched the winner."""
    is_twin = np.array_equal(scores, winners[: len(scores)])
    is_closer = _lead(scores, winners) > _lead(others, winners)
    return is_closer and (is_twin or _lead(scores, others) > 0)


class _Elimination:
    """The state of `eliminate`: each candidate's scores, and who is still in."""

    def __init__(
        self, play: TimedPlay, candidates: int, budget: Budget, affordable: Callable[[], float]
    ) -> None:
        self._play, self._affordable = play, affordable
        self._shares, self._budget = budget.shares, budget.total
        self._favour = np.zeros(candidates)
        self._scores: dict[int, EpisodeScores] = {}
        self._alive: list[int] = []  # Best first
        self._dropped: list[int] = []
        self._spent = 0
        self._reached = 0  # No candidate has played an episode of this number or above.
        self._has_timed_out = False

    def _episodes_left(self) -> tuple[int, int, int]:
        """The episodes that are left for choosing, and those for the winner's two measurements."""
        total = int(min(self._budget, self._spent + self._affordable()))
        final, spare = self._shares(total)
        return total - final - spare - self._spent, max(final, 2), spare

    def _play_up_to(self, players: Sequence[int], count: int) -> list[int]:
        """Have candidates that are level play until each has `count` scores. Returns who did."""
        episodes = range(len(self._scores.get(players[0], ())), count)
        self._spent += len(players) * len(episodes)
        self._reached = max(self._reached, count)
        results = self._play(players, episodes, False)
        for index, new in results.items():
            self._scores[index] = np.concatenate([self._scores.get(index, []), new])
        return [index for index in players if index in results]

    def choose(self, by_need: Sequence[int] | None, defender: int | None) -> None:
        try:
            if by_need is None:
                self._admit_all()
            else:
                self._favour = np.linspace(_HEAD_START, -_HEAD_START, len(self._favour))
                self._admit_by_need(list(by_need))
            while len(self._alive) > 1:
                self._next_round(defender)
        except OutOfTimeError:
            self._has_timed_out = True
            if len(self._alive) < min(2, len(self._favour)):
                raise

    def _admit_all(self) -> None:
        everyone = list(range(len(self._favour)))
        if len(everyone) == 1:
            self._alive, self._scores[0] = everyone, np.zeros(0)
            return
        self._rank(self._play_up_to(everyone, 1))

    def _admit_by_need(self, waiting: list[int]) -> None:
        """Let in as many as there is room for. The first two show what an episode costs."""
        if pair := self._play_up_to(waiting[:2], 1):
            self._rank(self._play_up_to(pair, _FIRST_ROUND))
        del waiting[:2]
        if self._spent + self._affordable() < SMALLEST_BUDGET:
            self._alive = []
            raise OutOfTimeError
        while waiting:
            for_choosing = self._episodes_left()[0] + self._spent
            room = for_choosing // _ROOM_FOR_A_CANDIDATE - len(self._scores)
            if (count := min(room, max(2, len(self._scores)))) < 1:
                return
            self._rank(self._alive + self._play_up_to(waiting[:count], _FIRST_ROUND))
            del waiting[:count]

    def _next_round(self, defender: int | None) -> None:
        size, played = len(self._alive), len(self._scores[self._alive[0]])
        room = self._episodes_left()[0]
        if self._dropped:
            goal = played + min(max(1, room // _rounds(size) // size), room // size)
        else:  # The first round has begun already.
            goal = (room + played * size) // _rounds(size) // size
        while played < goal and len(self._alive) > 1:
            played = min(goal, max(_FEWEST_FOR_CLEAR, 2 * played))
            self._rank(self._play_up_to(self._alive, played))
            self._keep([index for index in self._alive if not self._is_settled(index)])
        if len(self._alive) > _next_size(size):
            # Copies of one lucky policy must not take every place.
            unlike = [index for index in self._alive if not self._plays_as_leader(index)]
            first = [self._alive[0], defender, *unlike[:1], *self._alive]
            self._keep([i for i in dict.fromkeys(first) if i in self._alive][: _next_size(size)])

    def _rank(self, players: list[int]) -> None:
        players = sorted(players)
        merits = {}
        if players:
            table = np.array([self._scores[index] for index in players])
            noise = np.median((table - table.mean(axis=0)).std(axis=1))
            totals = table.sum(axis=1) + noise * self._favour[players]
            merits = dict(zip(players, totals.tolist(), strict=True))
        self._alive = top_k(players, None, merits.get)

    def _keep(self, staying: Sequence[int | None]) -> None:
        self._dropped[:0] = [index for index in self._alive if index not in staying]
        self._alive = [index for index in self._alive if index in staying]

    def _plays_as_leader(self, index: int) -> bool:
        return np.array_equal(self._scores[index], self._scores[self._alive[0]])

    def _is_settled(self, index: int) -> bool:
        """Whether more episodes would not lift a candidate above the leader."""
        scores, leader = self._scores[index], self._alive[0]
        if index == leader or len(scores) < _FEWEST_FOR_CLEAR:
            return False
        if self._plays_as_leader(index):
            return len(scores) >= 2 * _FEWEST_FOR_CLEAR
        return paired_difference(scores, self._scores[leader], _CLEAR_CONFIDENCE).high < 0

    def _failure_score(self, worst: float) -> float:
        """What an unseen failure may score. There is none if weights matter and seeds do not."""
        played = [scores for scores in self._scores.values() if len(scores)]
        lows = {float(scores.min()) for scores in played}
        is_deterministic = len(lows) > 1 and not any(map(np.ptp, played))
        return math.inf if is_deterministic else min([worst, *lows])

    def _placed(self, order: list[int]) -> list[int]:
        """Move each loser past worse ones that outlasted it, as a defender or for being no twin."""
        placed, scores = order[:1], self._scores
        for index in order[1:]:
            at = len(placed)
            while at > 1 and _did_better(scores[index], scores[placed[at - 1]], scores[order[0]]):
                at -= 1
            placed.insert(at, index)
        return placed

    def measure(self, worst: float) -> Standings:
        """Measure the winner. If it fails now, the runner-up takes its place."""
        order, (_, wanted, spare) = self._alive + self._dropped, self._episodes_left()
        is_short = self._has_timed_out or self._spent + self._affordable() < self._budget
        first, fresh = self._reached, np.zeros(0)
        with suppress(OutOfTimeError):
            while order and (left := min(wanted - len(fresh), self._budget - self._spent)) > 0:
                # In parts if time is short, so that a timeout leaves the finished ones.
                count, start = int(min(left, max(2, self._affordable() / 2))), first + len(fresh)
                self._spent += count
                if new := self._play(order[:1], range(start, start + count), True):
                    fresh = np.concatenate([fresh, new[order[0]]])
                else:
                    self._spent -= count + len(fresh)  # The next needs as many.
                    order, fresh = order[1:], np.zeros(0)
        return Standings(
            self._placed(order),
            range(first, first + len(fresh)),
            estimate_again(fresh, self._scores[order[0]], self._failure_score(worst))
            if len(fresh)
            else None,
            min(spare, len(fresh), self._budget - self._spent),
            is_short or len(fresh) < wanted,
        )
