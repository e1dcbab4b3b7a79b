"""Keeps an algorithm's env runners equipped, and its evaluation true to its checkpoints.

RLlib sends a filter's statistics to evaluation runners late or never, and lets evaluation change
them, so that the evaluated policy would not be the one that was saved.
"""

from copy import deepcopy
from typing import Any

from ray.rllib.connectors.env_to_module import MeanStdFilter

from rl_tracking.rllib._options import MetricOptions
from rl_tracking.rllib._ray_internals import env_to_module_of, freeze_filter, syncs_runners_itself
from rl_tracking.rllib._recorder import Alarm, recorder_of
from rl_tracking.rllib._remote import call_in_runners, portable, warn_unless_attached
from rl_tracking.utils.notices import Notices

_COMPONENT = "env_to_module_connector"


class Runners:
    """An algorithm's env runners, as far as we call them."""

    def __init__(self, algorithm: Any, options: MetricOptions, notices: Notices) -> None:
        self._algorithm = algorithm
        self.alarm: Alarm | None = None
        self._options = vars(options)
        self._notices = notices
        self._all_equipped = True

    def equip(self, group: Any, remote_ids: list[int] | None = None) -> None:
        """Give the metrics callback to the runners that lack it."""
        equip = portable("_callback", "equip", self._options, self.alarm)
        for _, problem in call_in_runners(group, equip, remote_ids) if group else ():
            if problem:
                self._all_equipped = False
                warn_unless_attached((None, problem), self._notices)

    def repair(self) -> None:
        """Equip the runners again. Ray can restart an idle one without RLlib noticing."""
        if self._all_equipped:
            self.equip(self._algorithm.env_runner_group)
        if self._all_equipped:
            self._notices.warn(
                "Some episodes were not recorded, probably on a restarted runner; "
                "env_runners/episodes/count says how many were. If this goes on, use "
                "config = rl_tracking.instrument(config), and call super() in overridden hooks.",
                "attach",
            )

    def prepare_evaluation(self) -> None:
        group, config = self._algorithm.eval_env_runner_group, self._algorithm.config
        if group is None:  # The training runner evaluates, and has all it needs.
            return
        self.equip(group)
        # RLlib honours this setting on remote runners only. Elsewhere, the first episode of an
        # evaluation by timesteps was begun by earlier weights.
        local = recorder_of(group.local_env_runner)
        if local and config.evaluation_force_reset_envs_before_iteration:
            local.forget_open_episodes()
        state = _training_state(self._algorithm)
        if state:
            for _, problem in call_in_runners(group, portable("_runners", "hold_state", state)):
                if problem:
                    message = f"Evaluation may not use the training filter's statistics: {problem}"
                    self._notices.warn(message, "filters")


def _training_state(algorithm: Any) -> dict[str, Any]:
    """The connector state of this iteration's checkpoint; empty if the connectors have none."""
    if not algorithm.evaluation_config.broadcast_env_runner_states:
        return {}
    local, config = algorithm.env_runner, algorithm.config
    pipeline = env_to_module_of(local) if local else algorithm.env_to_module_connector
    state: dict[str, Any] = pipeline.get_state() if pipeline else {}
    # Synchronous algorithms merge their runners' states after evaluating, just before a save.
    # The others merge as they go, and a parallel evaluation describes the previous save.
    merges_later = config.merge_env_runner_states and not (
        syncs_runners_itself(config) or config.evaluation_parallel_to_training
    )
    if state and merges_later:
        states = algorithm.env_runner_group.foreach_env_runner(
            lambda runner: runner.get_state(components=[_COMPONENT])[_COMPONENT],
            local_env_runner=False,
            timeout_seconds=config.sync_filters_on_rollout_workers_timeout_s,
        )
        if states:
            state = deepcopy(pipeline).merge_states(states)
    return state


def hold_state(runner: Any, state: dict[str, Any]) -> None:
    """Set the state on an evaluation runner, and keep evaluation from changing it."""
    runner.set_state({_COMPONENT: state})
    for connector in env_to_module_of(runner).connectors:
        if isinstance(connector, MeanStdFilter):
            freeze_filter(connector)
