"""A module and its connectors as one function, from raw observations to the env's actions.

Connectors move data about episode by episode, which takes longer than the network and a small env
together. On this fast path the same steps run on the whole batch, to the very same bits.

The export is traced from this too, with float32 in place of the filter's float64. So an export is
checked against the connectors themselves, and never against this code.

A custom connector or MultiRLModule, a mapping that reads more of the episode than its id, and an
evaluation with `episode_metrics` all need RLlib's own episodes, and so take the slow path.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import tree
from gymnasium import spaces
from ray.rllib.connectors import env_to_module, module_to_env
from ray.rllib.connectors.common.frame_stacking import FrameStacking
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule

from rl_tracking.errors import CheckpointError
from rl_tracking.policy._connectors import (
    FLOAT,
    PAST_ACTIONS,
    REWARD,
    STARTED,
    Filter,
    Flatten,
    Frames,
    Memory,
    PastSteps,
    Scale,
    Transform,
    as_output,
    as_tensor,
    choice_dtype,
    choose,
)
from rl_tracking.policy._rebuilding import inference_method
from rl_tracking.rllib import flattening_of, works_by_agent
from rl_tracking.runtime import Array, Layout, Signature, follow, leaves

_DEFAULT_CONNECTORS: list[type] = [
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
_FLATTEN: type = getattr(
    env_to_module.FlattenObservations, "func", env_to_module.FlattenObservations
)
_FILTER, _PAST = env_to_module.MeanStdFilter, env_to_module.PrevActionsPrevRewards
_TRANSFORMS = (_FILTER, _FLATTEN, _PAST, FrameStacking)
_BY_AGENT = (env_to_module.AgentToModuleMapping, module_to_env.ModuleToAgentUnmapping)
KNOWN_CONNECTORS = {*_DEFAULT_CONNECTORS, *_TRANSFORMS, *_BY_AGENT}
FORGETFUL_CONNECTORS = {*_DEFAULT_CONNECTORS, _FILTER, _FLATTEN}  # They read only the latest step.
_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


class Runner:
    """Plays one agent with one module. It takes and gives the tensors of its `signature`."""

    def __init__(
        self,
        module: Any,
        *,
        observation_space: Any,
        action_space: Any,
        transforms: Sequence[Transform],
        scaler: Any,
        reward: Array | None,
        env_steps: int,
    ) -> None:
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
        self._kept = list(kept)
        self._carried = [REWARD, *kept] if reward else self._kept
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

    def check_state(self) -> None:
        """Take one step, and see that the state comes back in the form that it went in."""
        outputs = self.run(self.example(2), explore=False, refuses_nan=False)
        found = [Array(each.shape[1:], each.dtype) for each in outputs[len(self._routes) :]]
        if found != self.signature.state:
            name = type(self.module).__name__
            raise CheckpointError(
                f"the state of {name} changes from {self.signature.state} to {found}"
            )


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


class Compiler:
    """Makes a `Runner` for each module and agent, from a checkpoint's connectors.

    `spaces` has each agent's observation and action space. A single agent's id is None.
    """

    def __init__(
        self,
        module: Any,
        connectors: Sequence[Any],
        spaces: Mapping[Any, tuple[Any, Any]],
        env_steps: int,
    ) -> None:
        self._module, self._spaces, self._env_steps = module, spaces, env_steps
        self._is_multi_agent = None not in spaces
        self._connectors = [each for each in connectors if type(each) not in _BY_AGENT]
        self._transforms = [each for each in self._connectors if type(each) in _TRANSFORMS]
        self.filters = {
            n: c.get_state() for n, c in enumerate(self._transforms) if type(c) is _FILTER
        }
        self.is_plain = not self._transforms and not module.is_stateful()
        self.remembers = module.is_stateful() or any(
            type(each) in (_PAST, FrameStacking) for each in self._transforms
        )
        self.reads_rewards = any(type(c) is _PAST and c.n_prev_rewards for c in self._transforms)
        self._alike: dict[Any, Any] = {}
        self._runners: dict[tuple[str | None, Any], Runner] = {}

    def serves_all(self) -> bool:
        """Whether runners give the connectors' result for each module and agent."""
        if self._is_multi_agent and type(self._module) is not MultiRLModule:
            return False  # Its modules may share an encoder, or read each other's observations.
        try:
            self._check_connectors()
            for agent in self._spaces:
                self._transforms_for(agent, portable=False)
            if not self._is_multi_agent:
                self.runner()
        except Exception:  # The connectors themselves may still work.
            return False
        modules = dict(self._module.items()) if self._is_multi_agent else {None: self._module}
        return bool(self._spaces) and all(
            any(self._keeps_its_state(name, agent) for agent in self._spaces)
            for name, module in modules.items()
            if module.is_stateful()
        )

    def _keeps_its_state(self, module: str | None, agent: Any) -> bool:
        with suppress(Exception):  # The module may not be made for this agent.
            self.runner(module, agent).check_state()
            return True
        return False

    def runner(self, module: str | None = None, agent: Any = None) -> Runner:
        key = module, self.like(agent)
        if key not in self._runners:
            self._runners[key] = self._runner(*key, portable=False)
        return self._runners[key]

    def for_export(self, module: str | None, agent: Any) -> CompiledPolicy:
        """The policy as it is exported, with float64 only where the env's spaces have it.

        An error names what is in the way.
        """
        self._check_connectors()
        runner = self._runner(module, agent, portable=True)
        networks = [runner.module]
        if module is not None and type(self._module) is not MultiRLModule:
            networks = list(self._module.values())
            runner.infer = lambda batch: self._module.forward_inference({module: batch})[module]
        return CompiledPolicy(runner, networks)

    def like(self, agent: Any) -> Any:
        """The first agent that has the same spaces, and that the connectors treat the same."""
        if agent not in self._alike:
            known = () if self.filters else dict.fromkeys(self._alike.values())
            same = (each for each in known if self._traits(each) == self._traits(agent))
            self._alike[agent] = next(same, agent)
        return self._alike[agent]

    def _traits(self, agent: Any) -> tuple[Any, ...]:
        flattened = [_flattens(each, agent) for each in self._transforms if type(each) is _FLATTEN]
        return self._spaces[agent], flattened

    def _check_connectors(self) -> None:
        kinds = [type(each) for each in self._connectors]
        unknown = [kind for kind in kinds if kind not in KNOWN_CONNECTORS]
        if unknown:
            names = ", ".join(dict.fromkeys(kind.__name__ for kind in unknown))
            raise CheckpointError(f"the connector {names} is not one that a graph can express")
        first = kinds[: len(self._transforms)]
        if (
            kinds[len(first) :] != _DEFAULT_CONNECTORS
            or FrameStacking in first[:-1]  # It writes to the batch, and the others to the episode.
            or first.count(_PAST) > 1
            or any(works_by_agent(each) != self._is_multi_agent for each in self._transforms)
        ):
            raise CheckpointError(
                f"its connectors, {', '.join(kind.__name__ for kind in kinds)}, are not RLlib's "
                "defaults after filtering, flattening, past steps and, last, frame stacking"
            )

    def _runner(self, module: str | None, agent: Any, *, portable: bool) -> Runner:
        observation_space, action_space = self._spaces[agent]
        return Runner(
            self._module if module is None else self._module[module],
            observation_space=observation_space,
            action_space=action_space,
            transforms=self._transforms_for(agent, portable=portable),
            scaler=self._connectors[-2],
            reward=_reward(portable) if self.reads_rewards else None,
            env_steps=self._env_steps,
        )

    def _transforms_for(self, agent: Any, *, portable: bool) -> list[Transform]:
        space, actions = self._spaces[agent]
        _require_arrays(space)
        _require_arrays(actions)
        made: list[Transform] = []
        for number, connector in enumerate(self._transforms):
            kind = type(connector)
            if kind is _FILTER:
                made.append(Filter(space, self.filters[number][agent], portable))
            elif kind is _FLATTEN and _flattens(connector, agent):
                made.append(Flatten(space, flattening_of(connector)[1]))
            elif kind is _PAST and isinstance(actions, spaces.Discrete):
                counts = connector.n_prev_actions, connector.n_prev_rewards
                made.append(PastSteps(space, int(actions.n), counts, _reward(portable)))
            elif kind is FrameStacking and len(space.shape) == 3:
                if connector.num_frames > 1:
                    made.append(Frames(space, connector.num_frames))
            elif kind is not _FLATTEN or flattening_of(connector)[1]:
                raise CheckpointError(f"a graph cannot express {kind.__name__} for these spaces")
            space = made[-1].space if made else space
        return made


def _require_arrays(space: Any) -> None:
    found = [leaf for _, leaf in leaves(space)]
    if not found or not all(isinstance(leaf, _ARRAYS) for leaf in found):
        raise CheckpointError(f"the space {space} is not made of arrays")


def _flattens(connector: Any, agent: Any) -> bool:
    only, _ = flattening_of(connector)
    return agent is None or only is None or agent in only


def _reward(portable: bool) -> Array:
    return Array((), np.dtype(np.float32 if portable else np.float64))
