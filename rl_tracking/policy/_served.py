"""A policy for a server: each row's state comes and goes as JSON data, and none is kept here.

A row's state is a dict:

    policy    a number that stands for the weights
    arrays    what one agent remembers on the fast path
    agents    for several: each one's arrays, and its reward since its last turn
    seats     for several: the number of each one's module
    steps     off the fast path: all that the episode has been given, which is then played again
    seed      with `steps`, so that sampled actions come out as they did
"""

import random
import threading
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces

from rl_tracking.errors import ArgumentError
from rl_tracking.policy._history import LatestStep
from rl_tracking.policy._memory import StateNeeded
from rl_tracking.policy._policy import Policy, require_no_nan, spaces_of
from rl_tracking.policy._seating import Lineup, blank_episode, episode_id, own_randomness
from rl_tracking.policy._step import Step
from rl_tracking.runtime import (
    EMPTY_BATCH,
    arrays_from_plain,
    assemble,
    checked,
    follow,
    leaves,
    per_row,
    plain,
    reading_state,
    rewards_per_row,
)

_NOT_DRAWN = -1  # A seat for which the mapping needs the episode
_chance = random.SystemRandom()
GLOBAL_GENERATORS = threading.RLock()  # A replay seeds them, so nothing else may draw meanwhile.


class _Row(NamedTuple):
    number: int
    observation: Any
    reward: Any
    info: Any
    state: Any  # None begins an episode.


