"""Elimination by each candidate's own scores, on shared seeds.

Under limits, a score counts by the chance that new seeds will show the limits to be met.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from rl_tracking.scores import BROKEN, MET
from rl_tracking.selection._elimination import (
    CLEAR_CONFIDENCE,
    FEWEST_FINAL_EPISODES,
    SMALLEST_BUDGET,
    Budget,
    Elimination,
    OutOfTimeError,
    Standings,
    rounds_for,
)
from rl_tracking.selection._intervals import (
    EpisodeScores,
    Estimate,
    estimate_again,
    estimate_among,
)
from rl_tracking.selection._limits import TO_SEE_A_RARE_FAILURE, Limits
from rl_tracking.selection._scenarios import columns_of, worst_column, worst_difference, worst_of

# Plays these candidates on these episode numbers; higher is better. Failures are left out.
# Where the worst scenario counts, the scores have a column for each.
# The flag says that the episodes measure the winner. It may raise OutOfTimeError.
TimedPlay = Callable[[Sequence[int], range, bool], Mapping[int, EpisodeScores]]

_FIRST_ROUND = 2  # Episodes of each candidate
_EPISODES_FOR_A_CANDIDATE = 4  # It takes so much room to let one in.
# The favourite of training starts ahead by this many standard deviations of one episode, in its
# total. So training breaks near ties, and counts for nothing once episodes leave no doubt.
_HEAD_START = 2
# No gap is clear in fewer episodes, and no tie in fewer than twice as many.
_FEWEST_FOR_CLEAR = 15
_SAFE, _CERTAIN = 0.8, 0.995  # Chances of being confirmed
_FOR_CONFIRMING = 0.4  # The share of a budget
# That are played to their end. Each is another chance to pass a limit by luck.
_MOST_CONFIRMATIONS = 3


@dataclass(frozen=True)
class ScoreStandings(Standings):
    spare: int  # How many episodes are left for trying the winner's other way of acting
    for_a_baseline: int  # How many of the winner's final episodes each baseline can play


def eliminate(
    play: TimedPlay,
    candidates: int,
    budget: Budget,
    *,
    by_need: Sequence[int] | None = None,
    defender: int | None = None,
    affordable: Callable[[], float] = lambda: math.inf,
    worst: float = math.inf,
    limits: Limits | None = None,
) -> ScoreStandings:
    """Choose by each candidate's scores on shared seeds.

    With `by_need`, candidates are numbered from the one that training favours most, and if there
    is no room for all, the first of it play. The `defender` reaches the last round unless it is
    clearly worse. `affordable` says how many more episodes the time allows. `worst` is the lowest
    score that training saw, which hints at the cost of a failure.
    """
    elimination = _ByScores(play, candidates, by_need, budget, affordable, limits)
    elimination.choose(defender)
    return elimination.measure(worst)


class _ByScores(Elimination):
    _fewest_final = 2

    def __init__(
        self,
        play: TimedPlay,
        candidates: int,
        by_need: Sequence[int] | None,
        budget: Budget,
        affordable: Callable[[], float],
        limits: Limits | None,
    ) -> None:
        super().__init__(budget, affordable)
        self._limits = limits
        self._play, self._candidates, self._by_need = play, candidates, by_need
        head_start = 0 if by_need is None else _HEAD_START
        self._favour = np.linspace(head_start, -head_start, candidates)
        self._tables: dict[int, EpisodeScores] = {}
        self._scores: dict[int, EpisodeScores] = {}  # Of each table, the column that counts
        self._fresh: dict[int, EpisodeScores] = {}  # The tables that measure a winner
        self._reached = 0  # No candidate has played an episode of this number or above.

    def _play_up_to(self, players: Sequence[int], count: int) -> list[int]:
        """Have candidates that are level play until each has `count` scores. Returns who did."""
        episodes = range(len(self._scores.get(players[0], ())), count)
        self._spent += len(players) * len(episodes)
        self._reached = max(self._reached, count)
        results = self._play(players, episodes, False)
        for index, new in results.items():
            self._tables[index] = _joined(self._tables.get(index), new)
            self._scores[index] = worst_column(self._tables[index])
        if self._limits:
            self._limits.note(results)
        return [index for index in players if index in results]

    def _for_confirming(self) -> int:
        if not self._limits:
            return 0
        total = self._total()
        return max(int(_FOR_CONFIRMING * total), min(TO_SEE_A_RARE_FAILURE, 3 * total // 5))

    def _can_decide(self) -> bool:
        return len(self._alive) >= min(2, self._candidates)

    def _admit(self) -> None:
        if self._by_need is not None:
            self._admit_by_need(list(self._by_need))
        elif self._candidates == 1:
            self._alive, self._scores[0], self._tables[0] = [0], np.zeros(0), np.zeros(0)
        else:
            self._rank(self._play_up_to(list(range(self._candidates)), 1))

    def _admit_by_need(self, waiting: list[int]) -> None:
        pair = self._play_up_to(waiting[:2], 1)  # They show what an episode costs.
        if pair:
            self._rank(self._play_up_to(pair, _FIRST_ROUND))
        del waiting[:2]
        if self._spent + self._affordable() < SMALLEST_BUDGET:
            self._alive = []
            raise OutOfTimeError
        while waiting:
            for_choosing = self._episodes_left()[0] + self._spent
            room = for_choosing // _EPISODES_FOR_A_CANDIDATE - len(self._scores)
            count = min(room, max(2, len(self._scores)))
            if count < 1:
                return
            self._rank(self._alive + self._play_up_to(waiting[:count], _FIRST_ROUND))
            del waiting[:count]

    def _play_a_round(self) -> None:
        size, played = len(self._alive), len(self._scores[self._alive[0]])
        room = self._episodes_left()[0]
        if self._dropped:
            goal = played + min(max(1, room // rounds_for(size) // size), room // size)
        else:  # The first round has begun already.
            goal = (room + played * size) // rounds_for(size) // size
        while played < goal and len(self._alive) > 1:
            played = min(goal, max(_FEWEST_FOR_CLEAR, 2 * played))
            self._rank(self._play_up_to(self._alive, played))
            self._keep([index for index in self._alive if not self._is_settled(index)])

    def _spared(self) -> list[int]:
        """Copies of one lucky policy must not take every place, nor those close to a limit."""
        if self._limits and self._alive:
            chance = partial(self._limits.chance, count=self._for_confirming())
            return [max(self._alive, key=lambda index: min(chance(index), _SAFE))]
        return [index for index in self._alive if not self._plays_as_leader(index)][:1]

    def _rank(self, players: list[int]) -> None:
        players = sorted(players)
        merits = {}
        if players:
            table = np.array([self._scores[index] for index in players])
            noise = np.median((table - table.mean(axis=0)).std(axis=1))
            totals = table.sum(axis=1) + noise * self._favour[players]
            merits = dict(zip(players, totals.tolist(), strict=True))
        self._alive = sorted(players, key=lambda index: -merits[index])
        if self._limits and players:
            means = {index: merits[index] / len(self._scores[index]) for index in players}
            self._alive = self._by_prospect(self._limits, means)

    def _by_prospect(self, limits: Limits, means: dict[int, float]) -> list[int]:
        """By what each would gain over having no policy, times its chance of being confirmed."""
        every = [*means.values(), *(float(np.mean(each)) for each in self._scores.values())]
        nothing = min(every) - (float(np.ptp(every)) / 10 or 1)
        count = max(1, self._for_confirming())
        gains = {i: limits.chance(i, count) * (mean - nothing) for i, mean in means.items()}
        return sorted(self._alive, key=lambda i: (-gains[i], max(0, limits.excess(i))))

    def _plays_as_leader(self, index: int) -> bool:
        return np.array_equal(self._scores[index], self._scores[self._alive[0]])

    def _is_settled(self, index: int) -> bool:
        """Whether more episodes would not lift a candidate above the leader."""
        scores, leader = self._scores[index], self._alive[0]
        if index == leader or len(scores) < _FEWEST_FOR_CLEAR:
            return False
        if self._limits and BROKEN in self._limits.verdicts(index):
            return True
        if self._limits and not self._limits.is_likely(leader, self._for_confirming()):
            return False
        if self._plays_as_leader(index):
            return len(scores) >= 2 * _FEWEST_FOR_CLEAR
        gap = worst_difference(self._tables[index], self._tables[leader], CLEAR_CONFIDENCE)
        return gap.high < 0

    def _placed(self, order: list[int]) -> list[int]:
        """Move each loser past worse ones that outlasted it, as a defender or for being no twin."""
        scores, winners = self._scores, self._scores[order[0]]
        leads = {index: _lead(scores[index], winners) for index in order[1:]}

        def did_better(index: int, other: int) -> bool:
            """Whether it came closer to the winner, and beat the other or matched the winner."""
            if leads[index] <= leads[other]:
                return False
            own = scores[index]
            return _lead(own, scores[other]) > 0 or np.array_equal(own, winners[: len(own)])

        placed = order[:1]
        for index in order[1:]:
            at = len(placed)
            while at > 1 and did_better(index, placed[at - 1]):
                at -= 1
            placed.insert(at, index)
        return placed

    def measure(self, worst: float) -> ScoreStandings:
        """Measure the winner. If it fails now, the runner-up takes its place."""
        order, (_, wanted, spare) = self._alive + self._dropped, self._episodes_left()
        is_short = self._is_short_of_time()
        with suppress(OutOfTimeError):
            if self._limits and order and len(self._scores[order[0]]):  # Else it plays all.
                self._confirm(self._limits, order, wanted)
            while order and not (self._fresh or self._play_anew(order[0], wanted)):
                del order[0]
        if self._limits and order:
            order = self._by_their_limits(self._limits, order)
        elif order:
            order = self._placed(order)
        final = len(self._fresh.get(order[0], ())) if order else 0
        left = max(0, int(min(self._budget.total - self._spent, self._affordable())))
        return ScoreStandings(
            scores=self._estimates(order, worst) if order else {},
            final_episodes=final,
            was_shortened=is_short or (final < wanted and not self._limits),
            spare=min(spare, final, self._budget.total - self._spent),
            for_a_baseline=min(final, max(2, left // max(1, self._budget.baselines))),
        )

    def _play_anew(
        self, index: int, wanted: int, gives_up: Callable[[], bool] | None = None
    ) -> bool:
        """Have a candidate play seeds that none has had. False if it fails."""
        while True:
            done = len(self._fresh.get(index, ()))
            left = min(wanted - done, self._budget.total - self._spent)
            if left <= 0 or (done and gives_up and gives_up()):
                self._reached += done
                return True
            if gives_up:
                left = min(left, max(done, _FEWEST_FOR_CLEAR))
            # In parts if time is short, so that a timeout leaves the finished ones.
            count = int(min(left, max(2, self._affordable() / 2)))
            start = self._reached + done
            self._spent += count
            new = self._play([index], range(start, start + count), True)
            if not new:
                self._spent -= count + done  # The next needs as many.
                self._fresh.pop(index, None)
                return False
            self._fresh[index] = _joined(self._fresh.get(index), new[index])
            if self._limits:
                self._limits.note([index])

    def _confirm(self, limits: Limits, order: list[int], least: int) -> None:
        """Play the leader until it is shown to meet the limits, or else the next that may.

        It may give up at any look, but passes only at a number of episodes that was set before.
        """
        fewest, for_baselines = min(least, FEWEST_FINAL_EPISODES), self._budget.baselines * least
        chances = _MOST_CONFIRMATIONS
        while order and chances:
            left = self._total() - self._spent - for_baselines
            waiting = [index for index in order if index not in self._fresh]
            index = self._next_to_play(limits, order, waiting, max(least, left))
            if index is None or (self._fresh and left < least):
                return
            waiting.remove(index)
            reserve, spare = _next_to_confirm(limits, waiting, max(1, left // 3)), left
            if reserve is not None:
                spare -= limits.episodes_to_confirm(reserve, fewest, max(fewest, left // 3))
            # Even one that seems certain plays on, as it may have a rare failure.
            wanted = max(least, min(TO_SEE_A_RARE_FAILURE, spare))
            count = limits.episodes_to_confirm(index, wanted, max(least, left))
            if limits.chance(index, count) < _CERTAIN:
                count = max(least, min(count, spare))
            gives_up = partial(self._is_lost, limits, index, count, least if reserve is None else 0)
            if not self._play_anew(index, count, gives_up):
                order.remove(index)
            elif self._is_confirmed(limits, index):
                return
            chances -= len(self._fresh.get(index, ())) == count
            least = fewest

    def _next_to_play(
        self, limits: Limits, order: list[int], waiting: list[int], count: int
    ) -> int | None:
        """The leader, or the next that may be confirmed. If none may, the closest is measured."""
        if order[0] in waiting and not limits.is_hopeless(order[0], count):
            return order[0]
        hopeful, closest = _next_to_confirm(limits, waiting, count), min(order, key=limits.excess)
        return closest if hopeful is None and closest in waiting else hopeful

    def _is_lost(self, limits: Limits, index: int, count: int, least: int) -> bool:
        return len(self._fresh[index]) >= least and limits.is_hopeless(index, count)

    def _is_confirmed(self, limits: Limits, index: int) -> bool:
        return index in self._fresh and limits.verdicts(index, len(self._fresh[index])) == {MET}

    def _by_their_limits(self, limits: Limits, order: list[int]) -> list[int]:
        """The one that was confirmed or came closest, and those beyond a limit last."""
        tried = list(self._fresh) or order[:1]
        winner = min(tried, key=lambda i: (not self._is_confirmed(limits, i), limits.excess(i)))
        losers = self._placed([winner, *(index for index in order if index != winner)])[1:]
        return [winner, *sorted(losers, key=lambda index: max(0, limits.excess(index)))]

    def _estimates(self, order: list[int], worst: float) -> dict[int, Estimate]:
        """Each interval allows for unseen episodes that score as badly as any that were seen."""
        winner, tables = order[0], self._tables
        played = [each for table in tables.values() for each in columns_of(table) if len(each)]
        lows = {float(scores.min()) for scores in played}
        every = np.concatenate([*played, *map(np.ravel, self._fresh.values())])
        worst, best = min([worst, *lows]), float(every.max())

        def among(index: int) -> Estimate:
            table = tables[index]
            own = columns_of(_joined(table, self._fresh[index]) if index in self._fresh else table)
            return worst_of(len(own), lambda at, level: estimate_among(own[at], worst, best, level))

        if winner not in self._fresh:
            return {index: among(index) for index in order}
        # If weights matter and seeds do not, the winner has no failure to fear.
        is_deterministic = len(lows) > 1 and not any(map(np.ptp, played))
        fresh, feared = columns_of(self._fresh[winner]), math.inf if is_deterministic else worst
        earlier = np.reshape(tables[winner], (-1, len(fresh))).T
        own = worst_of(
            len(fresh), lambda at, level: estimate_again(fresh[at], earlier[at], feared, level)
        )
        return {winner: own} | {index: among(index) for index in order[1:]}


def _joined(table: EpisodeScores | None, more: EpisodeScores) -> EpisodeScores:
    return more if table is None or not len(table) else np.concatenate([table, more])


def _next_to_confirm(limits: Limits, order: Sequence[int], count: int) -> int | None:
    """The best that so many episodes will very likely confirm, or else the best that they may."""
    hopeful = [index for index in order if not limits.is_hopeless(index, count)]
    probable = [index for index in hopeful if limits.chance(index, count) > _SAFE]
    return next(iter(probable or hopeful), None)


def _lead(scores: EpisodeScores, others: EpisodeScores) -> float:
    """The mean difference over the episodes that both have played."""
    gaps = scores[: len(others)] - others[: len(scores)]
    return float(gaps.sum()) / len(gaps)
