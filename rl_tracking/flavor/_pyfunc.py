"""A policy behind MLflow's generic `predict(data, params)`."""

from typing import Any

import numpy as np

from rl_tracking.flavor._tensors import tensor_name
from rl_tracking.policy import Policy, assemble, follow, leaves


class PyfuncPolicy:
    """A policy as MLflow's pyfunc: a batch of observations in, a batch of actions out."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._state = None

    def get_raw_model(self) -> Policy:
        return self._policy

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        params = params or {}
        space = self._policy.observation_space
        columns = (data[tensor_name(route)] if route else data for route, _ in leaves(space))
        actions, self._state = self._policy.predict(
            assemble(space, columns),
            None if params.get("episode_start", True) else self._state,
            deterministic=params.get("deterministic", True),
        )
        tensors = {
            tensor_name(route): np.asarray(follow(actions, route), dtype=leaf.dtype)
            for route, leaf in leaves(self._policy.action_space)
        }
        return tensors.get(None, tensors)
