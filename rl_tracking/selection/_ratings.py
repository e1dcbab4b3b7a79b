"""Ratings on the Elo scale from the results of matches, and who must play whom for them.

The Bradley-Terry model is a logistic regression, and MLflow installs scikit-learn's anyway.
"""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from rl_tracking.selection._intervals import Estimate
from rl_tracking.utils.student import CONFIDENCE

DEFAULT_GAMES = 96
MEAN_RATING = 1500
_ELO = 400 / math.log(10)  # Points for one unit of log-odds
# Before any game, a rating may lie this far from the mean. It keeps the unbeaten finite.
_PRIOR_ELO = 800
_MOST_OPPONENTS = 16
# Each player counts as having so many pairs that were as noisy as a pair can be.
_NOISY_PAIRS = 8


class Pair(NamedTuple):
    """One observation: two games on one seed, with the seats swapped."""

    first: int
    second: int
    points: float  # The first's share, in which a draw is half a win


class Match(NamedTuple):
    """Two players, and how many pairs of games they play."""

    first: int
    second: int
    pairs: int


def schedule(players: Sequence[int], games: int, seed: int) -> list[Match]:
    """Matches that give each player about so many games, against all others if they are few.

    Otherwise they stand in a random ring, and each meets those at a few distances. The schedule
    ignores results, because pairing those that seem equal stretches the ratings.
    """
    count, pairs = len(players), max(1, games // 2)
    if count - 1 <= min(pairs, _MOST_OPPONENTS):
        each = max(1, round(pairs / max(1, count - 1)))
        return [Match(a, b, each) for place, a in enumerate(players) for b in players[place + 1 :]]
    chance, each_way = np.random.default_rng(seed), max(1, pairs // 2)
    ring, reach = chance.permutation(players).tolist(), min(each_way, _MOST_OPPONENTS // 2)
    # The neighbour links all of them. Far ones keep errors from adding up around the ring.
    steps = [1, *chance.permutation(range(2, (count + 1) // 2))[: reach - 1].tolist()]
    return [
        Match(player, ring[(place + step) % count], (each_way + number) // len(steps))
        for place, player in enumerate(ring)
        for number, step in enumerate(steps)
    ]


@dataclass(frozen=True)
class Fit:
    """The players' ratings, as distances from their mean, with their covariance."""

    places: dict[int, int]  # Each player's row
    elo: Any
    covariance: Any

    def rating(self, player: int) -> Estimate:
        row = self.places[player]
        return _normal_interval(MEAN_RATING + self.elo[row], self.covariance[row, row], CONFIDENCE)

    def lead(self, player: int, other: int, confidence: float = CONFIDENCE) -> Estimate:
        rows = [self.places[player], self.places[other]]
        block = self.covariance[np.ix_(rows, rows)]
        variance = block[0, 0] + block[1, 1] - 2 * block[0, 1]
        return _normal_interval(self.elo[rows[0]] - self.elo[rows[1]], variance, confidence)

    def against_the_field(self, player: int) -> Estimate:
        """The share of points that its rating promises against all the others."""
        others = MEAN_RATING + np.delete(self.elo, self.places[player])
        return Estimate(
            *(float(_expected_points(end - others).mean()) for end in self.rating(player))
        )


def _normal_interval(value: float, variance: float, confidence: float) -> Estimate:
    margin = NormalDist().inv_cdf((1 + confidence) / 2) * math.sqrt(max(0, variance))
    return Estimate(float(value), float(value - margin), float(value + margin))


def _expected_points(lead: Any) -> Any:
    return 1 / (1 + np.exp(-lead / _ELO))


def fit_ratings(pairs: Sequence[Pair]) -> Fit:
    """The Bradley-Terry model, which is a logistic regression on who played.

    A pair is less noisy than one win or loss, by how much depends on the game. So the covariance
    is a sandwich estimate, from each player's own residuals.
    """
    from scipy import sparse
    from sklearn.linear_model import LogisticRegression

    first, second, points = map(np.array, zip(*pairs, strict=True))
    players, columns = np.unique(np.concatenate([first, second]), return_inverse=True)
    count, size = len(pairs), len(players)
    entries = np.repeat([1.0, -1.0], count), (np.tile(np.arange(count), 2), columns)
    design = sparse.csr_matrix(entries, shape=(count, size))
    prior = (_ELO / _PRIOR_ELO) ** 2
    model = LogisticRegression(C=1 / prior, fit_intercept=False, solver="newton-cholesky", tol=1e-8)
    with warnings.catch_warnings():  # Among equals it starts at the answer, and finds no way on.
        warnings.filterwarnings("ignore", "Line search of Newton solver")
        model.fit(
            sparse.vstack([design, design]),
            np.repeat([1, 0], count),
            np.concatenate([points, 1 - points]),
        )
    elo = _ELO * model.coef_[0]

    expected, played = _expected_points(design @ elo), abs(design)
    weight = expected * (1 - expected)

    def information(weights: Any) -> Any:
        return (design.T @ design.multiply(weights[:, None])).toarray() + prior * np.eye(size)

    squares, usual = played.T @ (points - expected) ** 2, played.T @ weight
    noise = (squares + _NOISY_PAIRS / 4) / (usual + _NOISY_PAIRS / 4)
    bread = (np.eye(size) - 1 / size) @ np.linalg.inv(information(weight))
    covariance = _ELO**2 * bread @ information(weight * (played @ noise) / 2) @ bread.T
    places = {int(player): row for row, player in enumerate(players)}
    return Fit(places, elo - elo.mean(), covariance)