class ServedPolicy:
    """Acts for rows that may each come from another client."""

    def __init__(self, policy: Policy) -> None:
        self.policy, self.observations = policy, policy.observation_space
        self._inference = policy._inference  # noqa: SLF001
        self._lineup = policy._lineup  # noqa: SLF001
        self._guard = policy._guard  # noqa: SLF001
        self._is_drawn_early = True
        if self._lineup:
            self._seating = self._inference.seating
            self._is_drawn_early = self._seating.is_known_early(self._lineup.mapping)
        self._is_compiled = self._inference.is_fast and self._is_drawn_early

    @property
    def has_memory(self) -> bool:
        """As far as is known by now. A connector may look back only after a rare observation."""
        return self._guard.uses_the_past

    @property
    def spaces(self) -> dict[str, Any]:
        """What its clients rely on."""
        return {"observation": self.policy.observation_space, "action": self.policy.action_space}

    def rows(self, obs: Any) -> tuple[list[Any], bool]:
        """The observations in what `predict` takes, and whether it is a batch."""
        return self.policy._split(obs)  # noqa: SLF001

    def act(
        self,
        observations: list[Any],
        *,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        reward: Any = None,
        info: Any = None,
    ) -> tuple[list[Any], list[Any] | None]:
        """As `Policy.predict`, with a list entry for each row. No memory gives no state."""
        count = len(observations)
        if not count:
            raise ArgumentError(EMPTY_BATCH)
        starts = per_row("episode_start", episode_start, count)
        if not all(each is None or isinstance(each, bool | np.bool_) for each in starts):
            raise ArgumentError(
                "episode_start must be true or false, or one of those for each row."
            )
        # A connector may look back only after a rare observation. Its clients ask for a state.
        has_memory = self._guard.has_memory or (self._guard.is_watched and isinstance(state, list))
        states = _states(state, starts) if has_memory else [None] * count
        rewards = rewards_per_row(reward, count, self.policy.is_multi_agent)
        infos = per_row("info", info, count)
        rows = [
            _Row(n, self._observation(each, n), self._by_agent(rewards[n]), infos[n], states[n])
            for n, each in enumerate(observations)
        ]
        for row in rows:
            with reading_state(row.number):
                if row.state and row.state["policy"] != self._inference.weights_id:
                    raise ArgumentError("It is from another model.")
            self._guard.lacks(row.state is None, row.reward, row.info)

        explore = not deterministic
        if not has_memory:
            actions = self._act_without_state(rows, starts, explore)
            require_no_nan(actions)
            return actions, None
        if self._is_compiled:
            histories = [self._recall(row) for row in rows]
            actions = self._inference.act(histories, explore)
            after = [self._plain_state(history) for history in histories]
        else:
            with GLOBAL_GENERATORS, own_randomness():
                played = [self._replay(row, explore) for row in rows]
            actions, after = [action for action, _ in played], [each for _, each in played]
        require_no_nan(actions)
        return actions, [{"policy": self._inference.weights_id} | each for each in after]

    def _act_without_state(self, rows: list[_Row], starts: list[Any], explore: bool) -> list[Any]:
        begun = [self._begin(row.observation, row.info, self._lineup) for row in rows]
        try:
            for history, row, start in zip(begun, rows, starts, strict=True):
                history.lacks = self._guard.lacks(True, None, row.info, has_past=bool(start))
            return self._guard.act(begun, explore)
        except StateNeeded:
            raise StateNeeded(
                "A connector has used the past, so this policy has memory. Begin each episode "
                "with episode_start=true and a state of null for each row."
            ) from None

    def _observation(self, given: Any, row: int) -> Any:
        space = self.policy.observation_space
        if self._lineup:
            given = self._by_agent(given)
            space = spaces_of(space, given)
        observation = checked(space, given, "observation", row)
        parts = (_typed(leaf, follow(observation, route)) for route, leaf in leaves(space))
        return assemble(space, parts)

    def _by_agent(self, values: Any) -> Any:
        """JSON has made each agent's id a text."""
        if not (self._lineup and isinstance(values, Mapping)):
            return values
        agents = {str(agent): agent for agent in self._seating.spaces}
        return {agents.get(str(name), name): value for name, value in values.items()}

    def _info(self, given: Any) -> Any:
        return self._by_agent(_with_arrays(given))

    def _begin(self, observation: Any, info: Any, lineup: Any, id_: str | None = None) -> Any:
        return self._inference.begin(observation, self._info(info), id_, lineup=lineup)

    def _lineup_of(self, row: _Row) -> Lineup | None:
        """The episode's seats. All are drawn at once, as `hash(episode.id_)` differs by process."""
        ours = self._lineup
        if ours is None:
            return None
        if row.state is None:
            if not (ours.mapping and self._is_drawn_early):
                return ours
            episode = blank_episode(uuid.uuid4(), ours.mapping)
            modules = {agent: ours(agent, episode) for agent in self._seating.spaces}
        else:
            names = dict(enumerate(sorted(self._seating.modules)))
            with reading_state(row.number):
                seats = zip(self._seating.spaces, row.state["seats"], strict=True)
                modules = {agent: names[seat] for agent, seat in seats if seat != _NOT_DRAWN}
            for agent, module in ours.modules.items():
                if modules.get(agent) != module:
                    raise ArgumentError(
                        f"The episode in row {row.number} began with module={modules.get(agent)!r} "
                        f"for {agent!r}. Pass the same module on each of its steps."
                    )
        return replace(ours, modules=modules)

    def _seats(self, lineup: Lineup) -> list[int]:
        numbers = {name: number for number, name in enumerate(sorted(self._seating.modules))}
        chosen = {agent: numbers[module] for agent, module in lineup.modules.items()}
        return [chosen.get(agent, _NOT_DRAWN) for agent in self._seating.spaces]

    def _recall(self, row: _Row) -> Any:
        """A history of the fast path, at the row's observation."""
        lineup, compiler = self._lineup_of(row), self._inference.compiler
        if row.state is None:
            return self._begin(row.observation, None, lineup)
        history = self._begin({}, None, lineup)
        with reading_state(row.number):
            if lineup is None:
                kinds = compiler.runner().signature.state
                history.state = arrays_from_plain(kinds, row.state["arrays"])
            else:
                for agent, own in self._by_agent(row.state["agents"]).items():
                    runner = compiler.runner(
                        lineup.modules[agent], lineup.aliases.get(agent, agent)
                    )
                    step = history.steps[agent] = LatestStep(None)
                    step.state = arrays_from_plain(runner.signature.state, own["arrays"])
                    step.reward = rewards_per_row(own["reward"], 1)[0] or 0.0
        reward = row.reward if lineup else row.reward or 0.0
        history.observe(Step(row.observation, reward))
        return history

    def _plain_state(self, history: Any) -> dict[str, Any]:
        if self._lineup is None:
            return {"arrays": plain(history.state or [])}
        agents = {
            str(agent): {"arrays": plain(step.state or []), "reward": step.reward}
            for agent, step in history.steps.items()
        }
        return {"seats": self._seats(history.lineup), "agents": agents}

    def _replay(self, row: _Row, explore: bool) -> tuple[Any, dict[str, Any]]:
        """Only the connectors know what they keep, and where. So they get the episode again."""
        lineup, seed, past = self._lineup_of(row), _chance.getrandbits(31), []
        if row.state is not None:
            with reading_state(row.number):
                seed = int(row.state["seed"])
                if not 0 <= seed < 2**31:
                    raise ArgumentError("Its seed is out of range.")
                past = [self._step_from_plain(each, row.number) for each in row.state["steps"]]
        steps = [*past, (Step(row.observation, row.reward, info=row.info), explore)]
        state = {"seed": seed, "steps": [self._plain_step(*each) for each in steps]}
        if lineup:
            state["seats"] = self._seats(lineup)

        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        first = steps[0][0]
        id_ = None if self._is_drawn_early else episode_id(seed)
        history = self._begin(first.observation, first.info, lineup, id_)
        for step, samples in steps:
            if step is not first:
                history.observe(step._replace(info=self._info(step.info)))
            history.lacks |= self._guard.lacks(step is first, step.reward, step.info)
            (action,) = self._guard.act([history], samples)
        return action, state

    def _plain_step(self, step: Step, explore: bool) -> dict[str, Any]:
        space = self.policy.observation_space
        parts = {
            str(number): follow(step.observation, route)
            for number, (route, _) in enumerate(leaves(space))
            if not self._lineup or route[0] in step.observation
        }
        found = {"parts": parts, "reward": step.reward, "info": step.info, "sampled": int(explore)}
        return {name: plain(value) for name, value in found.items() if value is not None}

    def _step_from_plain(self, given: Any, row: int) -> tuple[Step, bool]:
        space, parts = self.policy.observation_space, given["parts"]
        routes = {str(number): route for number, (route, _) in enumerate(leaves(space))}
        observation = assemble(space, (parts.get(number) for number in routes))
        if self._lineup:
            observation = {routes[number][0]: observation[routes[number][0]] for number in parts}
        (reward,) = rewards_per_row([given.get("reward")], 1, self.policy.is_multi_agent)
        seen = self._observation(observation, row)
        step = Step(seen, self._by_agent(reward), info=given.get("info"))
        return step, bool(given["sampled"])


