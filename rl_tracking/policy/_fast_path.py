"""Acting without episodes, for a memoryless module between RLlib's default connectors.

Those connectors only move data about, episode by episode, which takes longer than the network
and a small env together. Here the same steps run on the whole batch, to the same result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.connectors import env_to_module, module_to_env
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical
from ray.rllib.utils.spaces.space_utils import clip_action, unsquash_action

from rl_tracking.policy._history import History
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


class LatestStep(History):
    """A history that keeps only what the fast path reads."""

    done = False

    def __init__(self, observation: Any) -> None:
        self.observation = observation

    def observe(self, step: Step) -> None:
        self.observation, self.done = step.observation, bool(step.terminated or step.truncated)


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
        observations = torch.from_numpy(np.array([step.observation for step in steps]))
        if observations.dtype == torch.float64:
            observations = observations.float()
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
