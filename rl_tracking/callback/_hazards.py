"""The ways in which one more checkpoint would end a trial, as Tune's controller shows them."""

from ray.tune.experiment import Trial
from ray.tune.schedulers import PopulationBasedTraining

from rl_tracking.callback._tune_internals import CheckpointList, decisions_after_saves, scheduler
from rl_tracking.rllib import why_saving_harms

_ONLY_TUNES = "so only the checkpoints that Tune saves by itself are registered."


def drop_stale_decision(trial: Trial) -> None:
    """Make Tune forget what it meant to do after a save of the trial's last stretch.

    If that save was cut short, as when synchronous PBT copies into a trial that is pausing, a STOP
    stays behind, and the next save would carry it out.
    """
    if trial.run_metadata.last_result:
        (decisions_after_saves() or {}).pop(trial.trial_id, None)


def why_checkpoint_unsafe(trial: Trial) -> str | None:
    """The reason, if a trial that is starting must not be asked for checkpoints."""
    is_resumed = bool(trial.run_metadata.last_result)
    deletes = bool(CheckpointList(trial).config.num_to_keep)
    if (is_resumed or deletes) and (decisions_after_saves() is None or scheduler() is None):
        return (
            f"With this release of Ray, asking a trial for a checkpoint could end it, {_ONLY_TUNES}"
            " Set checkpoint_frequency, or upgrade rl-tracking."
        )
    if deletes and isinstance(scheduler(), PopulationBasedTraining):
        return (
            "With num_to_keep, more checkpoints would push out those that PBT is about to copy, "
            f"{_ONLY_TUNES} Remove num_to_keep to have every top score registered."
        )
    return why_saving_harms(trial.config)
