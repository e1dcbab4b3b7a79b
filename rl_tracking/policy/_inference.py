"""The acting half of RLlib's env runner: episodes in, actions out."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, suppress
from copy import copy
from pathlib import Path
from typing import Any

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.utils.spaces.space_utils import unbatch

from rl_tracking.errors import CheckpointError
from rl_tracking.packing import Code, CodeCarrier, using
from rl_tracking.policy._checkpoint import ALGORITHM_STATE, pipeline_parent
from rl_tracking.policy._compiled import FORGETFUL_CONNECTORS, Compiler, Runner
from rl_tracking.policy._connectors import checked_logits
from rl_tracking.policy._history import (
    History,
    LatestStep,
    LatestTurn,
    MultiAgentHistory,
    SplitHistory,
    act_alone,
    act_in_parts,
    act_in_turns,
)
from rl_tracking.policy._rebuilding import (
    first_mapping,
    inference_method,
    load_module,
    load_pipelines,
    load_seating,
    recipe_of_pipelines,
    weights_id,
)
from rl_tracking.policy._seating import Lineup
from rl_tracking.policy._unpickling import read_spaces_only, read_state
from rl_tracking.runtime import Predictor

_END_OF_ANY_SCHEDULE = 2**62
_STEPS = "num_env_steps_sampled_lifetime"


class Inference:
    """A checkpoint's module between its two pipelines. It keeps nothing about any episode."""

    def __init__(
        self,
        checkpoint: Path,
        only: Collection[str] | None,
        like: "Inference | None",
        code: Code | None,
    ) -> None:
        """Load a checkpoint, or `only` some of its modules.

        Building pipelines is slow, so it may share those of `like`.
        """
        self._carrier = CodeCarrier(code) if code else None  # First, so that it is unpickled first
        self._recipe: bytes = recipe_of_pipelines(checkpoint) + (code.key.encode() if code else b"")
        if like and like.is_fast and not like.compiler.filters and like._recipe == self._recipe:
            self.pipelines: tuple[Any, Any] = like.pipelines
        else:
            self.pipelines = load_pipelines(checkpoint)
        to_module, to_env = self.pipelines
        self._env_steps = _env_steps(checkpoint)
        self.multi_agent = first_mapping(to_module) is not None
        self.module = load_module(checkpoint, self.multi_agent, only)
        self.infer = inference_method(self.module)
        self.observation_space = to_module.input_observation_space
        self.action_space = to_module.input_action_space
        connectors = [*to_module.connectors, *to_env.connectors]
        self.may_look_back = any(type(each) not in FORGETFUL_CONNECTORS for each in connectors)
        # A multi-agent episode remembers which module each agent was given.
        self.remembers = bool(self.multi_agent or self.module.is_stateful() or self.may_look_back)
        # Before the module runs, as it may then take another precision
        self.weights_id = weights_id(self.module) if self.remembers else 0
        spaces = {None: (self.observation_space, self.action_space)}
        if self.multi_agent:
            self.seating = load_seating(checkpoint, to_module, self.module)
            spaces = dict(self.seating.spaces)
        self.compiler: Compiler = Compiler(self.module, connectors, spaces, self._env_steps)
        self.is_fast: bool = self.compiler.serves_all()
        self.predictor: Predictor | None = None
        if self.multi_agent:
            self.seating.needs_aliases = not (self.is_fast and self.compiler.is_plain)
        elif self.is_fast:
            self._runner: Runner = self.compiler.runner()
            self.predictor = Predictor(self._runner.signature, self._runner.run, self.weights_id)

    def through_connectors(self) -> "Inference":
        """The same policy on the slow path, where RLlib's own connectors do the work."""
        slow = copy(self)
        slow.is_fast, slow.predictor = False, None
        return slow

    def own_code(self) -> AbstractContextManager[None]:
        """Makes the model's code importable. A module may import more as it runs."""
        return using(self._carrier.code if self._carrier else None)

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
            if self.is_fast and not in_full:
                return LatestStep(observation)
            return History(*spaces, observation, info, episode_id)
        if self.is_fast and not in_full and self.seating.is_known_early(lineup.mapping):
            return LatestTurn(lineup, observation, episode_id, self.compiler.remembers)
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
        with self.own_code():
            return self._act(histories, explore)

    def _act(self, histories: Sequence[History], explore: bool) -> list[Any]:
        first = histories[0]
        if self.multi_agent and any(type(each) is not type(first) for each in histories):
            return self._act_kind_by_kind(histories, explore)
        if isinstance(first, LatestStep):
            return act_alone(self._runner, histories, explore)
        if isinstance(first, LatestTurn):
            return act_in_turns(self.compiler, histories, explore)
        if isinstance(first, SplitHistory):
            return act_in_parts(histories, lambda parts: self._act(parts, explore))
        return self._act_through_connectors(histories, explore)

    def _act_kind_by_kind(self, histories: Sequence[History], explore: bool) -> list[Any]:
        actions: dict[History, Any] = {}
        for kind in dict.fromkeys(map(type, histories)):
            alike = [each for each in histories if type(each) is kind]
            actions.update(zip(alike, self._act(alike, explore), strict=True))
        return [actions[history] for history in histories]

    def _act_through_connectors(self, histories: Sequence[History], explore: bool) -> list[Any]:
        context = {
            "rl_module": self.module,
            "episodes": [history.episode for history in histories],
            "explore": explore,
            "shared_data": {},
        }
        to_module, to_env = self.pipelines
        with torch.no_grad():
            outputs = to_module(batch={}, **context)
            if outputs:  # Empty when it is no agent's turn.
                outputs = self._forward(outputs, explore)
                for name, own in outputs.items() if self.multi_agent else [(None, outputs)]:
                    checked_logits(self.module if name is None else self.module.get(name), own)
                    if not explore:
                        _set_greedy_logp(own)
                outputs = to_env(batch=outputs, **context)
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
        return self.infer(batch)


def _set_greedy_logp(outputs: dict[str, Any]) -> None:
    """Set a greedy action's log-probability to 0. RLlib fails to sum it for Dict actions."""
    inputs = outputs.get(Columns.ACTION_DIST_INPUTS)
    if isinstance(inputs, torch.Tensor) and Columns.ACTIONS not in outputs:
        outputs.setdefault(Columns.ACTION_LOGP, torch.zeros(inputs.shape[:-1]))


def _env_steps(checkpoint: Path) -> int:
    """How far training had come, which sets the epsilon of DQN's exploration."""
    runner = checkpoint / "env_runner"
    if pipeline_parent(checkpoint) == runner:
        return int(read_state(runner, "state").get(_STEPS, _END_OF_ANY_SCHEDULE))
    with suppress(CheckpointError, LookupError, TypeError):  # An offline algorithm took no steps.
        metrics = read_spaces_only(checkpoint / ALGORITHM_STATE)["metrics_logger"]["stats"]
        return int(metrics[f"env_runners--{_STEPS}"]["lifetime_sum"])
    return _END_OF_ANY_SCHEDULE
