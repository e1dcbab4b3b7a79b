"""One episode so far, kept as RLlib's connectors expect to find it."""

from collections import defaultdict
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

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
