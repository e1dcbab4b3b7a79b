"""How right the label `worse` and `compare` are, in seeded simulations."""

import sys
from pathlib import Path

import numpy as np
from scipy import stats

sys.path.insert(0, str(Path(__file__).parents[1]))
from rl_tracking.selection import Bootstrap, leads
from tests.support.seeds import LUCK, called_worse

SWEEPS, SUITES = 2000, 1000
COUNTS, SEEDS = (2, 5, 20, 50), (2, 3, 5, 10)
random = np.random.default_rng(0)


def by_welch_alone(sweeps):
    """The share of sweeps in which the best beats any other by Welch's test at 5%."""
    best = sweeps[np.arange(len(sweeps)), sweeps.mean(2).argmax(1)][:, None]
    return (stats.ttest_ind(best, sweeps, axis=2, equal_var=False).pvalue < 0.05).any(1).mean()


print("Sweeps of equal configurations with a `worse` (by Welch's test alone), for seeds", SEEDS)
for name, draw in LUCK.items():
    for count in COUNTS:
        cells = []
        for seeds in SEEDS:
            sweeps = draw(random, (SWEEPS, count, seeds))
            ours = np.mean([any(called_worse(sweep).values()) for sweep in sweeps])
            cells.append(f"{ours:.1%} ({by_welch_alone(sweeps):.0%})")
        print(f"{name}, {count} configurations:", " | ".join(cells))

print("One that is 3 deviations behind is called `worse`, for seeds", SEEDS)
for count in COUNTS:
    cells = []
    for seeds in SEEDS:
        sweeps = random.normal(size=(SWEEPS, count, seeds))
        sweeps[:, 0] -= 3
        cells.append(f"{np.mean([called_worse(sweep).get(0, False) for sweep in sweeps]):.0%}")
    print(f"{count} configurations:", " | ".join(cells))


def passes(first, second):
    if len(first) == 1:
        return leads(first[0], second)[0].interval()[0] > 0
    # On one scale, as if training began above the worst seed
    both = np.hstack([first, second])
    low, spread = both.min(1, keepdims=True), np.ptp(both, axis=1, keepdims=True)
    first, second = (first - low) / spread, (second - low) / spread
    return Bootstrap(first, 0).lead_over(Bootstrap(second, 1)).interval()[0] > 0


print("`compare` passes equal recipes, by", list(LUCK), "and a lead of 1 and of 2 deviations")
for envs in (1, 2, 5):
    for seeds in SEEDS[1:]:
        repeats = SWEEPS if envs == 1 else SUITES
        draws = [draw(random, (repeats, 2 * envs, seeds)) for draw in LUCK.values()]
        for lead in (1, 2):
            draws.append(random.normal(size=(repeats, 2 * envs, seeds)))
            draws[-1][:, :envs] += lead
        shares = [np.mean([passes(both[:envs], both[envs:]) for both in own]) for own in draws]
        print(f"{envs} envs, {seeds} seeds:", " | ".join(f"{share:.1%}" for share in shares))
