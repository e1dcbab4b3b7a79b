"""RLlib's action connectors, as functions of a batch's tensors."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical, TorchDiagGaussian

from rl_tracking.errors import CheckpointError
from rl_tracking.policy._transforms import constant, torch_dtype
from rl_tracking.runtime import NAN_OUTPUT, require_numbers

_ONE = torch.tensor(1.0)  # torch would make one of a number at each step.
_HALVES = torch.float16, torch.bfloat16
_sound_modules: WeakSet[Any] = WeakSet()


def as_tensor(values: Any) -> Any:
    """A value as the connectors pass it on: no float64. A module may also answer in NumPy."""
    if not isinstance(values, torch.Tensor):
        values = torch.from_numpy(np.array(values))
    return values.float() if values.dtype == torch.float64 else values


def as_output(values: Any) -> Any:
    """The same for what a module gives, which also has no half precision."""
    values = as_tensor(values)
    return values.float() if values.dtype in _HALVES else values


def checked_logits(module: Any, outputs: Mapping[str, Any]) -> Any:
    """The logits as an array, before an argmax hides a NaN. Without any, the weights must do."""
    logits = outputs.get(Columns.ACTION_DIST_INPUTS)
    if isinstance(logits, torch.Tensor):
        if logits.requires_grad or logits.dtype in _HALVES:
            logits = logits.detach().double()
        array = logits.numpy()
        require_numbers(array)
        return array
    if isinstance(module, torch.nn.Module) and module not in _sound_modules:
        if any(weight.isnan().any() for weight in module.parameters()):
            raise CheckpointError(NAN_OUTPUT)
        _sound_modules.add(module)
    return None


def choice_dtype(leaf: Any) -> Any:
    """The dtype of a discrete space that would not contain torch's int64."""
    is_narrow = not isinstance(leaf, spaces.Box) and leaf.dtype != np.int64
    return torch_dtype(leaf.dtype) if is_narrow else None


def choose(module: Any, outputs: Mapping[str, Any], explore: bool, refuses_nan: bool) -> Any:
    """GetActions: the module's own choice, or one from its distribution."""
    array = checked_logits(module, outputs) if refuses_nan else None
    if Columns.ACTIONS in outputs:
        return outputs[Columns.ACTIONS]
    logits = outputs[Columns.ACTION_DIST_INPUTS]
    if explore:
        return module.get_exploration_action_dist_cls().from_logits(logits).sample()
    distribution = module.get_inference_action_dist_cls()
    # Building these two takes as long as a small network, and only their mode is wanted.
    if distribution is TorchCategorical:
        return logits.argmax(-1) if array is None else torch.from_numpy(array.argmax(-1))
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
            actions = self._low + (actions + _ONE) * self.half_range
        return actions.clamp(self._low, self._high)
