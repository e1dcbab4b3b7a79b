"""RLlib's action connectors, as functions of a batch's tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical, TorchDiagGaussian

from rl_tracking.policy._transforms import constant


def as_tensor(values: Any) -> Any:
    """Modules without a network answer in NumPy."""
    return values if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values))


def choose(module: Any, outputs: Mapping[str, Any], explore: bool) -> Any:
    """GetActions: the module's own choice, or one from its distribution."""
    if Columns.ACTIONS in outputs:
        return outputs[Columns.ACTIONS]
    logits = outputs[Columns.ACTION_DIST_INPUTS]
    if explore:
        return module.get_exploration_action_dist_cls().from_logits(logits).sample()
    distribution = module.get_inference_action_dist_cls()
    # Building these two takes as long as a small network, and only their mode is wanted.
    if distribution is TorchCategorical:
        return logits.argmax(-1)
    if distribution is TorchDiagGaussian:
        return logits[..., : logits.shape[-1] // 2]
    return distribution.from_logits(logits).to_deterministic().sample()


class Scale:
    """NormalizeAndClipActions, for one Box."""

    def __init__(self, box: Any, normalizes: bool) -> None:
        self._low, self._high = constant(box.low), constant(box.high)
        self._is_shifted = normalizes and box.dtype.kind in "iu"
        self.half_range = constant((box.high - box.low) / 2) if normalizes else None

    @classmethod
    def of(cls, leaf: Any, connector: Any) -> "Scale | None":
        if not isinstance(leaf, spaces.Box):
            return None
        if connector.normalize_actions:
            is_scaled = leaf.dtype in (np.float32, np.float64) or leaf.dtype.kind in "iu"
            return cls(leaf, True) if is_scaled and leaf.is_bounded() else None
        return cls(leaf, False) if connector.clip_actions else None

    def __call__(self, actions: Any) -> Any:
        while actions.ndim < self._low.ndim:  # RLlib broadcasts each row on its own.
            actions = actions.unsqueeze(1)
        if self._is_shifted:
            return self._low + actions
        if self.half_range is not None:
            actions = self._low + (actions + 1.0) * self.half_range
        return actions.clamp(self._low, self._high)
