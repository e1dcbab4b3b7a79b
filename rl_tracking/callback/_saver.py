"""Asking Tune for a checkpoint, without putting the trial at risk."""

from collections.abc import Callable
from typing import Any

from ray.tune import Trainable
from ray.tune.experiment import Trial
from ray.tune.trainable import FunctionTrainable

from rl_tracking._notices import Notices
from rl_tracking.callback._hazards import clear_the_way
from rl_tracking.callback._trials import buffers_results
from rl_tracking.rllib._remote import call_in_trial


def _forgiving_next_save() -> Callable[[Any], Any]:
    """Tune fails a trial whose save raises, but lets it go on if the save gives no checkpoint.

    The function is nested so that it is pickled whole, for nodes that lack this package.
    """

    def forgive(trainable: Any) -> None:
        import logging
        from types import SimpleNamespace

        save, report = trainable.save_checkpoint, trainable._report_class_trainable_checkpoint
        failed: list[Exception] = []

        def attempt(function: Callable[..., Any], *args: Any) -> Any:
            try:
                return None if failed else function(*args)
            except Exception as error:
                failed.append(error)
                logging.getLogger("rl_tracking").exception("rl_tracking: a checkpoint failed")

        def report_once(*args: Any) -> Any:
            del trainable.save_checkpoint, trainable._report_class_trainable_checkpoint
            reported = attempt(report, *args)
            return SimpleNamespace(checkpoint=None, metrics={}) if failed else reported

        trainable.save_checkpoint = lambda folder: attempt(save, folder)
        trainable._report_class_trainable_checkpoint = report_once

    return forgive


class Saver:
    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._awaited: set[str] = set()
        self._hazards: dict[str, str | None] = {}
        self._can_save: dict[str, bool] = {}
        self._failures: dict[str, int] = {}

    def ask(self, trial: Trial, result: dict[str, Any], *, every: bool) -> None:
        """With `every`, all checkpoints are kept, so a schedule of the user's is left as it is."""
        if (
            not self._saves_on_request(trial)
            or result.get("should_checkpoint")
            or (every and trial.checkpoint_freq)
            or self._failures.get(trial.trial_id, 0) >= 3
        ):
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
        elif trial.status == Trial.RUNNING and not trial.is_saving:
            result["should_checkpoint"] = True
            with self._notices.guard("protecting a trial from a failing checkpoint"):
                if trial.trial_id not in self._awaited:
                    self._awaited.add(trial.trial_id)
                    call_in_trial(trial, _forgiving_next_save())

    def _saves_on_request(self, trial: Trial) -> bool:
        # Looking a trainable up is a round trip to Ray, so it is done once.
        if trial.trainable_name not in self._can_save:
            trainable = trial.get_trainable_cls()
            self._can_save[trial.trainable_name] = (
                not issubclass(trainable, FunctionTrainable)  # A function decides by itself.
                and trainable.save_checkpoint is not Trainable.save_checkpoint
            )
        return self._can_save[trial.trainable_name]

    def received(self, trial: Trial) -> None:
        self._awaited.discard(trial.trial_id)
        self._failures.pop(trial.trial_id, None)

    def saved(self, trial: Trial) -> None:
        if trial.trial_id in self._awaited:
            self._awaited.remove(trial.trial_id)
            self._failures[trial.trial_id] = self._failures.get(trial.trial_id, 0) + 1
            self._notices.warn(
                f"Trial {trial} could not save a checkpoint; its log says why. Training goes on, "
                "but those weights are not registered.",
                "save failed",
            )

    def started(self, trial: Trial) -> None:
        self._awaited.discard(trial.trial_id)
        self._hazards[trial.trial_id] = clear_the_way(trial)
