"""Episodes for the check: what each agent saw and did, in the env or on sampled observations."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rl_tracking.policy import Inference, Step, sampled
from rl_tracking.rllib import copied

_SAMPLED_STEPS = 50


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
        return sampled(self._space, self._chance)


class _SampledGame(_SampledEnv, MultiAgentEnv):
    """The same for several agents."""
