"""The one elimination rule: find the best in the episodes and time that there are, and measure it.

The worst third leaves round by round, and any that is clearly worse at once. The winner then plays
seeds that had no part in choosing it. The evidence is each one's own scores, or else matches.
Under limits, a score counts by the chance that those new seeds will show the limits to be met.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from rl_tracking.errors import ArgumentError
from rl_tracking.scores import BROKEN, MET
from rl_tracking.selection._intervals import (
    EpisodeScores,
    Estimate,
    estimate,
    estimate_again,
    estimate_among,
)
from rl_tracking.selection._limits import TO_SEE_A_RARE_FAILURE, Limits
from rl_tracking.selection._ratings import Fit, Match, Pair, fit_ratings, schedule
from rl_tracking.selection._scenarios import columns_of, worst_column, worst_difference, worst_of

# Plays these candidates on these episode numbers; higher is better. Failures are left out.
# Where the worst scenario counts, the scores have a column for each.
# The flag says that the episodes measure the winner. It may raise OutOfTimeError.
TimedPlay = Callable[[Sequence[int], range, bool], Mapping[int, EpisodeScores]]

SMALLEST_BUDGET = 10  # Of a playoff
_FEWEST_FINAL_EPISODES, _MOST_FINAL_EPISODES = 20, 200  # Of `select_best`
_FIRST_ROUND = 2  # Episodes of each candidate
_EPISODES_FOR_A_CANDIDATE, _GAMES_FOR_A_CANDIDATE = 4, 8  # It takes so much room to let one in.
_LARGE_FIELD = 17  # Above this, half leave in a round: more rounds would each be too short.
# The favourite of training starts ahead by this many standard deviations of one episode, in its
# total. So training breaks near ties, and counts for nothing once episodes leave no doubt.
_HEAD_START = 2
# No gap is clear in fewer episodes, and no tie in fewer than twice as many.
_FEWEST_FOR_CLEAR = 15
_CLEAR_CONFIDENCE = 0.99
_SAFE_CHANCE = 0.8
_FOR_CONFIRMING = 0.4  # The share of a budget
_MOST_CONFIRMATIONS = 3  # Each is another chance for one that breaks a limit to pass by luck.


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
    final = final_episodes or min(max(seeds // 5, _FEWEST_FINAL_EPISODES), _MOST_FINAL_EPISODES)
    needed = 2 * (candidates - 1)
    if final_episodes is None:
        final = min(final, seeds - needed, seeds // (2 * measured) if baselines else final)
        final = max(final, _FEWEST_FINAL_EPISODES)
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


@dataclass(frozen=True)
class ScoreStandings(Standings):
    spare: int  # How many episodes are left for trying the winner's other way of acting
    for_a_baseline: int  # How many of the winner's final episodes each baseline can play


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


def _next_size(size: int) -> int:
    return min(size - 1, math.ceil(size / 2 if size > _LARGE_FIELD else 2 * size / 3))


def _rounds(size: int) -> int:
    return 1 + _rounds(_next_size(size)) if size > 1 else 0


class _Elimination(ABC):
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


class _ByScores(_Elimination):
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
            goal = played + min(max(1, room // _rounds(size) // size), room // size)
        else:  # The first round has begun already.
            goal = (room + played * size) // _rounds(size) // size
        while played < goal and len(self._alive) > 1:
            played = min(goal, max(_FEWEST_FOR_CLEAR, 2 * played))
            self._rank(self._play_up_to(self._alive, played))
            self._keep([index for index in self._alive if not self._is_settled(index)])

    def _spared(self) -> list[int]:
        """Copies of one lucky policy must not take every place, nor those close to a limit."""
        if self._limits and self._alive:
            chance = partial(self._limits.chance, count=self._for_confirming())
            return [max(self._alive, key=lambda index: min(chance(index), _SAFE_CHANCE))]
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
        gap = worst_difference(self._tables[index], self._tables[leader], _CLEAR_CONFIDENCE)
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
        index: int | None = order[0]
        fewest = min(least, _FEWEST_FINAL_EPISODES)
        while index is not None and len(self._fresh) < _MOST_CONFIRMATIONS:
            left = self._total() - self._spent - self._budget.baselines * least
            if self._fresh and left < least:
                return
            waiting = [each for each in order if each != index and each not in self._fresh]
            count = limits.episodes_to_confirm(index, least, max(least, left))
            reserve = _next_to_confirm(limits, waiting, max(1, left // 3))
            if reserve is not None:
                kept = limits.episodes_to_confirm(reserve, fewest, max(fewest, left // 3))
                count = (
                    count
                    if limits.chance(index, count) > 0.995
                    else max(least, min(count, left - kept))
                )
            gives_up = partial(self._is_lost, limits, index, count, least if reserve is None else 0)
            if not self._play_anew(index, count, gives_up):
                order.remove(index)
            elif self._is_confirmed(limits, index):
                return
            least = fewest
            index = _next_to_confirm(limits, waiting, max(1, self._total() - self._spent))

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
    """The best that so many episodes will probably confirm, or else the best that they may."""
    hopeful = [index for index in order if not limits.is_hopeless(index, count)]
    probable = [index for index in hopeful if limits.chance(index, count) > 1 / 2]
    return next(iter(probable or hopeful), None)


def _lead(scores: EpisodeScores, others: EpisodeScores) -> float:
    """The mean difference over the episodes that both have played."""
    gaps = scores[: len(others)] - others[: len(scores)]
    return float(gaps.sum()) / len(gaps)


class _ByMatches(_Elimination):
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
            games_each = int(2 * (part * (room + done) / _rounds(size) - done) / size)
            if not (done or self._dropped):  # Without these, some would have no rating.
                games_each = max(games_each, 4)
            if games_each >= 2:
                self._play(_trimmed(schedule(self._alive, games_each, self._spent), room))
        if not self._matches.pairs():
            self._alive = []
            return
        fit = fit_ratings(self._matches.pairs())
        ranked = self._alive = _by_rating(self._alive, fit)
        self._keep([i for i in ranked if fit.lead(ranked[0], i, _CLEAR_CONFIDENCE).low <= 0])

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
