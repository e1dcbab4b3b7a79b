"""RLlib's connectors as functions of a batch's tensors, with exactly their results."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
import tree
from gymnasium import spaces
from ray.rllib.connectors.env_to_module import PrevActionsPrevRewards
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical, TorchDiagGaussian
from ray.rllib.utils.filter import RunningStat
from ray.rllib.utils.numpy import SMALL_NUMBER

from rl_tracking.errors import CheckpointError
from rl_tracking.runtime import NAN_OUTPUT, Array, assemble, leaves, require_numbers

Memory = dict[str, Any]
REWARD, STARTED, PAST_ACTIONS = "reward", "started", "past_actions"
FLOAT = np.dtype(np.float32)
_WIDEST_TABLE = 256

_ONE = torch.tensor(1.0)  # torch would make one of a number at each step.
_HALVES = torch.float16, torch.bfloat16
_sound_modules: WeakSet[Any] = WeakSet()


def _constant(values: Any, dtype: Any = None) -> Any:
    """A tensor with a batch axis. Without any axis, torch would ignore its dtype."""
    return torch.from_numpy(np.array(values, dtype)[None])


def _torch_dtype(dtype: Any) -> Any:
    return _constant(0, dtype).dtype


def _sorted_leaves(space: Any) -> list[tuple[int, tuple[Any, ...], Any]]:
    """Each leaf with its index and route, in RLlib's order, which sorts a Dict's keys."""
    found = list(leaves(space))
    order = tree.flatten(assemble(space, iter(range(len(found)))))
    return [(index, *found[index]) for index in order]


class Transform:
    """One observation connector.

    It takes a tensor for each leaf of its input space, and gives one for each leaf of its `space`.
    What it `remembers` is in `memory`, by name.
    """

    space: Any
    remembers: Mapping[str, Array] = {}

    def __call__(self, parts: list[Any], memory: Memory) -> list[Any]:
        raise NotImplementedError


class Filter(Transform):
    """MeanStdFilter, with its statistics frozen."""

    def __init__(self, space: Any, state: Mapping[str, Any], portable: bool) -> None:
        self.space = space
        self._leaves = [
            (index, _Standardize(leaf.dtype, RunningStat.from_state(stats), state, portable))
            for (index, _, leaf), stats in zip(
                _sorted_leaves(space), state["running_stats"], strict=True
            )
            if not isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
        ]

    def __call__(self, parts: list[Any], memory: Memory) -> list[Any]:
        for index, standardize in self._leaves:
            parts[index] = standardize(parts[index])
        return parts


class _Standardize:
    def __init__(self, dtype: Any, stats: Any, state: Mapping[str, Any], portable: bool) -> None:
        means = [stats.mean] if state["de_mean_to_zero"] else []
        scales = [stats.std + SMALL_NUMBER] if state["de_std_to_one"] else []
        working = np.result_type(dtype, np.float32, *means, *scales)
        if portable and dtype == FLOAT:
            # Many runtimes lack float64. A mean in two parts keeps a large offset precise.
            working = FLOAT
            means = [part for mean in means for part in (mean, mean - mean.astype(FLOAT))]
        self._means = [_constant(mean, working) for mean in means]
        self._scales = [_constant(scale, working) for scale in scales]
        self._clip, self._working = state["clip_by_value"], _torch_dtype(working)
        self._casts = [_torch_dtype(dtype)]
        if dtype.kind == "u":  # NumPy wraps a negative number around, as integer casts do anywhere.
            self._casts.insert(0, torch.int64)

    def __call__(self, values: Any) -> Any:
        if values.dtype != self._working:
            values = values.type(self._working)
        for mean in self._means:
            values = values - mean
        for scale in self._scales:
            values = values / scale
        if self._clip:
            values = values.clamp(-self._clip, self._clip)
        for dtype in self._casts:
            if values.dtype != dtype:
                values = values.type(dtype)
        return values


class _OneHot:
    """One-hot encoding as RLlib's: a negative value counts from the end, a large one fails."""

    def __init__(self, count: int) -> None:
        self._table = torch.eye(count) if count <= _WIDEST_TABLE else None
        self._choices = torch.arange(count)

    def __call__(self, values: Any) -> Any:
        if values.dtype != torch.int64:
            values = values.long()
        if self._table is not None:
            return self._table[values]
        return (self._choices[values].unsqueeze(-1) == self._choices).float()


