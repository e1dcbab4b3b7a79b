"""One episode so far: as RLlib's connectors expect it, or only what the fast path reads."""

import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rl_tracking.policy._compiled import Compiler, Runner
from rl_tracking.policy._seating import LazyEpisode, Lineup
from rl_tracking.policy._step import Step
from rl_tracking.rllib import STEP_INFOS

# Far more than any connector looks back: RLlib's own default is one step.
_STEPS_KEPT = 1000


class History:
    """One agent's episode so far. `choose` records an action, and then `observe` its outcome."""

    whole = False
    remembers = True  # Whether it holds on to what it is given
    outputs: Mapping[str, Any] = {}
    lacks: Set[str] = frozenset()  # What a caller of `predict` has left out at some step
    pipelines: Any = None  # Its own, if their connectors keep a memory

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        observation: Any,
        info: Any,
        episode_id: str | None,
    ) -> None:
        self.episode = SingleAgentEpisode(
            episode_id, observation_space=observation_space, action_space=action_space
        )
        self.episode.add_env_reset(observation, info)

    @property
    def done(self) -> bool:
        return bool(self.episode.is_done)

    def module_for(self, agent: Any) -> str:
        return str(self.episode.module_for(agent))

    def choose(self, action: Any, outputs: Mapping[str, Any]) -> None:
        self._action, self.outputs = action, outputs

    def observe(self, step: Step) -> None:
        self.episode.add_env_step(
            step.observation,
            self._action,
            np.float64(step.reward or 0),  # As from a runner's vector env
            step.info,
            terminated=bool(step.terminated),
            truncated=bool(step.truncated),
            extra_model_outputs=self.outputs,
        )
        self._forget_the_distant_past()

    def _forget_the_distant_past(self) -> None:
        """Bound the memory of a task that never ends."""
        if not self.whole and len(self.episode) >= _STEPS_KEPT and not self.done:
            self.episode = self.episode.cut(len_lookback_buffer=_STEPS_KEPT)


class MultiAgentHistory(History):
    """A history in which every value is a dict by agent id."""

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        observation: Any,
        info: Any,
        episode_id: str | None,
        agent_mapping: Any,
    ) -> None:
        self.episode = MultiAgentEpisode(
            episode_id,
            observation_space=dict(observation_space),
            action_space=dict(action_space),
            agent_to_module_mapping_fn=agent_mapping,
        )
        self.episode.add_env_reset(observations=observation, infos=info)

    def observe(self, step: Step) -> None:
        if self.whole:
            self.episode.custom_data.setdefault(STEP_INFOS, []).append(step.info)
        outputs: dict[Any, dict[str, Any]] = defaultdict(dict)
        for name, by_agent in self.outputs.items():
            for agent, value in by_agent.items():
                outputs[agent][name] = value
        self.episode.add_env_step(
            step.observation,
            self._action,
            dict.fromkeys(self._action, 0.0) | dict(step.reward or {}),
            step.info,
            terminateds=step.terminated,
            truncateds=step.truncated,
            extra_model_outputs=dict(outputs),
        )
        self._forget_the_distant_past()


Begin = Callable[[Any, Any, int, Lineup], History]  # Observation, info, the part's number, lineup


@dataclass
class _Part:
    """Some agents' own episode. It begins with their first turn, and skips the others' turns."""

    names: Mapping[Any, Any]  # Under which the connectors know each agent
    lineup: Lineup
    history: History | None = None
    is_due: bool = False
    rewards: dict[Any, float] = field(default_factory=dict)  # Since their last turn

    def own(self, by_agent: Mapping[Any, Any] | None) -> dict[Any, Any]:
        return {self.names[a]: value for a, value in (by_agent or {}).items() if a in self.names}


class SplitHistory(History):
    """A history in parts: one for the agents under their own names, and one for each alias."""

    def __init__(self, lineup: Lineup, agents: Any, begin: Begin, observation: Any, info: Any):
        self._begin, self._lineup = begin, lineup
        ours = agents if lineup.mapping else lineup.modules
        self.parts = [_Part({a: a for a in ours if a not in lineup.aliases}, lineup)]
        for agent, alias in lineup.aliases.items():
            self.parts.append(_Part({agent: alias}, Lineup({alias: lineup.modules[agent]})))
        self.observe(Step(observation, info=info))

    def observe(self, step: Step) -> None:
        for number, part in enumerate(self.parts):
            for name, reward in part.own(step.reward).items():
                part.rewards[name] = part.rewards.get(name, 0.0) + reward
            observation = part.own(step.acting)
            part.is_due = bool(observation)
            if not part.is_due:
                continue
            rewards, part.rewards, info = part.rewards, {}, part.own(step.info)
            if part.history is None:
                part.history = self._begin(observation, info, number, part.lineup)
            else:
                part.history.observe(Step(observation, rewards, info=info))

    def module_for(self, agent: Any) -> str:
        first = self.parts[0].history
        if first and agent not in self._lineup.modules:  # Its episode has drawn the seat.
            return first.module_for(agent)
        return self._lineup(agent, None)


