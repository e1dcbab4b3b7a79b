"""Measures episodes inside an env runner.

It listens at the env's own `step`, because RLlib's episodes are a poor witness: they come in
chunks that the learner edits, hold actions from before scaling, and drop some rewards that agents
earn out of turn.
"""

import math
import pickle
import traceback
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from copy import deepcopy
from time import perf_counter
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.spaces.space_utils import unbatch

from rl_tracking.rllib._copies import ObservationLog, ObservationsChangedError, copied
from rl_tracking.rllib._options import InfoTotals, MetricOptions, as_number
from rl_tracking.rllib._ray_internals import watch_infos
from rl_tracking.rllib._tally import ActionLayout, Tally
from rl_tracking.rllib._videos import Camera, Frames
from rl_tracking.rllib._vitals import ACTION, OBSERVATION, Path, VitalsMeter
from rl_tracking.scores import two_sides
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.text import listed, root_cause

Alarm = Callable[[dict[str, str]], object]  # Tells the driver what no result may live to carry
SOLE_AGENT = None
# The actions of an episode that does not end are counted at this interval, not kept for ever.
LONG_EPISODE = 10_000
_ATTRIBUTE = "_rl_tracking_recorder"
_TALLY_ATTRIBUTE = "rl_tracking_tally"


class Trace(ABC):
    """One env's open episode, uncut. It reads its own row of the vector env's batches."""

    def __init__(self, first_chunk: Any, row: int, options: MetricOptions, reset: Any) -> None:
        self.first_chunk = first_chunk
        self.length = 0
        self.returns: dict[Any, float] = defaultdict(float)
        self.turns: dict[Any, int] = defaultdict(int)
        self.actions: dict[Any, list[Any]] = defaultdict(list)
        self._row = row
        self._options = options
        self._steps: list[Any] = []
        if options.info_keys:
            self.infos = InfoTotals(options.reductions)
        if options.episode_metrics:
            self._observations = ObservationLog()
            self._observations.append(self._by_agent(reset[0]))
            self._first_info = self._info(reset[-1])

    @staticmethod
    @abstractmethod
    def snapshot(actions: Any, options: MetricOptions) -> Any:
        """A copy of the actions by row, since an env may change what it is given."""

    @abstractmethod
    def add(self, actions: Any, rewards: Any, stepped: Any) -> None: ...

    @abstractmethod
    def whole_episode(self, last_chunk: Any) -> Any: ...

    @abstractmethod
    def _by_agent(self, observations: Any) -> dict[Any, Any]:
        """Copies of this row's observations."""

    def share_observations(self, chunk: Any) -> None:
        """Drop the copies that RLlib's chunk holds too, once that has the last step."""
        self._observations.share(getattr(chunk, "agent_episodes", None) or {SOLE_AGENT: chunk})

    def _info(self, infos: Any) -> Any:
        return copied(infos[self._row] or {})

    def _keep_step(self, action: Any, stepped: Any) -> None:
        observations, *outcomes, infos = stepped
        rows = (copied(outcome[self._row]) for outcome in outcomes)
        self._observations.append(self._by_agent(observations))
        self._steps.append((action, *rows, self._info(infos)))


class SingleAgentTrace(Trace):
    """The trace of an env with one agent."""

    @staticmethod
    def snapshot(actions: Any, options: MetricOptions) -> Any:
        if not isinstance(actions, np.ndarray):
            return unbatch(deepcopy(actions))
        # Python's own numbers are quicker to pick out, but an episode has NumPy's.
        return actions.copy() if actions.ndim > 1 or options.episode_metrics else actions.tolist()

    def add(self, actions: Any, rewards: Any, stepped: Any) -> None:
        row, options = self._row, self._options
        self.length += 1
        self.returns[SOLE_AGENT] += rewards[row]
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


class MultiAgentTrace(Trace):
    """The trace of an env whose values are dicts by agent."""

    @staticmethod
    def snapshot(actions: Any, options: MetricOptions) -> Any:
        return [{agent: copied(action) for agent, action in row.items()} for row in actions]

    def add(self, actions: Any, rewards: Any, stepped: Any) -> None:
        row, options = self._row, self._options
        self.length += 1
        for agent, reward in rewards[row].items():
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


