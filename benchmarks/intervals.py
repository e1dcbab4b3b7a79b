"""How right `select_best`, its interval and the promotion gate are, in seeded simulations."""

import sys
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))
from rl_tracking.selection import judge, paired_difference
from tests.support.returns import ACROBOT, LATE, RETURNS, resampled_acrobot, select_row

CANDIDATES, SELECTIONS, GATES = len(ACROBOT), 1000, 15_000
random = np.random.default_rng(0)
resampled = partial(resampled_acrobot, random)


def promoted(challengers: np.ndarray, holders: np.ndarray) -> float:
    gaps = map(paired_difference, challengers, holders)
    return np.mean([judge(gap, 0) == "promoted" for gap in gaps])


shortfall = ACROBOT.mean(axis=1).max() - ACROBOT.mean(axis=1)
for budget in (500, 1000, 2000):
    ours = [select_row(resampled(budget)).order[0] for _ in range(SELECTIONS)]
    even = [resampled(5 * budget // CANDIDATES).mean(axis=1).argmax() for _ in range(SELECTIONS)]
    print(
        f"Budget {budget}: shortfall {shortfall[ours].mean():.1f}, "
        f"and {shortfall[even].mean():.1f} with an even split of 5 times the episodes"
    )

for name, (draw, truth) in RETURNS.items():
    tables = (draw(random, (CANDIDATES, 1000)) for _ in range(SELECTIONS))
    winners = (select_row(table).winners_score for table in tables)
    covered = np.mean([low <= truth <= high for _, low, high in winners])
    false = promoted(*draw(random, (2, GATES, 100)))
    print(f"{name}, between equals: the interval covers {covered:.1%}, {false:.1%} are promoted")

for episodes in (100, 200):
    challengers = random.choice(LATE, (GATES, episodes))
    false = promoted(challengers, np.full_like(challengers, LATE.mean()))
    print(f"Acrobot against a steady holder, {episodes} episodes: {false:.1%} are promoted")
