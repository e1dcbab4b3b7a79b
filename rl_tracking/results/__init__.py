"""Internal: reading Tune's results and configs as flat metrics, scores and params."""

from rl_tracking.results._envs import (
    env_name,
    evaluation_env,
    evaluation_overrides,
    merged,
    training_env,
)
from rl_tracking.results._flatten import Flattener, as_number, flatten
from rl_tracking.results._metrics import fresh_metrics
from rl_tracking.results._modules import (
    has_win_rates,
    is_multi_agent,
    module_ids,
    module_returns,
    returns_cancel,
    trained_modules,
)
from rl_tracking.results._names import (
    key_text,
    nearest_keys,
    safe_key,
    safe_part,
    without_addresses,
)
from rl_tracking.results._params import PlainConfig, is_searched, leaves, param_text, select_params
from rl_tracking.results._readings import (
    CHECKPOINT_SCORE,
    LATEST_SCORE,
    OUR_SCORES,
    PAYLOAD,
    RETURN_KEYS,
    Result,
    env_steps,
    evaluated,
    has_return,
    is_rllib_result,
    lookup,
    read_score,
)

__all__ = [
    "CHECKPOINT_SCORE",
    "LATEST_SCORE",
    "OUR_SCORES",
    "PAYLOAD",
    "RETURN_KEYS",
    "Flattener",
    "PlainConfig",
    "Result",
    "as_number",
    "env_name",
    "env_steps",
    "evaluated",
    "evaluation_env",
    "evaluation_overrides",
    "flatten",
    "fresh_metrics",
    "has_return",
    "has_win_rates",
    "is_multi_agent",
    "is_rllib_result",
    "is_searched",
    "key_text",
    "leaves",
    "lookup",
    "merged",
    "module_ids",
    "module_returns",
    "nearest_keys",
    "param_text",
    "read_score",
    "returns_cancel",
    "safe_key",
    "safe_part",
    "select_params",
    "trained_modules",
    "training_env",
    "without_addresses",
]