def act_in_parts(
    histories: Sequence[Any], act: Callable[[list[History]], list[Any]]
) -> list[dict[Any, Any]]:
    """The actions by agent for each `SplitHistory`, from one `act` of the parts that are due."""
    due = [(row, part) for row, each in enumerate(histories) for part in each.parts if part.is_due]
    chosen = act([part.history for _, part in due if part.history]) if due else []
    actions: list[dict[Any, Any]] = [{} for _ in histories]
    for (row, part), by_name in zip(due, chosen, strict=True):
        actions[row] |= {a: by_name[name] for a, name in part.names.items() if name in by_name}
    return actions


class LatestStep(History):
    """A history that keeps only what a runner reads."""

    done = remembers = False
    reward: Any = 0.0
    state: list[Any] | None = None

    def __init__(self, observation: Any) -> None:
        self.observation = observation

    def observe(self, step: Step) -> None:
        self.observation, self.reward = step.observation, step.reward
        self.done = bool(step.terminated or step.truncated)


class LatestTurn(History):
    """A `LatestStep` for each agent of a lineup. Each collects rewards until its next turn."""

    def __init__(self, lineup: Lineup, observation: Any, id_: str | None, remembers: bool) -> None:
        self.lineup, self.remembers = lineup, remembers
        self._modules: dict[Any, str] = dict(lineup.modules)
        self._episode = lineup.mapping and LazyEpisode(id_ or uuid.uuid4().hex, lineup.mapping)
        self.steps: dict[Any, LatestStep] = {}
        self.observe(Step(observation))

    def observe(self, step: Step) -> None:
        if self.remembers and step.reward:
            for agent, reward in step.reward.items():
                if agent in self.steps:
                    self.steps[agent].reward += reward
        self.due = []
        for agent, observation in step.acting.items():
            if agent in self.steps:
                self.steps[agent].observation = observation
            elif self.lineup.mapping or agent in self._modules:
                self.steps[agent] = LatestStep(observation)
            else:
                continue
            self.due.append(agent)

    def module_for(self, agent: Any) -> str:
        if agent not in self._modules:
            self._modules[agent] = self.lineup(agent, self._episode)
        return self._modules[agent]


def act_alone(runner: Runner, steps: Sequence[Any], explore: bool) -> list[Any]:
    """The action for each `LatestStep`, whose state moves on."""
    signature = runner.signature
    inputs = signature.observation.stack([step.observation for step in steps])
    if signature.reward:
        inputs.append(np.array([step.reward for step in steps], signature.reward.dtype))
    for index, array in enumerate(signature.state):
        first = array.zeros(1)[0]
        inputs.append(np.array([step.state[index] if step.state else first for step in steps]))
    outputs = runner.run(inputs, explore)
    if signature.state:
        for step, *state in zip(steps, *outputs[-len(signature.state) :], strict=True):
            step.state, step.reward = state, 0.0
    return signature.action.rows(outputs)


def act_in_turns(compiler: Compiler, turns: Sequence[Any], explore: bool) -> list[dict[Any, Any]]:
    """The actions by agent for each `LatestTurn`, with one pass for the agents that are alike."""
    groups: dict[tuple[str, Any], list[tuple[int, Any]]] = {}
    for row, turn in enumerate(turns):
        for agent in turn.due:
            key = turn.module_for(agent), compiler.like(turn.lineup.aliases.get(agent, agent))
            groups.setdefault(key, []).append((row, agent))
    actions: list[dict[Any, Any]] = [{} for _ in turns]
    for key, members in groups.items():
        steps = [turns[row].steps[agent] for row, agent in members]
        chosen = act_alone(compiler.runner(*key), steps, explore)
        for (row, agent), action in zip(members, chosen, strict=True):
            actions[row][agent] = action
    return actions
