"""Acting without episodes, for a memoryless module between RLlib's default connectors.

Those connectors only move data about, episode by episode, which takes longer than the network
and a small env together. Here the same steps run on the whole batch, to the same result.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.connectors import env_to_module, module_to_env
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule
from ray.rllib.utils.spaces.space_utils import clip_action, unsquash_action

from rl_tracking.policy._history import History
from rl_tracking.policy._spaces import assemble, follow, leaves
from rl_tracking.policy._step import Step

DEFAULT_CONNECTORS = [
    env_to_module.AddObservationsFromEpisodesToBatch,
    env_to_module.AddTimeDimToBatchAndZeroPad,
    env_to_module.AddStatesFromEpisodesToBatch,
    env_to_module.BatchIndividualItems,
    env_to_module.NumpyToTensor,
    module_to_env.GetActions,
    module_to_env.TensorToNumpy,
    module_to_env.UnBatchToIndividualItems,
    module_to_env.RemoveSingleTsTimeRankFromBatch,
    module_to_env.NormalizeAndClipActions,
    module_to_env.ListifyDataForVectorEnv,
]
_BY_AGENT = (env_to_module.AgentToModuleMapping, module_to_env.ModuleToAgentUnmapping)
_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


class LatestStep(History):
    """A history that keeps only what the fast path reads."""

    done = False

    def __init__(self, observation: Any) -> None:
        self.observation = observation

    def observe(self, step: Step) -> None:
        self.observation, self.done = step.observation, bool(step.terminated or step.truncated)


class LatestTurn(History):
    """The same for some agents of a multi-agent episode, whose modules are known."""

    remembers = False

    def __init__(self, modules: Mapping[Any, str], observation: Any) -> None:
        self.modules = modules
        self.observe(Step(observation, None, None, None, None))

    def observe(self, step: Step) -> None:
        self.observation = {a: each for a, each in step.acting.items() if a in self.modules}

    def module_for(self, agent: Any) -> str:
        return self.modules[agent]


def _tensor(rows: Sequence[Any]) -> Any:
    tensor = torch.from_numpy(np.array(rows))
    return tensor.float() if tensor.dtype == torch.float64 else tensor


class FastPath:
    """Acts on a whole batch at once, where that gives exactly the connectors' result."""

    def __init__(self, module: Any, scaler: Any, action_space: Any) -> None:
        self._module, self._action_space = module, action_space
        self._scale = None
        if isinstance(action_space, spaces.Box) and scaler.normalize_actions:
            self._scale = unsquash_action
        elif isinstance(action_space, spaces.Box) and scaler.clip_actions:
            self._scale = clip_action

    @classmethod
    def if_exact(
        cls, module: Any, connectors: Sequence[Any], observation_space: Any, action_space: Any
    ) -> "FastPath | None":
        if (
            [type(connector) for connector in connectors] == DEFAULT_CONNECTORS
            and not module.is_stateful()
            and type(observation_space) is spaces.Box
            and type(action_space) in (spaces.Box, spaces.Discrete)
        ):
            return cls(module, connectors[-2], action_space)
        return None

    def act(
        self, steps: Sequence[Any], forward: Callable[[Any, bool], Any], explore: bool
    ) -> list[Any]:
        return self.act_on(_tensor([step.observation for step in steps]), forward, explore)

    def act_on(
        self, observations: Any, forward: Callable[[Any, bool], Any], explore: bool
    ) -> list[Any]:
        outputs = forward({Columns.OBS: observations}, explore)
        chosen = outputs.get(Columns.ACTIONS)
        if chosen is None:
            chosen = self._sample(outputs[Columns.ACTION_DIST_INPUTS], explore)
        actions = chosen.numpy() if isinstance(chosen, torch.Tensor) else np.asarray(chosen)
        return list(self._scale(actions, self._action_space) if self._scale else actions)

    def _sample(self, logits: Any, explore: bool) -> Any:
        if explore:
            return self._module.get_exploration_action_dist_cls().from_logits(logits).sample()
        distribution = self._module.get_inference_action_dist_cls()
        if distribution is TorchCategorical:  # Building it would normalise the logits for nothing.
            return torch.argmax(logits, dim=-1)
        return distribution.from_logits(logits).to_deterministic().sample()


class MultiAgentFastPath:
    """A fast path for each module, over all the agents that it plays."""

    def __init__(self, modules: Any, scaler: Any, spaces_by_agent: Mapping[Any, Any]) -> None:
        self._modules, self._scaler, self._spaces = modules, scaler, spaces_by_agent
        self._alike: dict[Any, Any] = {}  # For each agent, the first that has its spaces

    @classmethod
    def if_exact(
        cls, modules: Any, connectors: Sequence[Any], spaces_by_agent: Mapping[Any, Any]
    ) -> "MultiAgentFastPath | None":
        kinds = [type(each) for each in connectors if type(each) not in _BY_AGENT]
        is_plain = all(
            type(actions) in (spaces.Box, spaces.Discrete)
            and all(type(leaf) in _ARRAYS for _, leaf in leaves(observations))
            for observations, actions in spaces_by_agent.values()
        )
        if kinds == DEFAULT_CONNECTORS and type(modules) is MultiRLModule and is_plain:
            return None if modules.is_stateful() else cls(modules, connectors[-2], spaces_by_agent)
        return None

    def act(
        self, turns: Sequence[Any], forward: Callable[[Any, Any, bool], Any], explore: bool
    ) -> list[dict[Any, Any]]:
        groups: dict[tuple[str, Any], list[tuple[int, Any]]] = {}
        for row, turn in enumerate(turns):
            for agent in turn.observation:
                groups.setdefault((turn.modules[agent], self._like(agent)), []).append((row, agent))
        actions: list[dict[Any, Any]] = [{} for _ in turns]
        for (name, like), members in groups.items():
            module, (space, action_space) = self._modules[name], self._spaces[like]
            seen = [turns[row].observation[agent] for row, agent in members]
            columns = (
                _tensor([follow(each, route) for each in seen]) for route, _ in leaves(space)
            )
            path = FastPath(module, self._scaler, action_space)
            chosen = path.act_on(assemble(space, columns), partial(forward, module), explore)
            for (row, agent), action in zip(members, chosen, strict=True):
                actions[row][agent] = action
        return actions

    def _like(self, agent: Any) -> Any:
        if agent not in self._alike:
            known = (each for each in self._alike if self._spaces[each] == self._spaces[agent])
            self._alike[agent] = next(known, agent)
        return self._alike[agent]