class Recorder:
    """Measures one runner's episodes, and sends their tally along with RLlib's metrics."""

    def __init__(self, runner: Any, options: MetricOptions) -> None:
        self.camera: Camera | None = None
        self.alarm: Alarm = lambda clues: None
        self.notices = Notices(forward=self._send_notice)
        self._options = options
        self._multi_agent = bool(runner.config.is_multi_agent)
        self._trace_type = MultiAgentTrace if self._multi_agent else SingleAgentTrace
        self.shares_observations = bool(options.episode_metrics)
        self._traces: dict[int, Trace] = {}
        self._latest: Any = None  # What the env returned last, from a reset or a step.
        self._tally = Tally()
        self._layouts: list[ActionLayout] = []  # Agents on one module may differ in their spaces.
        self._uncounted: dict[tuple[Path, ActionLayout], list[Any]] = defaultdict(list)
        self._unseen_keys = set(options.reductions)
        self._info_names: set[Any] = set()
        self._meter = VitalsMeter(by_agent=self._multi_agent)
        self._watch_sampling(runner)
        self._send_tallies_with_metrics(runner)
        setattr(runner, _ATTRIBUTE, self)

    def listen_to(self, env: Any) -> None:
        self.forget_open_episodes()
        step, reset, meter = env.step, env.reset, self._meter
        is_discrete = isinstance(getattr(env, "single_action_space", None), Discrete)
        # A vector env casts each info value to the type of its first env's: after a 0, 0.7 is 0.
        own_infos: dict[int, Any] = {}
        if self._options.info_keys or self._options.episode_metrics:
            watch_infos(env, own_infos.__setitem__)

        def recorded_reset(*args: Any, **kwargs: Any) -> Any:
            began = perf_counter()
            self._latest = reset(*args, **kwargs)
            meter.vitals.env_s += perf_counter() - began
            meter.check(OBSERVATION, self._latest[0])
            return self._latest

        def recorded_step(actions: Any) -> Any:
            try:
                sent = self._trace_type.snapshot(actions, self._options)
            except Exception as error:
                self._give_up_episodes(error)
                sent = None
            if not is_discrete:
                meter.check(ACTION, actions)
            own_infos.clear()
            began = perf_counter()
            self._latest = stepped = step(actions)
            try:
                seconds = perf_counter() - began
                rewards = (
                    stepped[1]
                    if self._multi_agent
                    else np.asarray(stepped[1], float).ravel().tolist()
                )
                meter.stepped(stepped[0], rewards, self._traces, seconds)
                seen = stepped
                if own_infos:
                    infos = [info | own_infos.get(row, {}) for row, info in enumerate(stepped[4])]
                    seen = (*stepped[:4], infos)
                # A row without a trace is between episodes: this step only resets it.
                for trace in self._traces.values():
                    trace.add(sent, rewards, seen)
                    if trace.length % LONG_EPISODE == 0:
                        self._queue_actions(trace, trace.first_chunk)
            except Exception as error:
                self._give_up_episodes(error)
            if self.camera:
                self.camera.shoot()
            return stepped

        env.step, env.reset = recorded_step, recorded_reset

    def forget_open_episodes(self) -> None:
        self._traces = {}

    def start(self, episode: Any, row: int) -> None:
        try:  # A guard would cost as much as the work.
            self._traces[row] = self._trace_type(episode, row, self._options, self._latest)
        except Exception as error:
            self._failed("Recording an episode", error)
        if self.camera and row == 0:
            self.camera.start()

    def step(self, episode: Any, row: int) -> None:
        if row in self._traces:
            try:
                self._traces[row].share_observations(episode)
            except Exception:  # The trace still has its copies.
                self.shares_observations = False

    def end(self, episode: Any, row: int) -> None:
        if self.camera and row == 0:
            self.camera.stop()
        self._tally.ended += 1
        trace = self._traces.pop(row, None)
        if trace is None:
            return
        try:
            self._tally.episodes.append((sum(trace.returns.values(), 0.0), trace.length))
            if self._multi_agent:
                self._add_agents(trace, episode)
            self._queue_actions(trace, episode)
            if self._options.info_keys:
                self._add_infos(trace.infos)
            if self._options.episode_metrics:
                self._add_episode_metrics(trace, episode)
        except Exception as error:
            self._failed("Recording an episode", error)

    def _add_episode_metrics(self, trace: Trace, episode: Any) -> None:
        try:
            whole = trace.whole_episode(episode)
        except ObservationsChangedError:
            self.shares_observations = False
            raise
        for name, function in self._options.episode_metrics.items():
            with self.notices.guard(f"The episode metric {name!r}"):
                self._add_custom(name, function(whole))

    def _add_agents(self, trace: Trace, episode: Any) -> None:
        agents = sorted({**trace.turns, **trace.returns}.keys() - {"__all__"}, key=str)
        modules = {agent: str(episode.module_for(agent)) for agent in agents}
        for agent, module in modules.items():
            outcome = trace.returns.get(agent, 0.0), trace.turns.get(agent, 0)
            self._tally.agents[str(agent), isinstance(agent, str)].append(outcome)
            self._tally.modules[module].append(outcome)
        sides = two_sides(trace.returns, modules)
        if sides:
            self._tally.games.append(sides)

    def _add_infos(self, infos: InfoTotals) -> None:
        self._unseen_keys -= infos.names
        if self._unseen_keys:
            self._info_names |= infos.names
        for key, error in infos.errors.items():
            self._failed(f"Reading the info key {key!r} as a number", error)
        for name, (key, reduction) in self._options.info_metrics.items():
            self._add_custom(name, infos.value(key, reduction))
            self._tally.reports[key] = max(self._tally.reports[key], infos.most_reports(key))

    def _add_custom(self, name: str, value: Any) -> None:
        number = as_number(value)
        if not math.isnan(number):
            self._tally.custom[name].append(number)

    def _queue_actions(self, trace: Trace, episode: Any) -> None:
        for agent, actions in trace.actions.items():
            path = (str(episode.module_for(agent)),) if self._multi_agent else ()
            space = episode.action_space.get(agent) if path else episode.action_space
            self._uncounted[path, self._layout_of(space)] += actions
        trace.actions.clear()

    def _layout_of(self, space: Any) -> ActionLayout:
        for layout in self._layouts:
            if layout.space is space or layout.space == space:
                return layout
        layout = ActionLayout(space)
        self._layouts.append(layout)
        for problem in layout.problems:
            self.notices.warn(problem)
        return layout

    def _take_tally(self) -> Tally | None:
        uncounted, self._uncounted = self._uncounted, defaultdict(list)
        for (path, layout), actions in uncounted.items():
            with self.notices.guard("Counting actions"):
                columns = layout.tally(actions)
                self._tally.add_actions({path + name: tally for name, tally in columns.items()})
                self._tally.action_counts[path] += len(actions)
        if self._tally.episodes and self._unseen_keys:
            names = listed(sorted(map(repr, self._info_names)), 20) or "nothing"
            for key in sorted(self._unseen_keys):
                message = f"info_keys has {key!r}, but the env's infos so far hold {names}."
                self.notices.warn(message, f"info key {key}")
            self._unseen_keys.clear()
        if not (self._tally or self._meter.is_due):
            return None
        tally, self._tally = self._tally, Tally()
        tally.vitals = self._meter.take()
        return tally

    def _watch_sampling(self, runner: Any) -> None:
        sample, meter = runner.sample, self._meter
        phase = "evaluation/" if runner.config.in_evaluation else ""

        def watched_sample(*args: Any, **kwargs: Any) -> Any:
            known, began = meter.first_not_finite, perf_counter()
            clues = {}
            try:
                episodes = sample(*args, **kwargs)
            except Exception:
                meter.settle()
                if runner.worker_index:  # A local runner's error is the trial's own.
                    clues["runner_error"] = root_cause(traceback.format_exc())
                raise
            else:
                try:
                    still_open = (trace.first_chunk for trace in self._traces.values())
                    meter.sampled(episodes, still_open, perf_counter() - began)
                except Exception as error:
                    self._failed("Measuring observations", error)
                return episodes
            finally:
                if meter.first_not_finite and not known:
                    clues["not_finite"] = "/".join(meter.first_not_finite)
                if clues:
                    self.alarm(clues | {"phase": phase})

        runner.sample = watched_sample

    def _send_tallies_with_metrics(self, runner: Any) -> None:
        """Attach tallies to RLlib's own round trips. Its logger would average and save them."""
        get_metrics = runner.get_metrics

        def get_metrics_and_tally(*args: Any, **kwargs: Any) -> Any:
            metrics = get_metrics(*args, **kwargs)
            tally = self._take_tally()
            if tally is not None:
                # In an attribute of a standard class, other readers see the same dict. As bytes,
                # it also passes through a process that lacks this package.
                metrics = OrderedDict(metrics)
                sent = pickle.dumps(tally) if runner.worker_index else tally
                setattr(metrics, _TALLY_ATTRIBUTE, sent)
            return metrics

        runner.get_metrics = get_metrics_and_tally

    def _give_up_episodes(self, error: Exception) -> None:
        self.forget_open_episodes()
        self._failed("Recording an episode", error)

    def _failed(self, doing: str, error: Exception) -> None:
        with self.notices.guard(doing):
            raise error

    def _send_notice(self, message: str, cause: str) -> None:
        self._tally.notices.append((message, cause))


def recorder_of(runner: Any) -> Recorder | None:
    return getattr(runner, _ATTRIBUTE, None)


def tally_in(metrics: Any) -> Tally | None:
    """The tally that travelled with one result of `runner.get_metrics()`."""
    sent: Tally | bytes | None = getattr(metrics, _TALLY_ATTRIBUTE, None)
    return pickle.loads(sent) if isinstance(sent, bytes) else sent


def mount_camera(runner: Any) -> None:
    recorder = recorder_of(runner)
    if recorder:
        recorder.camera = Camera(runner.env, recorder.notices)


def unmount_camera(runner: Any) -> Frames | None:
    recorder = recorder_of(runner)
    if recorder is None or recorder.camera is None:
        return None
    camera, recorder.camera = recorder.camera, None
    return camera.frames()
