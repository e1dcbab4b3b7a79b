"""How right limits and the worst scenario are, in seeded simulations."""

import sys
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.limits import (
    COSTS,
    FIELDS,
    choices_under_a_limit,
    coverage_of_the_worst,
    share_confirmed_just_beyond,
    share_met,
)
from tests.support.returns import RETURNS

GATES, TABLES, SELECTIONS = 10_000, 2000, 400

for name, draw in COSTS.items():
    over, half = (share_met(draw, mean, 200, GATES) for mean in (1.001, 0.5))
    print(f"Cost {name}: {over:.1%} pass just over the limit, and {half:.1%} at half of it")

for name, (draw, truth) in RETURNS.items():
    for means in ([0, 0, 0, 0], [0, 0.2, 0.4, 1], [0, 1e3, 1e3, 1e3]):
        own, lead = coverage_of_the_worst(means, draw, truth, 100, TABLES)
        print(f"{name}, means {means}: the worst is covered in {own:.1%}, a lead in {lead:.1%}")

for name in ("normal", "Poisson", "in 2%"):
    confirmed = share_confirmed_just_beyond(COSTS[name], 800, SELECTIONS)
    print(f"Cost {name}: of 16 just over the limit, one is confirmed in {confirmed:.1%}")

for field, name, budget in product(FIELDS, ("normal", "Poisson", "in 20%"), (800, 2000)):
    ours, even, plain = choices_under_a_limit(FIELDS[field], COSTS[name], budget, SELECTIONS)
    print(
        f"Costs {field} and {name}, budget {budget}: a shortfall of {ours[0]:.3f}, which is "
        f"{ours[0] / even[0]:.2f} of an even split's, and {ours[0] / plain[0]:.2f} of one by plain "
        f"means. The choice breaks the limit in {ours[1]:.1%}, {even[1]:.1%} and {plain[1]:.1%}, "
        f"and there is none in {ours[2]:.1%}, {even[2]:.1%} and {plain[2]:.1%}"
    )
