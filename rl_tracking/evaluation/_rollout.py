"""Play a batch of episodes side by side, with one forward pass for each step of them all."""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rl_tracking.errors import ArgumentError
from rl_tracking.evaluation._episode import Episode
from rl_tracking.evaluation._options import Rules
from rl_tracking.policy import Inference, Step, conform, leaves
from rl_tracking.rllib import copied


def play_episodes(
    inference: Inference,
    make_env: Callable[[], Any],
    seeds: Sequence[int],
    rules: Rules,
    on_step: Callable[[list[Any]], None],
) -> list[Episode]:
    """Play one episode for each seed.

    The result depends on the arguments alone: the envs are new, and every generator is seeded.

    `on_step` gets the envs that are still playing, before each step.
    """
    with ExitStack() as cleanup:
        games: list[_Game] = []
        for seed in seeds:
            on_step([])
            _seed_global_generators(seed)  # For envs that ignore the seed that `reset` is given.
            env = make_env()
            if games and _core(env) is _core(games[0].env):  # A factory that has only one env
                play = partial(play_episodes, inference, make_env, rules=rules, on_step=on_step)
                return [episode for alone in seeds for episode in play([alone])]
            cleanup.callback(getattr(env, "close", lambda: None))
            games.append(
                (_MultiAgentGame if inference.multi_agent else _Game)(inference, env, seed, rules)
            )
        torch.default_generator.manual_seed(seeds[0])

        playing = games
        while playing:
            on_step([game.env for game in playing])
            actions = inference.act([game.history for game in playing], not rules.deterministic)
            for game, action in zip(playing, actions, strict=True):
                game.step(action)
            playing = [game for game in playing if not game.over]
        return [game.result() for game in games]


def _seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _core(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def _as_it_is(value: Any) -> Any:
    return value


class _Game:
    """One episode that is being played."""

    def __init__(self, inference: Inference, env: Any, seed: int, rules: Rules) -> None:
        self.env, self.over = env, False
        self._inference, self._seed, self._rules = inference, seed, rules
        self._total, self._length, self._capped = 0.0, 0, False
        self._by_agent: dict[str, float] = defaultdict(float)
        self._check_fit()
        observation, info = env.reset(seed=seed)
        self.history = inference.begin(
            self._conform(observation), copied(info), f"seed{seed}", bool(rules.episode_metrics)
        )
        self._keeps_steps = inference.remembers or bool(rules.episode_metrics)
        # As in training, metrics see what the env gave and took, not what connectors made of it.
        self._record = None
        if rules.episode_metrics:
            self._record = self.history.twin(self._conform(observation), copied(info))

    def step(self, action: Any) -> None:
        # An env may change its action in place, and write each step into the same arrays and dicts.
        keep = copied if self._keeps_steps else _as_it_is
        observation, reward, *rest = self.env.step(keep(action))
        self._length += 1
        outcome = self._add(reward), *rest
        self.history.observe(Step(self._conform(observation), *keep(outcome)))
        if self._record is not None:
            self._record.choose(action, self.history.outputs)
            self._record.observe(Step(self._conform(observation), *copied(outcome)))
        self._capped = not self.history.done and self._length >= self._rules.max_episode_steps
        self.over = self.history.done or self._capped

    def result(self) -> Episode:
        metrics = {name: self._measure(name) for name in self._rules.episode_metrics}
        return Episode(
            self._seed, self._total, self._length, self._capped, dict(self._by_agent), metrics
        )

    def _measure(self, name: str) -> float:
        assert self._record is not None
        try:
            value = self._rules.episode_metrics[name](self._record.episode)
            return math.nan if value is None else float(value)
        except Exception as error:
            raise ArgumentError(f"episode_metrics[{name!r}] failed: {error!r}") from error

    def _add(self, reward: Any) -> Any:
        """Count a reward, and return it as training would record it."""
        self._total += (value := float(reward))
        return value

    def _conform(self, observation: Any) -> Any:
        return conform(self._inference.observation_space, observation)

    def _check_fit(self) -> None:
        if hasattr(self.env, "possible_agents"):
            raise ArgumentError("The env is multi-agent, and this checkpoint is single-agent.")
        if _outline(self.env.action_space) != _outline(self._inference.action_space):
            raise ArgumentError(
                f"The env takes actions in {self.env.action_space}, and this checkpoint "
                f"gives them in {self._inference.action_space}."
            )


class _MultiAgentGame(_Game):
    """An episode whose observations and rewards are dicts by agent."""

    def _add(self, reward: Any) -> Any:
        for agent, value in reward.items():
            self._by_agent[str(agent)] += float(value)
            self._total += float(value)
        return reward

    def _conform(self, observation: Any) -> Any:
        known = self._inference.observation_space.spaces
        if unknown := observation.keys() - known.keys():
            raise ArgumentError(f"The checkpoint has agents {list(known)}, not {list(unknown)}.")
        return {agent: conform(known[agent], value) for agent, value in observation.items()}

    def _check_fit(self) -> None:
        from ray.rllib.env.multi_agent_env import MultiAgentEnv

        if not isinstance(_core(self.env), MultiAgentEnv):
            raise ArgumentError(
                "This checkpoint is multi-agent, so the env must be a MultiAgentEnv. "
                "RLlib's ParallelPettingZooEnv and PettingZooEnv wrap PettingZoo's."
            )


def _outline(space: Any) -> list[Any]:
    """A space's shapes and numbers of choices. Its bounds may differ between maps."""
    return [
        (route, leaf.shape, leaf.n if isinstance(leaf, spaces.Discrete) else None)
        for route, leaf in leaves(space)
    ]
