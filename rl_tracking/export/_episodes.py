"""Episodes for the check: what each agent saw and did, in the env or on sampled observations."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rl_tracking.policy import Inference, Step
from rl_tracking.rllib import copied
from rl_tracking.runtime import assemble, leaves

_SAMPLED_STEPS = 50
_WIDEST_RANGE = 1e6  # Envs write "unbounded" as the largest float.


class Turn(NamedTuple):
    """What an agent saw, what it earned since its last turn, and what the policy chose."""

    agent: Any
    observation: Any
    reward: float
    action: Any


class Turns:
    """Listens to an env, and passes on the turns of each step. A single agent's id is None."""

    def __init__(
        self, is_multi_agent: bool, begin: Callable[[], None], take: Callable[[list[Turn]], None]
    ) -> None:
        self._is_multi_agent, self._begin, self._take = is_multi_agent, begin, take

    def _by_agent(self, value: Any) -> Mapping[Any, Any]:
        by_agent: Mapping[Any, Any] = value if self._is_multi_agent else {None: value}
        return by_agent

    def began(self, slot: int, seed: int, observation: Any) -> None:
        self._seen = self._by_agent(copied(observation))
        self._earned: dict[Any, float] = defaultdict(float)
        self._begin()

    def stepped(self, action: Any, step: Step) -> None:
        chosen = self._by_agent(action)
        self._take([Turn(a, self._seen[a], self._earned.pop(a, 0.0), chosen[a]) for a in chosen])
        self._seen = self._by_agent(copied(step.observation))
        for agent, reward in self._by_agent(step.reward).items():
            self._earned[agent] += float(reward)


def sampled_env(inference: Inference) -> Any:
    return (_SampledGame if inference.multi_agent else _SampledEnv)(inference)


class _SampledEnv:
    """Stands in for an env, with random observations and rewards."""

    def __init__(self, inference: Inference) -> None:
        self._space, self.action_space = inference.observation_space, inference.action_space
        self._agents = list(self._space) if inference.multi_agent else None

    def reset(self, seed: int) -> tuple[Any, Mapping[Any, Any]]:
        self._chance, self._steps = np.random.default_rng(seed), 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, ...]:
        self._steps += 1
        is_over = self._steps == _SAMPLED_STEPS
        if self._agents is None:
            return self._observe(), self._chance.normal(), is_over, False, {}
        rewards = {agent: self._chance.normal() for agent in self._agents}
        return self._observe(), rewards, {"__all__": is_over}, {"__all__": False}, {}

    def _observe(self) -> Any:
        return assemble(self._space, (self._draw(leaf) for _, leaf in leaves(self._space)))

    def _draw(self, leaf: Any) -> Any:
        if not (isinstance(leaf, spaces.Box) and leaf.dtype.kind == "f"):
            own = deepcopy(leaf)  # The policy's space has a generator that may be the user's.
            own.seed(int(self._chance.integers(2**31)))
            return own.sample()
        low, high = leaf.low.astype(float), leaf.high.astype(float)
        is_narrow = high - low < _WIDEST_RANGE
        within = self._chance.uniform(np.where(is_narrow, low, 0), np.where(is_narrow, high, 1))
        anywhere = self._chance.normal(size=leaf.shape) * 10 ** self._chance.uniform(-1, 1)
        values = np.where(is_narrow, within, anywhere)
        if self._chance.random() < 0.5:  # Masks and flags are whole numbers.
            values = values.round()
        return np.asarray(values.clip(low, high), leaf.dtype)


class _SampledGame(_SampledEnv, MultiAgentEnv):
    """The same for several agents."""
