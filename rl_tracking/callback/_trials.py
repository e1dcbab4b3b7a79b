"""Reading Tune's Trial objects."""

import os
from pathlib import Path

from ray.tune import Checkpoint
from ray.tune.experiment import Trial

from rl_tracking.callback._tune_internals import CheckpointList
from rl_tracking.rllib import is_rllib_trial
from rl_tracking.tracking import TrialInfo, iteration_of


def trial_info(trial: Trial) -> TrialInfo:
    is_rllib = is_rllib_trial(trial)
    defaults = trial.get_trainable_cls().get_default_config() if is_rllib else {}
    return TrialInfo(
        id=trial.trial_id,
        name=str(trial),
        algorithm=trial.trainable_name,
        config=trial.config,
        searched=list(trial.evaluated_params),
        defaults=defaults.to_dict() if hasattr(defaults, "to_dict") else defaults,
        is_rllib=is_rllib,
        folder=trial.path if trial.storage.trial_dir_name else "",
        is_named=bool(trial.custom_trial_name),
    )


def last_save(trial: Trial) -> tuple[Checkpoint, int | None]:
    """The trial's newest checkpoint, with the iteration that its actor had reached."""
    saved = CheckpointList(trial).latest
    return saved.checkpoint, iteration_of(saved.metrics)


def buffers_results(trial: Trial) -> bool:
    return int(os.environ.get("TUNE_RESULT_BUFFER_LENGTH", 1)) > 1 and not trial.checkpoint_at_end


def traceback_of(trial: Trial) -> str:
    if trial.error_file and Path(trial.error_file).is_file():
        return Path(trial.error_file).read_text("utf-8", "replace")
    return "Tune recorded no traceback."
