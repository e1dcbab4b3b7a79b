"""Decides whether a checkpoint's connectors can be compiled, and compiles them for an agent."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces
from ray.rllib.connectors import env_to_module, module_to_env
from ray.rllib.connectors.common.frame_stacking import FrameStacking
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModule

from rl_tracking.errors import CheckpointError
from rl_tracking.policy._compiled import CompiledPolicy, Runner
from rl_tracking.policy._transforms import Filter, Flatten, Frames, PastSteps, Transform
from rl_tracking.rllib import flattening_of, works_by_agent
from rl_tracking.runtime import Array, leaves

DEFAULT_CONNECTORS: list[type] = [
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
FLATTEN: type = getattr(
    env_to_module.FlattenObservations, "func", env_to_module.FlattenObservations
)
_FILTER, _PAST = env_to_module.MeanStdFilter, env_to_module.PrevActionsPrevRewards
_TRANSFORMS = (_FILTER, FLATTEN, _PAST, FrameStacking)
_BY_AGENT = (env_to_module.AgentToModuleMapping, module_to_env.ModuleToAgentUnmapping)
KNOWN_CONNECTORS = {*DEFAULT_CONNECTORS, *_TRANSFORMS, *_BY_AGENT}
_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete)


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
        with suppress(Exception):
            check_state(self.runner(module, agent))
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
        flattened = [_flattens(each, agent) for each in self._transforms if type(each) is FLATTEN]
        return self._spaces[agent], flattened

    def _check_connectors(self) -> None:
        kinds = [type(each) for each in self._connectors]
        if unknown := [kind for kind in kinds if kind not in (*_TRANSFORMS, *DEFAULT_CONNECTORS)]:
            names = ", ".join(dict.fromkeys(kind.__name__ for kind in unknown))
            raise CheckpointError(f"the connector {names} is not one that a graph can express")
        first = kinds[: len(self._transforms)]
        if (
            kinds[len(first) :] != DEFAULT_CONNECTORS
            or FrameStacking in first[:-1]  # It writes to the batch, and the others to the episode.
            or first.count(_PAST) > 1
            or any(works_by_agent(each) != self._is_multi_agent for each in self._transforms)
        ):
            raise CheckpointError(
                f"its connectors, {', '.join(kind.__name__ for kind in kinds)}, are not RLlib's "
                "defaults after filtering, flattening, past steps and, last, frame stacking"
            )

    def _runner(self, module: str | None, agent: Any, *, portable: bool) -> Runner:
        return Runner(
            self._module if module is None else self._module[module],
            self._spaces[agent],
            self._transforms_for(agent, portable=portable),
            self._connectors[-2],
            _reward(portable) if self.reads_rewards else None,
            self._env_steps,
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
            elif kind is FLATTEN and _flattens(connector, agent):
                made.append(Flatten(space, flattening_of(connector)[1]))
            elif kind is _PAST and isinstance(actions, spaces.Discrete):
                counts = connector.n_prev_actions, connector.n_prev_rewards
                made.append(PastSteps(space, int(actions.n), counts, _reward(portable)))
            elif kind is FrameStacking and len(space.shape) == 3:
                if connector.num_frames > 1:
                    made.append(Frames(space, connector.num_frames))
            elif kind is not FLATTEN or flattening_of(connector)[1]:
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


def check_state(runner: Runner) -> None:
    """Take one step, and see that the state comes back in the form that it went in."""
    signature = runner.signature
    outputs = runner.run(runner.example(2), explore=False, refuses_nan=False)
    state = outputs[len(signature.action.routes) :]
    if (found := [Array(each.shape[1:], each.dtype) for each in state]) != signature.state:
        raise CheckpointError(
            f"the state of {type(runner.module).__name__} changes from {signature.state} to {found}"
        )