def _states(state: Any, starts: list[Any]) -> list[Any]:
    count = len(starts)
    states = [None] * count if state is None or all(starts) else state
    if not isinstance(states, list) or len(states) != count:
        raise ArgumentError(
            f"state must be a list with an entry for each of the {count} row(s), as in a reply."
        )
    for row in range(count):
        if not (starts[row] or states[row]):
            raise StateNeeded(
                f"This policy has memory, and row {row} has neither episode_start=true nor "
                "the state from its last reply."
            )
    return [None if start else each for start, each in zip(starts, states, strict=True)]


def _with_arrays(info: Any) -> Any:
    """JSON has made lists of an env's arrays, and `==` or `*` would silently mean another thing."""
    if isinstance(info, Mapping):
        return {key: _with_arrays(value) for key, value in info.items()}
    if isinstance(info, list) and info:
        with suppress(ValueError):  # Its rows differ in length.
            array = np.array(info)
            if array.dtype.kind in "biuf":
                return array
    return info


def _typed(space: Any, value: Any) -> Any:
    """A value of a space that is no array, in its own types. JSON has made lists of them."""
    if isinstance(space, spaces.Sequence) and not space.stack:
        return tuple(checked(space.feature_space, each, "item of a Sequence") for each in value)
    if isinstance(space, spaces.Sequence) and space.feature_space.shape is not None:
        items = [checked(space.feature_space, each, "item of a Sequence") for each in value]
        return np.array(items, space.feature_space.dtype).reshape(-1, *space.feature_space.shape)
    if isinstance(space, spaces.Graph):
        dtypes = space.node_space.dtype, getattr(space.edge_space, "dtype", None), np.int32
        parts = zip(value, dtypes, strict=True)
        return spaces.GraphInstance(*(v if v is None else np.array(v, d) for v, d in parts))
    if isinstance(space, spaces.OneOf):
        index, inner = value
        return index, checked(space.spaces[index], inner, "value of a OneOf")
    return value
