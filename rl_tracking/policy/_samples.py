"""Observations for trying a policy without its env."""

from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_tracking.runtime import assemble, leaves

_WIDEST_RANGE = 1e6  # Envs write "unbounded" as the largest float.


def sampled(space: Any, chance: np.random.Generator) -> Any:
    return assemble(space, (_draw(leaf, chance) for _, leaf in leaves(space)))


def _draw(leaf: Any, chance: np.random.Generator) -> Any:
    if not (isinstance(leaf, spaces.Box) and leaf.dtype.kind == "f"):
        own = deepcopy(leaf)  # The policy's space has a generator that may be the user's.
        own.seed(int(chance.integers(2**31)))
        return own.sample()
    low, high = leaf.low.astype(float), leaf.high.astype(float)
    is_narrow = high - low < min(_WIDEST_RANGE, float(np.finfo(leaf.dtype).max))
    within = chance.uniform(np.where(is_narrow, low, 0), np.where(is_narrow, high, 1))
    anywhere = chance.normal(size=leaf.shape) * 10 ** chance.uniform(-1, 1)
    values = np.where(is_narrow, within, anywhere)
    if chance.random() < 0.5:  # Masks and flags are whole numbers.
        values = values.round()
    return np.asarray(values.clip(low, high), leaf.dtype)
