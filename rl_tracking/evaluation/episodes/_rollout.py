"""The one loop that plays episodes: side by side, with one forward pass for a step of them all.

RLlib's own stepping is several times slower, and drops episodes that are still running.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol, TypeVar

from gymnasium import spaces

from rl_tracking.errors import ArgumentError
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation.episodes._env_groups import Envs, core_of, mark_of
from rl_tracking.evaluation.episodes._episode import Episode
from rl_tracking.evaluation.episodes._rules import Actor, Rule, chance_for
from rl_tracking.policy import History, Inference, Step
from rl_tracking.rllib import copied, info_key_of, info_names
from rl_tracking.runtime import conform, leaves


class Playable(Protocol):
    """An episode that is being played."""

    over: bool

    def observe(self, step: Step) -> None: ...

    def result(self) -> Episode: ...


AnyPlayable = TypeVar("AnyPlayable", bound=Playable)


def play_side_by_side(
    envs: Envs,
    seeds: Mapping[int, int],
    begin: Mapping[int, Callable[[Any, Any], AnyPlayable]],
    choose: Callable[[list[AnyPlayable]], list[Any]],
) -> list[Episode]:
    """Play an episode in each of some slots, which `begin(observation, info)` starts."""
    firsts = zip(seeds, envs.reset(seeds), strict=True)
    games = {slot: begin[slot](*first) for slot, first in firsts}
    slots, playing = list(games), list(games.values())
    while playing:
        actions = dict(zip(slots, choose(playing), strict=True))
        has_ended = False
        for game, step in zip(playing, envs.step(actions), strict=True):
            game.observe(step)
            has_ended |= game.over
        if has_ended:
            slots = [slot for slot in slots if not games[slot].over]
            playing = [games[slot] for slot in slots]
    return [game.result() for game in games.values()]


def play_alone(
    inference: Inference,
    envs: Envs,
    seeds: Mapping[int, int],
    options: EvaluationOptions,
    rule: Rule | None = None,
) -> list[Episode]:
    """Play a single-agent episode in each of some slots. A `rule` acts in place of the module."""

    def choose(playing: list[_SingleAgentGame]) -> list[Any]:
        if rule:
            actions = [each.ask_its_rule() for each in playing]
        else:
            actions = inference.act([each.history for each in playing], not options.deterministic)
        return [each.for_the_env(action) for each, action in zip(playing, actions, strict=True)]

    def beginning(seed: int) -> Callable[[Any, Any], _SingleAgentGame]:
        space = inference.action_space if envs.action_space is None else envs.action_space
        actor = rule.actor(space, chance_for(seed)) if rule else None
        return partial(_SingleAgentGame, inference, seed, options, actor)

    return play_side_by_side(envs, seeds, {slot: beginning(seeds[slot]) for slot in seeds}, choose)


def infos_in(options: EvaluationOptions, record: History | None) -> list[str]:
    """The keys of a whole episode's infos, if a metric is read from them."""
    reads_infos = any(map(info_key_of, (options.episode_metrics or {}).values()))
    return info_names(record.episode) if record and reads_infos else []


def measure(options: EvaluationOptions, record: History | None) -> dict[str, float]:
    """The user's metrics of a whole episode."""
    metrics = {}
    for name, function in (options.episode_metrics or {}).items():
        try:
            value = function(record and record.episode)
            metrics[name] = math.nan if value is None else float(value)
        except Exception as error:
            raise ArgumentError(f"episode_metrics[{name!r}] failed: {error!r}") from error
    return metrics


class _SingleAgentGame:
    """One single-agent episode that is being played."""

    def __init__(
        self,
        inference: Inference,
        seed: int,
        options: EvaluationOptions,
        actor: Actor | None,
        observation: Any,
        info: Any,
    ) -> None:
        self.over = False
        self._space, self._seed, self._options = inference.observation_space, seed, options
        self._total, self._length, self._capped = 0.0, 0, False
        self._mark, self._actor = mark_of(observation), actor
        self._latest = copied((observation, info)) if actor else ()
        name, has_metrics = f"seed{seed}", bool(options.episode_metrics)
        self.history = inference.begin(self._conform(observation), copied(info), name, has_metrics)
        # An env may change its action in place, and write each step into the same arrays and dicts.
        self._keeps_steps = self.history.remembers
        # As in training, metrics see what the env gave and took, not what connectors made of it.
        self._record = None
        if has_metrics:
            self._record = inference.record(self._conform(observation), copied(info), name)

    def ask_its_rule(self) -> Any:
        assert self._actor
        return self._actor(*self._latest)

    def for_the_env(self, action: Any) -> Any:
        if self._record is not None:
            self._record.choose(action, self.history.outputs)
        return copied(action) if self._keeps_steps else action

    def observe(self, step: Step) -> None:
        observation, reward, terminated, truncated, info = step
        reward = float(reward)
        self._length += 1
        self._total += reward
        if self._actor:  # It sees what the env gave, as in the user's own loop.
            self._latest = copied((observation, info))
        else:
            own, kept = self._conform(observation), copied(info) if self._keeps_steps else info
            self.history.observe(Step(own, reward, terminated, truncated, kept))
        if self._record is not None:
            own = self._conform(observation)
            self._record.observe(Step(own, reward, terminated, truncated, copied(info)))
        if terminated or truncated or self._length >= self._options.max_episode_steps:
            self.over, self._capped = True, not (terminated or truncated)
            self._mark = mark_of((self._mark, observation))

    def result(self) -> Episode:
        facts = self._seed, self._total, self._length, self._capped, self._mark
        metrics, infos = measure(self._options, self._record), infos_in(self._options, self._record)
        return Episode(*facts, {}, metrics, infos=infos)

    def _conform(self, observation: Any) -> Any:
        return conform(self._space, observation)


def require_fit(inference: Inference, envs: Envs) -> None:
    """Refuse an env that a single-agent checkpoint cannot play."""
    if hasattr(core_of(envs.first), "possible_agents"):
        raise ArgumentError("The env is multi-agent, and this checkpoint is single-agent.")
    taken, given = envs.action_space, inference.action_space
    if _shapes_and_choices(taken) != _shapes_and_choices(given):
        raise ArgumentError(
            f"The env takes actions in {taken}, and this checkpoint gives them in {given}."
        )


def _shapes_and_choices(space: Any) -> list[Any]:
    """A space's shapes and numbers of choices. Its bounds may differ between maps."""
    return [
        (route, leaf.shape, leaf.n if isinstance(leaf, spaces.Discrete) else None)
        for route, leaf in leaves(space)
    ]
