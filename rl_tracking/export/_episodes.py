"""Episodes for the check: played in the env, or made of sampled observations."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rl_tracking.policy import Policy, Step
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


def play(policy: Policy, env: Any, seed: int) -> Iterator[list[Turn]]:
    """The turns of each step of one episode. A single agent's id is None."""
    observation, info = env.reset(seed=seed)
    step, state = Step(observation, None, {}, {}, info), None
    earned: dict[Any, float] = defaultdict(float)
    playing = set(observation) if policy.is_multi_agent else set()
    while True:
        seen = step.acting if policy.is_multi_agent else step.observation
        action, state = policy.predict(seen, state, reward=step.reward, info=step.info)
        chosen = action if policy.is_multi_agent else {None: action}
        seen = seen if policy.is_multi_agent else {None: seen}
        yield [Turn(agent, seen[agent], earned.pop(agent, 0.0), chosen[agent]) for agent in chosen]
        step = Step(*env.step(copied(action)))
        if policy.is_multi_agent:
            ended = step.ended
            playing = (playing | step.observation.keys()) - ended
            if "__all__" in ended or not playing:
                return
        elif step.terminated or step.truncated:
            return
        for agent, reward in (
            step.reward.items() if policy.is_multi_agent else [(None, step.reward)]
        ):
            earned[agent] += float(reward)


class SampledEnv:
    """Stands in for an env, with random observations and rewards."""

    def __init__(self, policy: Policy) -> None:
        self._space = policy.observation_space
        self._agents = list(self._space) if policy.is_multi_agent else None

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
