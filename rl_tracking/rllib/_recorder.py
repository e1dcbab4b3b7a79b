"""Measures episodes inside an env runner.

It listens at the env's own `step`, because RLlib's episodes are a poor witness: they come in
chunks that the learner edits, hold actions from before scaling, and drop some rewards that agents
earn out of turn.
"""

import math
import pickle
from collections import OrderedDict, defaultdict
from typing import Any

from rl_tracking.rllib._actions import ActionLayout, Path
from rl_tracking.rllib._camera import Camera
from rl_tracking.rllib._infos import InfoTotals, as_number
from rl_tracking.rllib._observations import ObservationsChangedError
from rl_tracking.rllib._options import MetricOptions
from rl_tracking.rllib._outbox import Outbox
from rl_tracking.rllib._ray_internals import watch_infos
from rl_tracking.rllib._tally import Tally
from rl_tracking.rllib._traces import MultiAgentTrace, SingleAgentTrace, Trace
from rl_tracking.scores import two_sides
from rl_tracking.utils.text import listed

# The actions of an episode that does not end are counted at this interval, not kept for ever.
LONG_EPISODE = 10_000
_ATTRIBUTE = "_rl_tracking_recorder"
_TALLY_ATTRIBUTE = "rl_tracking_tally"


def recorder_of(runner: Any) -> "Recorder | None":
    return getattr(runner, _ATTRIBUTE, None)


def tally_in(metrics: Any) -> Tally | None:
    """The tally that travelled with one result of `runner.get_metrics()`."""
    pickled = getattr(metrics, _TALLY_ATTRIBUTE, None)
    return None if pickled is None else pickle.loads(pickled)


