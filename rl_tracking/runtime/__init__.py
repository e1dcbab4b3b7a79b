"""Internal: `predict` on arrays, and exported policies. Importing it needs only NumPy."""

from rl_tracking.runtime._exported import (
    METADATA_KEY,
    NAN_GUARD,
    ExportedPolicy,
    describe_export,
    keep_onnx_runtime_quiet,
    load_exported,
)
from rl_tracking.runtime._numbers import choices
from rl_tracking.runtime._plain_values import arrays_from_plain, plain
from rl_tracking.runtime._predictor import (
    EMPTY_BATCH,
    NAN_OUTPUT,
    NO_REWARD,
    NO_STATE,
    Predictor,
    per_row,
    require_numbers,
    rewards_per_row,
    wrong_state,
)
from rl_tracking.runtime._signature import Layout, Signature
from rl_tracking.runtime._spaces import (
    Array,
    Route,
    assemble,
    checked,
    conform,
    follow,
    leaves,
    split,
    stack,
)

__all__ = [
    "EMPTY_BATCH",
    "METADATA_KEY",
    "NAN_GUARD",
    "NAN_OUTPUT",
    "NO_REWARD",
    "NO_STATE",
    "Array",
    "ExportedPolicy",
    "Layout",
    "Predictor",
    "Route",
    "Signature",
    "arrays_from_plain",
    "assemble",
    "checked",
    "choices",
    "conform",
    "describe_export",
    "follow",
    "keep_onnx_runtime_quiet",
    "leaves",
    "load_exported",
    "per_row",
    "plain",
    "require_numbers",
    "rewards_per_row",
    "split",
    "stack",
    "wrong_state",
]
