"""Episode returns for simulations of selection, in the tests and in the benchmarks."""

from pathlib import Path

import gymnasium as gym
import numpy as np

from rl_tracking.selection import (
    Sample,
    budget_for_all,
    deviation_from_range,
    eliminate,
    first_disagreeing,
    replayed_gap,
)

SWEEPS = sorted(Path(__file__).parents[2].glob("benchmarks/sweeps/*.csv"))
# Greedy returns of 100 checkpoints of one PPO run (rows) on 400 seeds (columns).
ACROBOT = np.loadtxt(Path(__file__).parent.parent / "data/acrobot_returns.csv", delimiter=",")
LATE = ACROBOT[50:].ravel()
# A way to draw returns, and their true mean.
RETURNS = {
    "normal": (lambda random, size: random.normal(size=size), 0),
    "exponential": (lambda random, size: random.exponential(size=size), 1),
    "win or lose": (lambda random, size: 1.0 * (random.random(size) < 0.8), 0.8),
    "acrobot": (lambda random, size: random.choice(LATE, size), LATE.mean()),
}


def resampled_acrobot(random, episodes):
    return ACROBOT[:, random.integers(ACROBOT.shape[1], size=episodes)]


def random_cartpole(episodes=2000):
    """One row of returns with a long tail, like those of a policy that has hardly trained."""
    env, random, returns = gym.make("CartPole-v1"), np.random.default_rng(0), np.ones(episodes)
    for seed in range(episodes):
        env.reset(seed=seed)
        while not env.step(int(random.random() < 0.5))[2]:
            returns[seed] += 1
    return returns[None]


def select_row(table):
    """Select among the table's rows, with as many episodes as it has columns."""
    rows, budget = table.shape

    def play(candidates, episodes, is_final):
        return {row: table[row, episodes.start : episodes.stop] for row in candidates}

    return eliminate(play, rows, budget_for_all(budget, rows, None))


def share_stopped(returns, playoffs, *, episodes=10, off_by=0, references=2):
    """How many playoffs the check stops, if our env is `off_by` so many deviations."""
    random = np.random.default_rng(0)
    if off_by:  # Of a constant return, any multiple of its deviation is no gap.
        returns = returns[np.ptp(returns, axis=1) > 0]

    def is_stopped(sign):
        rows = random.choice(returns, references)
        theirs = [random.choice(row, episodes) for row in rows]
        # RLlib logs the mean, the lowest and the highest, and no deviation.
        samples = [
            Sample(each.mean(), episodes, deviation_from_range(np.ptp(each), episodes))
            for each in theirs
        ]

        def gap_of(number):
            ours = random.choice(rows[number], 200) + sign * off_by * rows[number].std()
            return replayed_gap(samples[number], lambda count: (ours[:count], np.ones(count)))

        return first_disagreeing(samples, gap_of) is not None

    return np.mean([is_stopped((-1) ** number) for number in range(playoffs)])
