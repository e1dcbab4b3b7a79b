"""The ways in which one more checkpoint would end a trial, as Tune's controller shows them."""

import inspect
from typing import Any

from ray.tune import Checkpoint
from ray.tune.experiment import Trial
from ray.tune.schedulers import PopulationBasedTraining, TrialScheduler

from rl_tracking.rllib import why_saving_harms

_DECISIONS = "_cached_trial_decisions"
_ONLY_TUNES = "so only the checkpoints that Tune saves by itself are registered."


def _controller() -> Any:
    """Hooks are not given the controller, but they are called by it."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "ray.tune.execution.tune_controller":
        frame = frame.f_back
    return frame.f_locals.get("self") if frame else None


def _scheduler(controller: Any) -> Any:
    scheduler = getattr(controller, "scheduler_alg", None)
    return getattr(scheduler, "_base_scheduler", scheduler)  # Of a ResourceChangingScheduler


def may_be_pausing(trial: Trial) -> bool:
    """Call it as a save ends. Tune saves a trial that pauses, whether we ask or not."""
    decisions = getattr(_controller(), _DECISIONS, None)
    return decisions is None or decisions.get(trial.trial_id) == TrialScheduler.PAUSE


def donor_checkpoints() -> list[Checkpoint]:
    """Those that PBT has in mind for other trials to copy."""
    scheduler = _scheduler(_controller())
    if not isinstance(scheduler, PopulationBasedTraining):
        return []
    noted = (state.last_checkpoint for state in scheduler._trial_state.values())
    return [checkpoint for checkpoint in noted if hasattr(checkpoint, "path")]


def why_checkpoint_unsafe(trial: Trial) -> str | None:
    """Call it as a trial starts. Returns the reason if it must not be asked for checkpoints."""
    is_resumed = bool(trial.run_metadata.last_result)
    deletes = bool(trial.run_metadata.checkpoint_manager.checkpoint_config.num_to_keep)
    if not (is_resumed or deletes):
        return why_saving_harms(trial.config)
    controller = _controller()
    decisions, scheduler = getattr(controller, _DECISIONS, None), _scheduler(controller)
    if decisions is None or scheduler is None:
        return (
            f"With this release of Ray, asking a trial for a checkpoint could end it, {_ONLY_TUNES}"
            " Set checkpoint_frequency, or upgrade rl-tracking."
        )
    # Tune stores what to do after a save. If the save is cut short, as when synchronous PBT copies
    # into a trial that is pausing, a STOP stays behind, and the next save would carry it out.
    decisions.pop(trial.trial_id, None)
    if deletes and isinstance(scheduler, PopulationBasedTraining):
        return (
            "With num_to_keep, more checkpoints would push out those that PBT is about to copy, "
            f"{_ONLY_TUNES} Remove num_to_keep to have every top score registered."
        )
    return why_saving_harms(trial.config)
