"""Who won a game, and whether an env's agents play against each other at all."""

import math
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

MATCH_SCORE, RATING = "match score", "Elo rating"  # What matches measure
# Set on the versions of a trial whose episodes showed a competitive game of two sides
GAME_TAG = "rl_tracking_game"
TRAINED_TAG = "trained_modules"  # Set on the versions that have several modules
_ROUNDING = 1e-6
# Small costs of time or of mistakes may come on top of what is won and lost.
_MOST_OTHER_REWARD = 0.25
_FEWEST_GAMES = 10
_CHANCE = 0.001


def outcome(own: float, other: float) -> int:
    """1 for a win, 0 for a draw and -1 for a loss."""
    return 0 if math.isclose(own, other, rel_tol=_ROUNDING) else 1 if own > other else -1


def two_sides(returns: Mapping[Any, float], modules: Mapping[Any, str]) -> list[tuple[str, float]]:
    """The module and the return of each of two agents, or of two teams. Else nothing.

    A team is the agents of one module, and has their mean return.
    """
    if len(modules) == 2:
        return [(module, returns.get(agent, 0.0)) for agent, module in modules.items()]
    teams: dict[str, list[float]] = {}
    for agent, module in modules.items():
        teams.setdefault(module, []).append(returns.get(agent, 0.0))
    return [(module, fmean(team)) for module, team in teams.items()] if len(teams) == 2 else []


def outcomes_by_module(games: Iterable[list[tuple[str, float]]]) -> dict[str, list[int]]:
    """Each module's outcomes in games of `two_sides`. Against itself, it wins and loses."""
    found: dict[str, list[int]] = {}
    for sides in games:
        for (module, own), (_, other) in zip(sides, sides[::-1], strict=True):
            found.setdefault(module, []).append(outcome(own, other))
    return found


def are_opposed(games: Iterable[tuple[float, float]]) -> bool:
    """Whether, by the returns of two sides in some games, one's gain is the other's loss."""
    games = list(games)
    decided = [(a + b, a - b) for a, b in games if outcome(a, b)]
    if not decided:
        return False
    if all(abs(total) <= _ROUNDING * abs(lead) for total, lead in decided):
        return True
    near = sum(abs(total) <= _MOST_OTHER_REWARD * abs(lead) for total, lead in decided)
    if near >= max(2 / 3 * len(decided), 2 / 3 * _FEWEST_GAMES):
        return True
    if not have_one_prize(games) or len(games) < _FEWEST_GAMES:
        return False
    wins, losses = (sum(outcome(a, b) == result for a, b in games) for result in (1, -1))
    if all(a + b for a, b in games):
        return bool(wins and losses)
    # Two agents that each seldom reach a goal of their own may, by chance, never both have done so.
    return math.comb(len(games) - wins, losses) / math.comb(len(games), losses) < _CHANCE


def have_one_prize(games: Iterable[tuple[float, float]]) -> bool:
    """Whether each winner got the same and the loser nothing. A draw splits that, or pays none."""
    paid = [(a, b) for a, b in games if a or b]
    prize = sum(paid[0]) if paid else 0
    return prize > 0 and not any(
        outcome(a + b, prize) or (outcome(a, b) and outcome(abs(a - b), prize)) for a, b in paid
    )
