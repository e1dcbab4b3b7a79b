"""Internal: `predict` on arrays, and exported policies. It needs nothing but NumPy."""

from rl_tracking.runtime._predictor import EMPTY_BATCH, Predictor, per_row, wrong_state
from rl_tracking.runtime._signature import Layout, Signature
from rl_tracking.runtime._spaces import (
    Array,
    Route,
    assemble,
    conform,
    follow,
    leaves,
    split,
    stack,
)

__all__ = [
    "EMPTY_BATCH",
    "Array",
    "Layout",
    "Predictor",
    "Route",
    "Signature",
    "assemble",
    "conform",
    "follow",
    "leaves",
    "per_row",
    "split",
    "stack",
    "wrong_state",
]
