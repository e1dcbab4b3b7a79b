"""How right ratings are, in simulated games between players whose strengths are known."""

from typing import NamedTuple

import numpy as np
from scipy.stats import spearmanr

from rl_tracking.selection import DEFAULT_GAMES, Pair, fit_ratings, schedule

PLAYERS, SPREAD = 100, 200


class Run(NamedTuple):
    coverage: float
    rank_correlation: float
    games: int


def simulate(seed: int, shared_luck: float = 0, first_move_elo: float = 0) -> Run:
    """`shared_luck` is how often both games of a pair go the same way for the same player."""
    chance = np.random.default_rng(seed)
    strengths, pairs = chance.normal(0, SPREAD, PLAYERS), []
    for first, second, count in schedule(range(PLAYERS), DEFAULT_GAMES, seed):
        leads = strengths[first] - strengths[second] + np.array([1, -1]) * first_move_elo
        luck = chance.random((count, 2))
        luck = np.where(chance.random((count, 1)) < shared_luck, luck[:, :1], luck)
        points = (luck < 1 / (1 + 10 ** (-leads / 400))).mean(axis=1)
        pairs += [Pair(first, second, each) for each in points]
    fit = fit_ratings(pairs)
    rating, low, high = np.array([fit.rating(player) for player in range(PLAYERS)]).T
    truth = strengths - strengths.mean() + rating.mean()
    covered = np.mean((low <= truth) & (truth <= high))
    return Run(float(covered), float(spearmanr(rating, truth)[0]), 2 * len(pairs))


if __name__ == "__main__":
    for name, options in {
        "Independent games": {},
        "The first move is worth 100 Elo": {"first_move_elo": 100},
        "Both games of a pair go the same way": {"shared_luck": 1},
    }.items():
        coverage, correlation, games = np.array([simulate(s, **options) for s in range(100)]).T
        print(
            f"{name}: coverage {coverage.mean():.1%} (lowest {coverage.min():.0%}), rank "
            f"correlation {correlation.mean():.3f} (lowest {correlation.min():.3f}), "
            f"{games.max():.0f} games of a round robin's {10 * PLAYERS * (PLAYERS - 1) // 2}"
        )
