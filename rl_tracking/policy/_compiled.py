"""A module and its connectors as one torch module, from raw observations to the env's actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns

from rl_tracking.policy._actions import (
    Scale,
    as_output,
    as_tensor,
    choice_dtype,
    choose,
)
from rl_tracking.policy._modules import inference_method
from rl_tracking.policy._transforms import (
    FLOAT,
    PAST_ACTIONS,
    REWARD,
    STARTED,
    Memory,
    PastSteps,
    Transform,
)
from rl_tracking.runtime import Array, Layout, Signature, follow, leaves


class Runner:
    """Plays one agent with one module. It takes and gives the tensors of its `signature`."""

    def __init__(
        self,
        module: Any,
        spaces: tuple[Any, Any],
        transforms: Sequence[Transform],
        scaler: Any,
        reward: Array | None,
        env_steps: int,
    ) -> None:
        observation_space, action_space = spaces
        self.module, self.infer, self._env_steps = module, inference_method(module), env_steps
        self._transforms = transforms
        self._for_module = Layout(transforms[-1].space if transforms else observation_space)
        self._has_doubles = any(each.dtype == np.float64 for each in self._for_module.arrays)
        self.scales = [Scale.of(leaf, scaler) for _, leaf in leaves(action_space)]
        dtypes = (choice_dtype(leaf) for _, leaf in leaves(action_space))
        self._casts = [(index, dtype) for index, dtype in enumerate(dtypes) if dtype]
        self._is_scaled = scaler.normalize_actions or scaler.clip_actions
        self._recurrence = _Recurrence(module) if module.is_stateful() else None
        kept = dict(self._recurrence.remembers) if self._recurrence else {}
        for transform in transforms:
            kept |= transform.remembers
        self._kept, self._carried = list(kept), [REWARD] * bool(reward) + list(kept)
        pasts = [each for each in transforms if isinstance(each, PastSteps)]
        self._past = pasts[0] if PAST_ACTIONS in kept else None
        self.reads_its_actions = self._past is not None
        observation, action = Layout(observation_space), Layout(action_space)
        self.signature = Signature(observation, reward, list(kept.values()), action)
        self._count, self._routes = len(observation.routes), action.routes

    def run(self, inputs: Sequence[Any], explore: bool, refuses_nan: bool = True) -> list[Any]:
        """`step` for NumPy's arrays."""
        with torch.set_grad_enabled(False):  # A quarter of the time of `no_grad`
            outputs = self.step([torch.from_numpy(each) for each in inputs], explore, refuses_nan)
            if self._kept:  # An env may change its action in place, and a state may share it.
                outputs[: len(self._routes)] = [
                    each.clone() for each in outputs[: len(self._routes)]
                ]
            return [(each.detach() if each.requires_grad else each).numpy() for each in outputs]

    def step(self, inputs: list[Any], explore: bool, refuses_nan: bool = False) -> list[Any]:
        parts, memory = inputs, {}
        if self._carried:
            parts = inputs[: self._count]
            memory = dict(zip(self._carried, inputs[self._count :], strict=True))
        for transform in self._transforms:
            parts = transform(parts, memory)
        if self._has_doubles:
            parts = [as_tensor(each) for each in parts]
        if self._recurrence:
            batch = {
                Columns.OBS: self._for_module.nest([each.unsqueeze(1) for each in parts]),
                Columns.STATE_IN: self._recurrence.recall(memory),
            }
        else:
            batch = {Columns.OBS: self._for_module.nest(parts)}
        if explore:
            outputs = self.module.forward_exploration(batch, t=self._env_steps)
        else:
            outputs = self.infer(batch)
        actions = self._leaves_of(choose(self.module, outputs, explore, refuses_nan))
        if self._past:
            self._past.remember(actions[0], memory)
        if self._is_scaled:
            for index, scale in enumerate(self.scales):
                if scale:
                    actions[index] = scale(actions[index])
        elif Columns.ACTIONS_FOR_ENV in outputs:
            actions = self._leaves_of(outputs[Columns.ACTIONS_FOR_ENV])
        for index, dtype in self._casts:
            actions[index] = actions[index].type(dtype)
        if not memory:
            return actions
        if self._recurrence:
            self._recurrence.remember(outputs[Columns.STATE_OUT], memory)
        if STARTED in memory:
            memory[STARTED] = torch.ones_like(memory[STARTED])
        return actions + [memory[name] for name in self._kept]

    def _leaves_of(self, actions: Any) -> list[Any]:
        found = [as_output(follow(actions, route) if route else actions) for route in self._routes]
        return [each.squeeze(1) for each in found] if self._recurrence else found

    def example(self, rows: int) -> list[Any]:
        """Inputs that are valid for any module: a mask of ones allows every action."""
        inputs = [array.zeros(rows) for array in self.signature.inputs]
        for index, (_, leaf) in enumerate(leaves(self.signature.observation.space)):
            if not hasattr(leaf, "start"):
                inputs[index][:] = np.clip(1, getattr(leaf, "low", 0), getattr(leaf, "high", 1))
        return inputs


class _Recurrence:
    """A module's own state. If that does not begin with zeros, a flag says when it begins."""

    def __init__(self, module: Any) -> None:
        self._structure = tree.map_structure(
            lambda each: as_output(each).detach(), module.get_initial_state()
        )
        self._first = tree.flatten(self._structure)
        self._names = [f"module/{index}" for index in range(len(self._first))]
        arrays = (Array(tuple(each.shape), each.numpy().dtype) for each in self._first)
        self.remembers = dict(zip(self._names, arrays, strict=True))
        self._begins_with_zeros = not any(each.any() for each in self._first)
        if not self._begins_with_zeros:
            self.remembers[STARTED] = Array((1,), FLOAT)

    def recall(self, memory: Memory) -> Any:
        state = [memory[name] for name in self._names]
        if not self._begins_with_zeros:
            started = memory[STARTED] > 0
            state = [
                torch.where(started.reshape(-1, *[1] * first.ndim), each, first)
                for each, first in zip(state, self._first, strict=True)
            ]
        return tree.unflatten_as(self._structure, state)

    def remember(self, state: Any, memory: Memory) -> None:
        for name, each in zip(self._names, tree.flatten(state), strict=True):
            memory[name] = as_output(each)


class CompiledPolicy(torch.nn.Module):
    """A runner's greedy step as torch's exporter takes it, with the weights as parameters."""

    def __init__(self, runner: Runner, networks: Sequence[Any]) -> None:
        super().__init__()
        self.runner = runner
        self.networks = torch.nn.ModuleList(n for n in networks if isinstance(n, torch.nn.Module))

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        return tuple(self.runner.step(list(inputs), explore=False))
