"""Acting without RLlib's episodes, through the compiled policy.

Connectors move data about episode by episode, which takes longer than the network and a small env
together. Here the same steps run on the whole batch, to the same result.
"""

import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from rl_tracking.policy._compiled import Runner
from rl_tracking.policy._compiler import Compiler
from rl_tracking.policy._history import History
from rl_tracking.policy._seating import LazyEpisode, Lineup
from rl_tracking.policy._step import Step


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
        self.observe(Step(observation, None, None, None, None))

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
