"""Simulated sweeps of equal configurations. A shape is (sweeps, configurations, seeds)."""

from rl_tracking.selection import leads, pairs_among

LUCK = {
    "normal": lambda random, shape: random.normal(size=shape),
    "unequal spreads": lambda r, shape: r.normal(size=shape) * r.uniform(1, 3, (*shape[:2], 1)),
    "skewed": lambda random, shape: -random.exponential(size=shape),
    "learns or fails": lambda r, shape: 480 * (r.random(shape) < 0.7) + r.normal(20, 10, shape),
}


def called_worse(sweep):
    """For each configuration but the best, by its row."""
    best, *others = (-sweep.mean(1)).argsort().tolist()
    found = leads(sweep[best].tolist(), sweep[others].tolist())
    pairs = pairs_among(len(sweep))
    return {row: lead.p_value(pairs) < 0.05 for row, lead in zip(others, found, strict=True)}
