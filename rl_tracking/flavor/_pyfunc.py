"""A policy behind MLflow's generic `predict(data, params)`."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from rl_tracking.errors import ArgumentError
from rl_tracking.flavor._tensors import tensor_name
from rl_tracking.policy import Policy, parse_module
from rl_tracking.runtime import Route, assemble, follow, leaves


class PyfuncPolicy:
    """A policy as MLflow's pyfunc: a batch of observations in, a batch of actions out."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._with_module = lru_cache(16)(lambda text: policy.with_module(parse_module(text)))
        self._state, self._module = None, ""

    def get_raw_model(self) -> Policy:
        return self._policy

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        params = params or {}
        module, starts = params.get("module") or "", params.get("episode_start", True)
        if not starts and self._state is not None and module != self._module:
            raise ArgumentError(
                f"This episode began with module={self._module!r}. Pass that on each of its "
                "steps, or episode_start=true to begin another."
            )
        policy = self._with_module(module) if module else self._policy
        space = policy.observation_space
        actions, self._state = policy.predict(
            _acting(space, data) if policy.is_multi_agent else _observations(space, (), data),
            None if starts else self._state,
            deterministic=params.get("deterministic", True),
        )
        self._module = module
        tensors = {
            tensor_name(route): np.asarray(follow(actions, route), dtype=leaf.dtype)
            for route, leaf in leaves(policy.action_space)
            if not policy.is_multi_agent or route[0] in actions
        }
        return tensors.get(None, tensors)


def _observations(space: Any, start: Route, data: Any) -> Any:
    columns = (data[tensor_name(route)] if route else data for route, _ in leaves(space, start))
    # A DataFrame's column holds one observation in each cell.
    return assemble(space, (each.tolist() if hasattr(each, "iloc") else each for each in columns))


def _acting(spaces: Mapping[Any, Any], data: Any) -> dict[Any, Any]:
    """The observations of the agents that have some. An empty batch stands for none."""
    names = {a: [tensor_name(route) for route, _ in leaves(s, (a,))] for a, s in spaces.items()}
    given = {name for own in names.values() for name in own if name in data and len(data[name])}
    acting = [agent for agent, own in names.items() if given & set(own)]
    if not acting:
        raise ArgumentError(
            "Give the inputs of the agents whose turn it is, each under its name as text: "
            f"{[name for own in names.values() for name in own]}."
        )
    if missing := [name for agent in acting for name in names[agent] if name not in given]:
        raise ArgumentError(
            f"Give every input of each agent whose turn it is. These are missing: {missing}."
        )
    return {agent: _observations(spaces[agent], (agent,), data) for agent in acting}
