"""Choosing among a shortlist by matches, in the games and the time that there are."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rl_tracking.selection._elimination import OutOfTimeError
from rl_tracking.selection._intervals import Estimate, estimate
from rl_tracking.selection._ratings import Fit, Match, Pair, fit_ratings, schedule

DEFAULT_MATCH_BUDGET = 4000  # A game says less than a return, and most are short.
_ROOM_FOR_A_CANDIDATE = 8  # Games
_SHARE_FOR_MEASURING = 0.15
_CLEAR_CONFIDENCE = 0.99


class Tournament(Protocol):
    """Plays matches, and keeps their results."""

    def play(self, matches: Sequence[Match], is_final: bool) -> None:
        """Play on new seeds. It may raise OutOfTimeError."""

    def pairs(self) -> list[Pair]:
        """All results so far, but for those of players that failed."""

    def has_failed(self, player: int) -> bool: ...


@dataclass(frozen=True)
class MatchStandings:
    """The candidates that played, best first, by the `fit` of the games that chose among them."""

    order: list[int]
    fit: Fit
    score: Estimate | None  # The winner's share of the points against the others, on new seeds
    final_games: int
    was_shortened: bool


def eliminate_by_matches(
    tournament: Tournament,
    by_need: Sequence[int],
    budget: int,
    *,
    defender: int | None = None,
    affordable: Callable[[], float] = lambda: math.inf,
) -> MatchStandings | None:
    """Have all play each other, drop the lower rated half round by round, and measure the winner.

    The arguments are as for `eliminate`. Of equals, the lower number leads. None: no match ended.
    """
    spent = 0

    def play(matches: Sequence[Match], is_final: bool = False) -> None:
        nonlocal spent
        spent += 2 * sum(match.pairs for match in matches)
        tournament.play(matches, is_final)

    def room() -> tuple[int, int]:
        """The games that are left for choosing, and those for measuring."""
        total = int(min(budget, spent + affordable()))
        final = max(4, int(_SHARE_FOR_MEASURING * total))
        return total - final - spent, final

    play([Match(by_need[0], by_need[1], 1)])  # It shows what a game costs.
    alive, dropped = sorted(by_need[: max(2, room()[0] // _ROOM_FOR_A_CANDIDATE)]), list[int]()
    is_short = len(alive) < len(by_need) and spent + affordable() < budget
    try:
        while len(alive) > 1:
            before, rounds = spent, math.ceil(math.log2(len(alive)))
            for part in (0.2, 0.5, 1):  # Each part shows how much time the rest will take.
                done = spent - before
                games = int(2 * (part * (room()[0] + done) / rounds - done) / len(alive))
                if (games := max(games, 4 * (not done and not dropped))) >= 2:
                    play(_trimmed(schedule(alive, games, spent), room()[0]))
            if not tournament.pairs():
                return None
            fit = fit_ratings(tournament.pairs())
            ranked = _ranked(alive, fit)
            keep = math.ceil(len(ranked) / 2)
            staying = ranked[:keep]
            if (
                defender is not None
                and defender in ranked[keep:]
                and keep > 1
                and fit.lead(ranked[0], defender, _CLEAR_CONFIDENCE).low <= 0
            ):
                staying[-1] = defender
            alive, dropped = staying, [each for each in ranked if each not in staying] + dropped
    except OutOfTimeError:
        is_short = True
        if not tournament.pairs():
            raise

    fit = fit_ratings(tournament.pairs())
    order = _ranked(alive, fit) + [each for each in dropped if each in fit.places]
    order += _ranked([each for each in fit.places if each not in order], fit)
    winner, *field = order
    lap, chosen, fresh = 2 * len(field), len(tournament.pairs()), list[float]()
    laps = min(max(1, room()[1] // lap), (budget - spent) // lap)
    with suppress(OutOfTimeError):
        while laps > 0:  # Only whole laps count, since any other mix of opponents misstates it.
            each = int(min(laps, max(1, affordable() / 3 // lap)))
            play([Match(winner, other, each) for other in field], is_final=True)
            fresh, laps = [pair.points for pair in tournament.pairs()[chosen:]], laps - each
    if tournament.has_failed(winner):
        order, fresh = field, []
    score = None
    if len(fresh) > 1:
        mean, low, high = estimate(np.array(fresh))
        score = Estimate(mean, max(low, 0.0), min(high, 1.0))
    is_short = is_short or spent + affordable() < budget * (1 - _SHARE_FOR_MEASURING)
    order[1:] = _ranked(order[1:], fit)  # A defender may have outlasted better ones.
    return MatchStandings(order, fit, score, 2 * len(fresh), is_short)


def _trimmed(matches: list[Match], games: int) -> list[Match]:
    """The same matches, with fewer pairs if rounding has made them too many."""
    if 2 * sum(match.pairs for match in matches) <= games:
        return matches
    return [match._replace(pairs=max(1, match.pairs - 1)) for match in matches]


def _ranked(players: Sequence[int], fit: Fit) -> list[int]:
    rated = sorted(player for player in players if player in fit.places)
    return sorted(rated, key=lambda player: -round(fit.rating(player).mean, 3))
