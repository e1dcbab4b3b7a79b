"""Gives evaluation runners the observation statistics that the checkpoint holds.

RLlib sends them late or never, and lets evaluation change them, so that the evaluated policy is not
the one that was saved.
"""

from copy import deepcopy
from typing import Any

from ray.rllib.connectors.env_to_module import MeanStdFilter

from rl_tracking.rllib._ray_internals import env_to_module_of, freeze_filter, syncs_runners_itself

_COMPONENT = "env_to_module_connector"


def training_state(algorithm: Any) -> dict[str, Any]:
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