class Flatten(Transform):
    """FlattenObservations: one vector, in which each discrete value is one-hot."""

    def __init__(self, space: Any, without: Collection[Any]) -> None:
        self._leaves: list[tuple[int, list[_OneHot]]] = []
        size = 0
        for index, route, leaf in _sorted_leaves(space):
            if isinstance(space, Mapping) and route[0] in without:
                continue
            counts = [leaf.n] if isinstance(leaf, spaces.Discrete) else getattr(leaf, "nvec", [])
            self._leaves.append((index, [_OneHot(int(count)) for count in counts]))
            size += int(sum(counts) or np.prod(leaf.shape))
        self.space = Array((size,), FLOAT)

    def __call__(self, parts: list[Any], memory: Memory) -> list[Any]:
        pieces = []
        for index, one_hots in self._leaves:
            part = parts[index]
            if not one_hots:
                if part.ndim != 2:
                    part = part.flatten(1) if part.ndim > 2 else part.unsqueeze(1)
                pieces.append(part if part.dtype == torch.float32 else part.float())
            elif part.ndim == 1:
                pieces.append(one_hots[0](part))
            else:
                pieces += [each(row) for each, row in zip(one_hots, part.unbind(1), strict=True)]
        return pieces if len(pieces) == 1 else [torch.cat(pieces, 1)]


class PastSteps(Transform):
    """PrevActionsPrevRewards. The reward that comes with a first observation does not count."""

    def __init__(self, space: Any, choices: int, counts: Sequence[int], reward: Array) -> None:
        self._actions, self._rewards = counts
        self._one_hot = _OneHot(choices)
        self.space = {PrevActionsPrevRewards.ORIG_OBS_KEY: space}
        remembers = self.remembers = {}
        if self._actions:
            remembers[PAST_ACTIONS] = Array((self._actions, choices), FLOAT)
            self.space[PrevActionsPrevRewards.PREV_ACTIONS_KEY] = remembers[PAST_ACTIONS]
        if self._rewards:
            rewards = Array((self._rewards,), reward.dtype)
            self.space[PrevActionsPrevRewards.PREV_REWARDS_KEY] = rewards
            remembers[STARTED] = Array((1,), FLOAT)
        if self._rewards > 1:
            remembers["past_rewards"] = Array((self._rewards - 1,), reward.dtype)

    def __call__(self, parts: list[Any], memory: Memory) -> list[Any]:
        if self._actions:
            parts.append(memory[PAST_ACTIONS].clone())  # A module may change its input in place.
        if self._rewards:
            rewards = torch.where(memory[STARTED] > 0, memory[REWARD].unsqueeze(1), 0.0)
            if self._rewards > 1:
                rewards = torch.cat([memory["past_rewards"], rewards], 1)
                memory["past_rewards"] = rewards[:, 1:].clone()
            parts.append(rewards)
        return parts

    def remember(self, action: Any, memory: Memory) -> None:
        latest = self._one_hot(action).unsqueeze(1)
        if self._actions > 1:
            latest = torch.cat([memory[PAST_ACTIONS][:, 1:], latest], 1)
        memory[PAST_ACTIONS] = latest


class Frames(Transform):
    """FrameStacking: the latest frames along an image's last axis, with zeros before the first."""

    def __init__(self, space: Any, count: int) -> None:
        height, width, _ = space.shape
        self.space = Array((height, width, count), space.dtype)
        self.remembers = {"frames": Array((height, width, count - 1), space.dtype)}

    def __call__(self, parts: list[Any], memory: Memory) -> list[Any]:
        frames = torch.cat([memory["frames"], parts[0]], 3)
        memory["frames"] = frames[:, :, :, 1:].clone()
        return [frames]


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
    return _torch_dtype(leaf.dtype) if is_narrow else None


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
        self._low, self._high = _constant(box.low), _constant(box.high)
        self._is_shifted = normalizes and box.dtype.kind in "iu"
        self.half_range = _constant((box.high - box.low) / 2) if normalizes else None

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
