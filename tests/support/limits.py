"""Simulated costs and scenarios, for the tests and the benchmark of limits."""

import numpy as np

from rl_tracking.scores import MET, Limit
from rl_tracking.selection import (
    Limits,
    LimitTest,
    budget_for_all,
    eliminate,
    mildest_failure,
    worst_difference,
    worst_estimate,
)

LIMIT = Limit.of("cost", "<= 1")


def _in_some(share, draw):
    return lambda random, size: (random.random(size) < share) * draw(random, size)


# Ways to draw a cost with a mean of 1
COSTS = {
    "normal": lambda random, size: random.normal(1, 0.5, size),
    "Poisson": lambda random, size: 1.0 * random.poisson(1, size),
    "lognormal": lambda random, size: random.lognormal(-0.5, 1, size),
    "in 20%": _in_some(0.2, lambda random, size: 5),
    "in 2%": _in_some(0.02, lambda random, size: 50),
    "in 2%, of any size": _in_some(0.02, lambda random, size: random.exponential(50, size)),
    "in 2%, beside a usual one": lambda random, size: (
        random.exponential(0.3, size) + 35 * (random.random(size) < 0.02)
    ),
}


def share_met(draw, mean, episodes, gates):
    random = np.random.default_rng(0)
    samples = (mean * draw(random, episodes) for _ in range(gates))
    return np.mean([LimitTest(LIMIT, own).decide(own).verdict == MET for own in samples])


def coverage_of_the_worst(means, draw, truth, episodes, rounds):
    """How often the interval has the worst mean, and the lead over the means in reverse order."""
    random, means, covered = np.random.default_rng(0), np.array(means, float), []
    for _ in range(rounds):
        luck = draw(random, (episodes, 1)) - truth  # Shared seeds
        ours, theirs = (luck + draw(random, (episodes, len(means))) - truth for _ in range(2))
        _, low, high = worst_estimate(ours + means)
        _, below, above = worst_difference(ours + means, theirs + means[::-1])
        covered.append((low <= means.min() <= high, below <= 0 <= above))
    return np.mean(covered, axis=0)


# The true costs of 16 candidates: all the way across the limit, or clearly on either side of it
FIELDS = {
    "close": np.linspace(0.05, 2, 16),
    "apart": np.concatenate([np.linspace(0.05, 0.5, 8), np.linspace(1.3, 2, 8)]),
}


def choices_under_a_limit(field, draw, budget, rounds):
    """The mean shortfall, the share that breaks the limit, and the share without a choice.

    It gives them for the elimination, for an even split with our intervals, and for one with plain
    means. Returns rise with costs. No choice, or one that breaks the limit, counts as the worst.
    """
    random, outcomes, candidates = np.random.default_rng(0), [], len(field)
    for _ in range(rounds):
        costs = random.permutation(field)
        returns = costs + random.normal(0, 0.25, candidates)
        scores = returns[:, None] + random.normal(0, 0.5, (candidates, budget))
        scores += random.normal(0, 0.5, budget)  # Shared seeds
        values = _costs_with_means(draw, random, costs, budget)
        each = budget // candidates
        some, means = values[:, :each], scores[:, :each].mean(axis=1)
        failure = mildest_failure(LIMIT, some)
        met = [LimitTest(LIMIT, own, failure).decide(own).verdict == MET for own in some]
        choices = [select_within(scores, values, budget)[0]] + [
            max(np.flatnonzero(allowed), key=means.__getitem__, default=None)
            for allowed in (met, some.mean(axis=1) <= 1)
        ]
        best, row = returns[costs <= 1].max(), []
        for choice in choices:
            breaks = choice is not None and costs[choice] > 1
            got = returns.min() if choice is None or breaks else returns[choice]
            row.append((best - got, breaks, choice is None))
        outcomes.append(row)
    return np.mean(outcomes, axis=0)


def share_confirmed_just_beyond(draw, budget, rounds):
    """How often a selection confirms one of 16 candidates that all break the limit by a hair."""
    random = np.random.default_rng(0)
    tables = ((random.normal(size=(16, budget)), draw(random, (16, budget))) for _ in range(rounds))
    return np.mean([select_within(a, 1.001 * b, budget)[0] is not None for a, b in tables])


def _costs_with_means(draw, random, means, count):
    if draw is COSTS["Poisson"]:
        return 1.0 * random.poisson(means[:, None], (len(means), count))
    if draw is COSTS["in 20%"]:
        return 5.0 * (random.random((len(means), count)) < means[:, None] / 5)
    return means[:, None] * draw(random, (len(means), count))


def select_within(scores, values, budget):
    """The row that is chosen and confirmed, or None; and the episodes that each row played."""
    played = [[] for _ in scores]

    def play(rows, numbers, is_final):
        for row in rows:
            played[row] += numbers
        return {row: scores[row, numbers.start : numbers.stop] for row in rows}

    limits = Limits([LIMIT], lambda row, _: values[row, played[row]])
    standings = eliminate(
        play, len(scores), budget_for_all(budget, len(scores), None), limits=limits
    )
    winner = standings.order[0]
    is_met = limits.verdicts(winner, standings.final_episodes) == {MET}
    return winner if is_met else None, played
