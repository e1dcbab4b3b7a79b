"""The acting half of RLlib's env runner: episodes in, actions out."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from ray.rllib.connectors import env_to_module
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.utils.spaces.space_utils import unbatch

from rl_tracking.packing import Code, CodeCarrier, using
from rl_tracking.policy._fast_path import (
    DEFAULT_CONNECTORS,
    FastPath,
    LatestStep,
    LatestTurn,
    MultiAgentFastPath,
)
from rl_tracking.policy._history import History, MultiAgentHistory
from rl_tracking.policy._layout import pipeline_parent
from rl_tracking.policy._modules import load_module
from rl_tracking.policy._parts import SplitHistory, act_in_parts
from rl_tracking.policy._pickles import read_state
from rl_tracking.policy._pipelines import (
    first_mapping,
    load_pipelines,
    load_seating,
    recipe_of_pipelines,
)
from rl_tracking.policy._seating import Lineup
from rl_tracking.rllib import bare_inference_of

_END_OF_ANY_SCHEDULE = 2**62
# RLlib's connectors that look at nothing but the latest step.
_FORGETFUL = {
    *DEFAULT_CONNECTORS,
    env_to_module.MeanStdFilter,
    getattr(env_to_module.FlattenObservations, "func", env_to_module.FlattenObservations),
}


class Inference:
    """A checkpoint's module between its two pipelines. It keeps nothing about any episode."""

    def __init__(
        self,
        checkpoint: Path,
        only: Collection[str] | None,
        like: "Inference | None",
        code: Code | None,
    ) -> None:
        """`only` leaves other modules out. Building pipelines is slow, so it may share `like`'s."""
        self._carrier = CodeCarrier(code) if code else None  # First, so that it is unpickled first
        self._recipe: bytes = recipe_of_pipelines(checkpoint) + (code.key.encode() if code else b"")
        self._fast_paths: MultiAgentFastPath | None = None
        if like and like._fast_paths and like._recipe == self._recipe:  # They have no state.
            self.pipelines: tuple[Any, Any] = like.pipelines
        else:
            self.pipelines = load_pipelines(checkpoint)
        self._env_to_module, self._module_to_env = self.pipelines
        self._env_steps = _env_steps(checkpoint)
        self.multi_agent = first_mapping(self._env_to_module) is not None
        self.module = load_module(checkpoint, self.multi_agent, only)
        self._infer = _inference_method(self.module)
        self.observation_space = self._env_to_module.input_observation_space
        self.action_space = self._env_to_module.input_action_space
        connectors = [*self._env_to_module.connectors, *self._module_to_env.connectors]
        self.may_look_back = any(type(connector) not in _FORGETFUL for connector in connectors)
        # A multi-agent episode remembers which module each agent was given.
        self.remembers = bool(self.multi_agent or self.module.is_stateful() or self.may_look_back)
        self._fast_path = FastPath.if_exact(
            self.module, connectors, self.observation_space, self.action_space
        )
        if self.multi_agent:
            self.seating = load_seating(checkpoint, self._env_to_module, self.module)
            spaces = self.seating.spaces
            self._fast_paths = MultiAgentFastPath.if_exact(self.module, connectors, spaces)
            self.seating.needs_aliases = self._fast_paths is None

    def begin(
        self,
        observation: Any,
        info: Any,
        episode_id: str | None = None,
        in_full: bool = False,
        lineup: Lineup | None = None,
    ) -> History:
        """Start an episode. `in_full` keeps an RLlib episode even where acting needs none."""
        spaces = self.observation_space, self.action_space
        if lineup is None:
            if self._fast_path and not in_full:
                return LatestStep(observation)
            return History(*spaces, observation, info, episode_id)
        if self._fast_paths and lineup.mapping is None and not in_full:
            return LatestTurn(lineup.modules, observation)
        agents = self.seating.spaces
        if not lineup.aliases and (lineup.mapping or len(lineup.modules) == len(agents)):
            return MultiAgentHistory(*spaces, observation, info, episode_id, lineup)

        def begin_part(observation: Any, info: Any, number: int, own: Lineup) -> History:
            own_id = episode_id and f"{episode_id}{number or ''}"
            return MultiAgentHistory(*spaces, observation, info, own_id, own)

        return SplitHistory(lineup, agents, begin_part, observation, info)

    def record(self, observation: Any, info: Any, episode_id: str, mapping: Any = None) -> History:
        """Start a record of an episode that no connector changes, and that is never cut."""
        start = self.observation_space, self.action_space, observation, info, episode_id
        record = MultiAgentHistory(*start, mapping) if self.multi_agent else History(*start)
        record.whole = True
        return record

    def act(self, histories: Sequence[History], explore: bool) -> list[Any]:
        """The next action of each episode, as its env takes it, from one forward pass."""
        if self._carrier is None:
            return self._act(histories, explore)
        with using(self._carrier.code):  # A module may import more as it runs.
            return self._act(histories, explore)

    def _act(self, histories: Sequence[History], explore: bool) -> list[Any]:
        if self.multi_agent and len(kinds := dict.fromkeys(map(type, histories))) > 1:
            groups = ([each for each in histories if type(each) is kind] for kind in kinds)
            by_id = {id(h): a for g in groups for h, a in zip(g, self.act(g, explore), strict=True)}
            return [by_id[id(history)] for history in histories]
        if self._fast_path and isinstance(histories[0], LatestStep):
            with torch.no_grad():
                return self._fast_path.act(histories, self._forward, explore)
        if self._fast_paths and isinstance(histories[0], LatestTurn):
            with torch.no_grad():
                return self._fast_paths.act(histories, self._forward_one, explore)
        if split := [each for each in histories if isinstance(each, SplitHistory)]:
            return act_in_parts(split, lambda parts: self.act(parts, explore))
        context = {
            "rl_module": self.module,
            "episodes": [history.episode for history in histories],
            "explore": explore,
            "shared_data": {},
        }
        with torch.no_grad():
            outputs = self._env_to_module(batch={}, **context)
            if outputs:  # Empty when it is no agent's turn.
                outputs = self._forward(outputs, explore)
                if not explore:
                    for one_module in outputs.values() if self.multi_agent else [outputs]:
                        _state_certainty(one_module)
                outputs = self._module_to_env(batch=outputs, **context)
        chosen = outputs.pop(Columns.ACTIONS, [{} for _ in histories])
        for_env = outputs.pop(Columns.ACTIONS_FOR_ENV, chosen)
        if not self.multi_agent:
            chosen, for_env = unbatch(chosen), unbatch(for_env)
        for row, history in enumerate(histories):
            history.choose(chosen[row], {name: column[row] for name, column in outputs.items()})
        return list(for_env)

    def _forward(self, batch: Any, explore: bool) -> Any:
        if explore:
            return self.module.forward_exploration(batch, t=self._env_steps)
        return self._infer(batch)

    def _forward_one(self, module: Any, batch: Any, explore: bool) -> Any:
        if explore:
            return module.forward_exploration(batch, t=self._env_steps)
        return _inference_method(module)(batch)


def _state_certainty(outputs: dict[str, Any]) -> None:
    """Set a greedy action's log-probability to 0. RLlib fails to sum it for Dict actions."""
    inputs = outputs.get(Columns.ACTION_DIST_INPUTS)
    if isinstance(inputs, torch.Tensor) and Columns.ACTIONS not in outputs:
        outputs.setdefault(Columns.ACTION_LOGP, torch.zeros(inputs.shape[:-1]))


def _inference_method(module: Any) -> Any:
    """The fastest method that infers. Our modules are in eval mode already."""
    if type(module).forward_inference is TorchRLModule.forward_inference:
        return bare_inference_of(module)
    return module.forward_inference


def _env_steps(checkpoint: Path) -> int:
    """How far training had come, which sets the epsilon of DQN's exploration."""
    runner = checkpoint / "env_runner"
    if pipeline_parent(checkpoint) != runner:
        return _END_OF_ANY_SCHEDULE
    state = read_state(runner, "state")
    return int(state.get("num_env_steps_sampled_lifetime", _END_OF_ANY_SCHEDULE))