class Recorder:
    """Measures one runner's episodes, and sends their tally along with RLlib's metrics."""

    def __init__(self, runner: Any, options: MetricOptions) -> None:
        self.camera: Camera | None = None
        self.outbox = Outbox()
        self._options = options
        self._multi_agent = bool(runner.config.is_multi_agent)
        self._trace_type = MultiAgentTrace if self._multi_agent else SingleAgentTrace
        self._shares_observations = bool(options.episode_metrics)
        self._traces: dict[int, Trace] = {}
        self._latest: Any = None  # What the env returned last, from a reset or a step.
        self._tally = Tally()
        self._layouts: list[ActionLayout] = []  # Agents on one module may differ in their spaces.
        self._uncounted: dict[tuple[Path, ActionLayout], list[Any]] = defaultdict(list)
        self._unseen_keys = set(options.reductions)
        self._info_names: set[Any] = set()
        self._send_tallies_with_metrics(runner)
        setattr(runner, _ATTRIBUTE, self)

    def listen_to(self, env: Any) -> None:
        self.forget_open_episodes()
        step, reset = env.step, env.reset
        # A vector env casts each info value to the type of its first env's: after a 0, 0.7 is 0.
        own_infos: dict[int, Any] = {}
        if self._options.info_keys or self._options.episode_metrics:
            watch_infos(env, own_infos.__setitem__)

        def recorded_reset(*args: Any, **kwargs: Any) -> Any:
            self._latest = reset(*args, **kwargs)
            return self._latest

        def recorded_step(actions: Any) -> Any:
            try:
                sent = self._trace_type.snapshot(actions)
            except Exception as error:
                self._give_up_episodes(error)
                sent = None
            own_infos.clear()
            self._latest = stepped = step(actions)
            try:
                seen = stepped
                if own_infos:
                    infos = [info | own_infos.get(row, {}) for row, info in enumerate(stepped[4])]
                    seen = (*stepped[:4], infos)
                # A row without a trace is between episodes: this step only resets it.
                for trace in self._traces.values():
                    trace.add(sent, seen)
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
        with self.outbox.guard("Recording an episode"):
            self._traces[row] = self._trace_type(episode, row, self._options, self._latest)
        if self.camera and row == 0:
            self.camera.start()

    def step(self, episode: Any, row: int) -> None:
        if self._shares_observations and (trace := self._traces.get(row)):
            try:
                trace.share_observations(episode)
            except Exception:  # The trace still has its copies.
                self._shares_observations = False

    def end(self, episode: Any, row: int) -> None:
        if self.camera and row == 0:
            self.camera.stop()
        self._tally.ended += 1
        trace = self._traces.pop(row, None)
        if trace is None:
            return
        with self.outbox.guard("Recording an episode"):
            self._tally.episodes.append((sum(trace.returns.values(), 0.0), trace.length))
            if self._multi_agent:
                self._add_agents(trace, episode)
            self._queue_actions(trace, episode)
            if self._options.info_keys:
                self._add_infos(trace.infos)
            if self._options.episode_metrics:
                try:
                    whole = trace.whole_episode(episode)
                except ObservationsChangedError:
                    self._shares_observations = False
                    raise
                for name, function in self._options.episode_metrics.items():
                    with self.outbox.guard(f"The episode metric {name!r}"):
                        self._add_custom(name, function(whole))

    def _add_agents(self, trace: Trace, episode: Any) -> None:
        agents = sorted({**trace.turns, **trace.returns}.keys() - {"__all__"}, key=str)
        modules = {agent: str(episode.module_for(agent)) for agent in agents}
        for agent, module in modules.items():
            outcome = trace.returns.get(agent, 0.0), trace.turns.get(agent, 0)
            self._tally.agents[str(agent), isinstance(agent, str)].append(outcome)
            self._tally.modules[module].append(outcome)
        if sides := two_sides(trace.returns, modules):
            self._tally.games.append(sides)

    def _add_infos(self, infos: InfoTotals) -> None:
        self._unseen_keys -= infos.names
        if self._unseen_keys:
            self._info_names |= infos.names
        for key, error in infos.errors.items():
            self.outbox.add_failure(f"Reading the info key {key!r} as a number", error)
        for name, (key, reduction) in self._options.info_metrics.items():
            self._add_custom(name, infos.value(key, reduction))
            self._tally.reports[key] = max(self._tally.reports[key], infos.most_reports(key))

    def _add_custom(self, name: str, value: Any) -> None:
        if not math.isnan(number := as_number(value)):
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
            self.outbox.add(problem)
        return layout

    def _take_tally(self) -> Tally:
        uncounted, self._uncounted = self._uncounted, defaultdict(list)
        for (path, layout), actions in uncounted.items():
            with self.outbox.guard("Counting actions"):
                columns = layout.tally(actions)
                self._tally.add_actions({path + name: tally for name, tally in columns.items()})
                self._tally.action_counts[path] += len(actions)
        if self._tally.episodes and self._unseen_keys:
            names = listed(sorted(map(repr, self._info_names)), 20) or "nothing"
            for key in sorted(self._unseen_keys):
                message = f"info_keys has {key!r}, but the env's infos so far hold {names}."
                self.outbox.add(message, f"info key {key}")
            self._unseen_keys.clear()
        tally, self._tally = self._tally, Tally()
        tally.notices = self.outbox.take()
        return tally

    def _send_tallies_with_metrics(self, runner: Any) -> None:
        """Attach tallies to RLlib's own round trips. Its logger would average and save them."""
        get_metrics = runner.get_metrics

        def get_metrics_and_tally() -> Any:
            metrics = get_metrics()
            if tally := self._take_tally():
                # Bytes in an attribute of a standard class: other readers see the same dict.
                metrics = OrderedDict(metrics)
                setattr(metrics, _TALLY_ATTRIBUTE, pickle.dumps(tally))
            return metrics

        runner.get_metrics = get_metrics_and_tally

    def _give_up_episodes(self, error: Exception) -> None:
        self.forget_open_episodes()
        self.outbox.add_failure("Recording an episode", error)
