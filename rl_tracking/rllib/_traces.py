"""One episode as the env played it, from reset to end, however RLlib cuts it into chunks."""

from collections import defaultdict
from copy import deepcopy
from typing import Any

import numpy as np
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.spaces.space_utils import unbatch

from rl_tracking.rllib._copies import copied
from rl_tracking.rllib._infos import InfoTotals
from rl_tracking.rllib._observations import ObservationLog
from rl_tracking.rllib._options import MetricOptions

SOLE_AGENT = None


class Trace:
    """One env's open episode. It reads its own row of the vector env's batches."""

    def __init__(self, first_chunk: Any, row: int, options: MetricOptions, reset: Any) -> None:
        self.first_chunk = first_chunk
        self.length = 0
        self.returns: dict[Any, float] = defaultdict(float)
        self.turns: dict[Any, int] = defaultdict(int)
        self.actions: dict[Any, list[Any]] = defaultdict(list)
        self.infos = InfoTotals(options.reductions)
        self._row = row
        self._options = options
        self._steps: list[Any] = []
        self._observations = ObservationLog()
        if options.episode_metrics:
            self._observations.append(self._by_agent(reset[0]))
            self._first_info = self._info(reset[-1])

    @staticmethod
    def snapshot(actions: Any) -> Any:
        """A copy of the actions by row, since an env may change what it is given."""
        raise NotImplementedError

    def add(self, actions: Any, stepped: Any) -> None:
        raise NotImplementedError

    def whole_episode(self, last_chunk: Any) -> Any:
        raise NotImplementedError

    def share_observations(self, chunk: Any) -> None:
        """Drop the copies that RLlib's chunk holds too, once that has the last step."""
        self._observations.share(getattr(chunk, "agent_episodes", None) or {SOLE_AGENT: chunk})

    def _by_agent(self, observations: Any) -> dict[Any, Any]:
        """Copies of this row's observations."""
        raise NotImplementedError

    def _info(self, infos: Any) -> Any:
        raise NotImplementedError

    def _keep_step(self, action: Any, stepped: Any) -> None:
        observations, *outcomes, infos = stepped
        rows = (copied(outcome[self._row]) for outcome in outcomes)
        self._observations.append(self._by_agent(observations))
        self._steps.append((action, *rows, self._info(infos)))


class SingleAgentTrace(Trace):
    """The trace of an env with one agent."""

    @staticmethod
    def snapshot(actions: Any) -> Any:
        return actions.copy() if isinstance(actions, np.ndarray) else unbatch(deepcopy(actions))

    def add(self, actions: Any, stepped: Any) -> None:
        row, options = self._row, self._options
        self.length += 1
        self.returns[SOLE_AGENT] += float(stepped[1][row])
        if options.actions:
            self.actions[SOLE_AGENT].append(actions[row])
        if options.info_keys:
            self.infos.add(SOLE_AGENT, stepped[4][row])
        if options.episode_metrics:
            self._keep_step(actions[row], stepped)

    def whole_episode(self, last_chunk: Any) -> Any:
        actions, rewards, _, _, infos = zip(*self._steps, strict=True)
        episode = SingleAgentEpisode(
            id_=last_chunk.id_,
            observations=[step[SOLE_AGENT] for step in self._observations.read()],
            infos=[self._first_info, *infos],
            actions=list(actions),
            action_space=last_chunk.action_space,
            rewards=list(rewards),
            terminated=bool(last_chunk.is_terminated),
            truncated=bool(last_chunk.is_truncated),
            len_lookback_buffer=0,
        )
        episode.custom_data.update(last_chunk.custom_data)
        return episode

    def _by_agent(self, observations: Any) -> dict[Any, Any]:
        rows = observations if isinstance(observations, np.ndarray) else unbatch(observations)
        return {SOLE_AGENT: deepcopy(rows[self._row])}

    def _info(self, infos: Any) -> Any:
        return copied(infos[self._row])


class MultiAgentTrace(Trace):
    """The trace of an env whose values are dicts by agent."""

    @staticmethod
    def snapshot(actions: Any) -> Any:
        return [{agent: copied(action) for agent, action in row.items()} for row in actions]

    def add(self, actions: Any, stepped: Any) -> None:
        row, options = self._row, self._options
        self.length += 1
        for agent, reward in stepped[1][row].items():
            if reward:  # Some envs pay 0 to agents that are not in the episode.
                self.returns[agent] += float(reward)
        for agent, action in actions[row].items():
            self.turns[agent] += 1
            if options.actions:
                self.actions[agent].append(action)
        if options.info_keys:
            for agent, info in stepped[4][row].items():
                self.infos.add(agent, info)
        if options.episode_metrics:
            self._keep_step(actions[row], stepped)

    def whole_episode(self, last_chunk: Any) -> Any:
        episode = MultiAgentEpisode(
            id_=last_chunk.id_,
            action_space=last_chunk.action_space,
            agent_to_module_mapping_fn=lambda agent, _: last_chunk.module_for(agent),
        )
        first, *later = self._observations.read()
        episode.add_env_reset(observations=first, infos=self._first_info)
        for observations, step in zip(later, self._steps, strict=True):
            actions, rewards, ends, cuts, infos = step
            episode.add_env_step(
                observations, actions, rewards, infos, terminateds=ends, truncateds=cuts
            )
        episode.custom_data.update(last_chunk.custom_data)
        return episode

    def _by_agent(self, observations: Any) -> dict[Any, Any]:
        return {agent: copied(value) for agent, value in observations[self._row].items()}

    def _info(self, infos: Any) -> Any:
        return copied(infos[self._row] or {})
