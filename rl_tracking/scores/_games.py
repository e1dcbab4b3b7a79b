"""Who won a game, and whether an env's agents play against each other at all."""

import math
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any

RATES = {"win_rate": 1, "draw_rate": 0, "loss_rate": -1}  # Each counts one outcome.
MATCH_SCORE, RATING = "match score", "Elo rating"  # What matches measure
# Set on the versions of a trial whose episodes showed a competitive game of two sides
GAME_TAG = "rl_tracking_game"
_ROUNDING = 1e-6
# Small costs of time or of mistakes may come on top of what is won and lost.
_MOST_OTHER_REWARD = 0.25
_FEWEST_GAMES = 10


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
    # Such as 1 for a win, 0 for a loss and a half for a draw
    is_one_prize = all(not outcome(a + b, decided[0][0]) for a, b in games)
    winner_takes_it = all(not outcome(abs(lead), total) for total, lead in decided)
    each_side_wins = len({lead > 0 for _, lead in decided}) == 2
    return is_one_prize and winner_takes_it and each_side_wins and len(games) >= _FEWEST_GAMES
