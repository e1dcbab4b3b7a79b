"""Internal: pure functions from results and configs to metrics, params and scores."""

from rl_tracking.results._flatten import Flattener, as_number, flatten
from rl_tracking.results._metrics import fresh_metrics
from rl_tracking.results._names import (
    key_text,
    nearest_keys,
    safe_key,
    safe_part,
    without_addresses,
)
from rl_tracking.results._params import (
    PlainConfig,
    is_searched,
    leaves,
    object_text,
    param_text,
    select_params,
)
from rl_tracking.results._readings import (
    OUR_SCORES,
    Reading,
    Result,
    env_steps,
    evaluated,
    is_better,
    is_rllib_result,
    lookup,
    read_score,
    same_metric,
)

__all__ = [
    "OUR_SCORES",
    "Flattener",
    "PlainConfig",
    "Reading",
    "Result",
    "as_number",
    "env_steps",
    "evaluated",
    "flatten",
    "fresh_metrics",
    "is_better",
    "is_rllib_result",
    "is_searched",
    "key_text",
    "leaves",
    "lookup",
    "nearest_keys",
    "object_text",
    "param_text",
    "read_score",
    "safe_key",
    "safe_part",
    "same_metric",
    "select_params",
    "without_addresses",
]
