"""Internal: `predict` on arrays, and exported policies. Importing it needs only NumPy."""

from rl_tracking.runtime._exported import (
    METADATA_KEY,
    ExportedPolicy,
    describe_export,
    load_exported,
)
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
    "METADATA_KEY",
    "Array",
    "ExportedPolicy",
    "Layout",
    "Predictor",
    "Route",
    "Signature",
    "assemble",
    "conform",
    "describe_export",
    "follow",
    "leaves",
    "load_exported",
    "per_row",
    "split",
    "stack",
    "wrong_state",
]
