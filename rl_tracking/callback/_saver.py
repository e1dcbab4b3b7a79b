"""Asking Tune for a checkpoint, without putting the trial at risk."""

import os
from collections.abc import Callable
from typing import Any

from ray.tune import Trainable
from ray.tune.experiment import Trial
from ray.tune.schedulers import PopulationBasedTraining
from ray.tune.trainable import FunctionTrainable

from rl_tracking.callback._tune_internals import (
    CheckpointList,
    can_forgive_saves,
    decisions_after_saves,
    forgiving_next_save,
    may_be_pausing,
    scheduler,
)
from rl_tracking.rllib import call_in_trial, why_saving_harms
from rl_tracking.utils.notices import Notices

_ONLY_TUNES = "so only the checkpoints that Tune saves by itself are registered."
# Tune takes any true value. Not being `True`, it shows whether a later callback asked as well.
_OUR_REQUEST = 1
_MOST_SKIPPED = 16


def _drop_stale_decision(trial: Trial) -> None:
    """Make Tune forget what it meant to do after a save of the trial's last stretch.

    If that save was cut short, as when synchronous PBT copies into a trial that is pausing, a STOP
    stays behind, and the next save would carry it out.
    """
    if trial.run_metadata.last_result:
        (decisions_after_saves() or {}).pop(trial.trial_id, None)


def _why_unsafe(trial: Trial) -> str | None:
    """The reason, if a trial that is starting must not be asked for checkpoints."""
    is_resumed = bool(trial.run_metadata.last_result)
    deletes = bool(CheckpointList(trial).config.num_to_keep)
    is_hidden = decisions_after_saves() is None or scheduler() is None
    if (is_hidden and (is_resumed or deletes)) or not can_forgive_saves():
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


def buffers_results(trial: Trial) -> bool:
    return int(os.environ.get("TUNE_RESULT_BUFFER_LENGTH", 1)) > 1 and not trial.checkpoint_at_end


class Saver:
    """Asks trials for checkpoints, and keeps count of those that are under way or failed."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._awaited: set[str] = set()
        self._hazards: dict[str, str | None] = {}
        self._classes: dict[str, Any] = {}
        self._failures: dict[str, int] = {}  # In a row
        self._to_skip: dict[str, int] = {}

    def ask(
        self, trial: Trial, result: dict[str, Any], make_room: Callable[[int], bool], *, every: bool
    ) -> None:
        """Ask the trial for a checkpoint of this result, if that is safe and it saves none anyway.

        With `every`, all checkpoints are kept, so a schedule of the user's is left as it is.

        `make_room` is told how many of our saves are under way.
        """
        if (
            not self._saves_on_request(trial)
            or result.get("should_checkpoint")
            or (every and trial.checkpoint_freq)
        ):
            return
        if self._to_skip.get(trial.trial_id) and not result.get("done"):
            self._to_skip[trial.trial_id] -= 1
            return
        is_due = trial.checkpoint_freq and result["training_iteration"] % trial.checkpoint_freq == 0
        if is_due or (result.get("done") and trial.checkpoint_at_end):
            return
        if hazard := self._hazards.get(trial.trial_id):
            self._notices.warn(hazard)
        elif buffers_results(trial):
            self._notices.warn(
                "With TUNE_RESULT_BUFFER_LENGTH above 1, weights have moved on when their score "
                "arrives, so only checkpoints of your CheckpointConfig are registered."
            )
        elif not make_room(len(self._awaited - {trial.trial_id})):
            self._notices.warn(
                "The disk of Tune's storage is nearly full. To leave room for the training's own "
                "checkpoints, we ask for none while that lasts, so top scores may not be "
                "registered. Free some space, or choose another storage_path."
            )
        elif trial.status == Trial.RUNNING and not trial.is_saving:
            result["should_checkpoint"] = _OUR_REQUEST
            with self._notices.guard("protecting a trial from a failing checkpoint"):
                if trial.trial_id not in self._awaited:
                    self._awaited.add(trial.trial_id)
                    call_in_trial(trial, forgiving_next_save())

    def _class_of(self, trial: Trial) -> Any:
        # Looking a trainable up is a round trip to Ray, so it is done once.
        if trial.trainable_name not in self._classes:
            self._classes[trial.trainable_name] = trial.get_trainable_cls()
        return self._classes[trial.trainable_name]

    def _saves_on_request(self, trial: Trial) -> bool:
        trainable = self._class_of(trial)
        return (
            not issubclass(trainable, FunctionTrainable)  # A function decides by itself.
            and trainable.save_checkpoint is not Trainable.save_checkpoint
        )

    def can_load(self, trial: Trial) -> bool:
        trainable = self._class_of(trial)
        return (
            trainable.load_checkpoint is not Trainable.load_checkpoint
            or trainable.restore is not Trainable.restore
        )

    def ended(self, trial: Trial) -> None:
        self._awaited.discard(trial.trial_id)

    def received(self, trial: Trial) -> bool:
        """Whether the checkpoint exists only because we asked for it."""
        was_asked = trial.trial_id in self._awaited
        self._awaited.discard(trial.trial_id)
        self._failures.pop(trial.trial_id, None)
        self._to_skip.pop(trial.trial_id, None)
        request = trial.run_metadata.last_result.get("should_checkpoint")
        return was_asked and request is _OUR_REQUEST and not may_be_pausing(trial)

    def saved(self, trial: Trial) -> None:
        if trial.trial_id in self._awaited:
            self._awaited.remove(trial.trial_id)
            failures = self._failures[trial.trial_id] = self._failures.get(trial.trial_id, 0) + 1
            self._to_skip[trial.trial_id] = min(failures // 2, _MOST_SKIPPED)
            self._notices.warn(
                f"Trial {trial} could not save a checkpoint; its log says why. Training goes on, "
                "and we ask again later, but those weights are not registered.",
                "save failed",
            )

    def started(self, trial: Trial) -> None:
        self._awaited.discard(trial.trial_id)
        _drop_stale_decision(trial)
        self._hazards[trial.trial_id] = _why_unsafe(trial)
