"""The one elimination rule: find the best in the episodes and time that there are, and measure it.

The worst third leaves round by round, and any that is clearly worse at once. The winner then plays
seeds that had no part in choosing it. The evidence is each one's own scores, or else matches.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rl_tracking.errors import ArgumentError
from rl_tracking.selection._intervals import (
    EpisodeScores,
    Estimate,
    estimate,
    estimate_again,
    estimate_among,
    paired_difference,
)
from rl_tracking.selection._ratings import Fit, Match, Pair, fit_ratings, schedule

# Plays these candidates on these episode numbers; higher is better. Failures are left out.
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


class OutOfTimeError(Exception):
    """The episodes that were asked for did not finish in time."""


@dataclass(frozen=True)
class Budget:
    """Episodes in all, and of those the winner's `final` ones if they are not left to the rule."""

    total: int
    final: int | None = None
    has_spare: bool = False  # Whether some are set aside for the winner's other way of acting

    def shares(self, total: int) -> tuple[int, int]:
        """The final and the spare episodes, if there is time for `total`."""
        final = max(3 * total // 20, min(20, total // 4))
        if self.final:
            final = self.final * total // self.total
        spare = min(max(total // 20, min(10, total // 8)), final, (total - final) // 4)
        return final, spare if self.has_spare else 0


def budget_for_all(budget: int, candidates: int, final_episodes: int | None) -> Budget:
    """A budget in which every candidate plays, or else an error that names one."""
    if candidates == 1:
        final_episodes = final_episodes or budget
    final = final_episodes or min(max(budget // 5, _FEWEST_FINAL_EPISODES), _MOST_FINAL_EPISODES)
    needed = 2 * (candidates - 1)
    if final_episodes is None:
        final = max(min(final, budget - needed), _FEWEST_FINAL_EPISODES)
    if budget < needed + final:
        raise ArgumentError(
            f"budget={budget} is too small for {candidates} checkpoint(s): choosing takes at "
            f"least {needed} episodes, and measuring the winner {final}. "
            f"Pass budget={needed + final} or more."
        )
    return Budget(budget, final)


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
) -> ScoreStandings:
    """Choose by each candidate's scores on shared seeds.

    With `by_need`, candidates are numbered from the one that training favours most, and if there
    is no room for all, the first of it play. The `defender` reaches the last round unless it is
    clearly worse. `affordable` says how many more episodes the time allows. `worst` is the lowest
    score that training saw, which hints at the cost of a failure.
    """
    elimination = _ByScores(play, candidates, by_need, budget, affordable)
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
        total = int(min(self._budget.total, self._spent + self._affordable()))
        final, spare = self._budget.shares(total)
        final = max(final, self._fewest_final)
        return total - final - spare - self._spent, final, spare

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
    ) -> None:
        super().__init__(budget, affordable)
        self._play, self._candidates, self._by_need = play, candidates, by_need
        head_start = 0 if by_need is None else _HEAD_START
        self._favour = np.linspace(head_start, -head_start, candidates)
        self._scores: dict[int, EpisodeScores] = {}
        self._reached = 0  # No candidate has played an episode of this number or above.

    def _play_up_to(self, players: Sequence[int], count: int) -> list[int]:
        """Have candidates that are level play until each has `count` scores. Returns who did."""
        episodes = range(len(self._scores.get(players[0], ())), count)
        self._spent += len(players) * len(episodes)
        self._reached = max(self._reached, count)
        results = self._play(players, episodes, False)
        for index, new in results.items():
            self._scores[index] = np.concatenate([self._scores.get(index, []), new])
        return [index for index in players if index in results]

    def _can_decide(self) -> bool:
        return len(self._alive) >= min(2, self._candidates)

    def _admit(self) -> None:
        if self._by_need is not None:
            self._admit_by_need(list(self._by_need))
        elif self._candidates == 1:
            self._alive, self._scores[0] = [0], np.zeros(0)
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
        """Copies of one lucky policy must not take every place."""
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
        is_short, fresh = self._is_short_of_time(), np.zeros(0)
        with suppress(OutOfTimeError):
            while order:
                left = min(wanted - len(fresh), self._budget.total - self._spent)
                if left <= 0:
                    break
                # In parts if time is short, so that a timeout leaves the finished ones.
                count = int(min(left, max(2, self._affordable() / 2)))
                start = self._reached + len(fresh)
                self._spent += count
                new = self._play(order[:1], range(start, start + count), True)
                if new:
                    fresh = np.concatenate([fresh, new[order[0]]])
                else:
                    self._spent -= count + len(fresh)  # The next needs as many.
                    order, fresh = order[1:], np.zeros(0)
        return ScoreStandings(
            scores=self._estimates(self._placed(order), fresh, worst) if order else {},
            final_episodes=len(fresh),
            was_shortened=is_short or len(fresh) < wanted,
            spare=min(spare, len(fresh), self._budget.total - self._spent),
        )

    def _estimates(
        self, order: list[int], fresh: EpisodeScores, worst: float
    ) -> dict[int, Estimate]:
        """Each interval allows for unseen episodes that score as badly as any that were seen."""
        played = [scores for scores in self._scores.values() if len(scores)]
        lows = {float(scores.min()) for scores in played}
        worst, best = min([worst, *lows]), float(np.concatenate([fresh, *played]).max())
        winner, *losers = order
        if not len(fresh):
            return {index: estimate_among(self._scores[index], worst, best) for index in order}
        # If weights matter and seeds do not, the winner has no failure to fear.
        is_deterministic = len(lows) > 1 and not any(map(np.ptp, played))
        own = estimate_again(fresh, self._scores[winner], math.inf if is_deterministic else worst)
        return {winner: own} | {i: estimate_among(self._scores[i], worst, best) for i in losers}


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
