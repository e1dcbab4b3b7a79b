"""Every private name of Tune that the callback relies on. A new release of Ray may move them."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ray.tune import Checkpoint, Trainable
from ray.tune.experiment import Trial
from ray.tune.result import DEFAULT_METRIC
from ray.tune.schedulers import PopulationBasedTraining, TrialScheduler

from rl_tracking.tracking import TuneObjective

_MODES = ("min", "max")
_DECISIONS = "_cached_trial_decisions"


def _caller_locals(module: str, function: str | None = None) -> dict[str, Any]:
    """The variables of the nearest caller in a module. Hooks are not given what we need of it."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__name__") == module and function in (None, frame.f_code.co_name):
            return frame.f_locals
        frame = frame.f_back
    return {}


def _controller() -> Any:
    return _caller_locals("ray.tune.execution.tune_controller").get("self")


def metrics_being_saved() -> Any:
    """Within `on_checkpoint`, the result by which Tune is about to rank that checkpoint."""
    tunes = _caller_locals("ray.tune.execution.tune_controller", "_process_trial_save")
    return tunes["checkpoint_value"].metrics


def tune_objective() -> TuneObjective:
    """The metrics and modes of `TuneConfig`, its scheduler, its searcher and `CheckpointConfig`."""
    given = _caller_locals("ray.tune.tune", "run")  # A Tuner passes them on to `tune.run`.
    holders: list[Any] = [scheduler(), given.get("search_alg")]
    while getattr(holders[-1], "searcher", None):  # As in a ConcurrencyLimiter
        holders.append(holders[-1].searcher)
    pairs = [(given.get("metric"), given.get("mode"))]
    for holder in holders:
        metric, mode = getattr(holder, "metric", None), getattr(holder, "_mode", None)
        if isinstance(metric, list | tuple):
            modes = mode if isinstance(mode, list | tuple) else [mode] * len(metric)
            # A searcher only observes a metric whose mode is "obs".
            pairs += [pair for pair in zip(metric, modes, strict=False) if pair[1] in _MODES]
        else:  # Tune fills in a placeholder where no metric is given.
            pairs.append((None if metric == DEFAULT_METRIC else metric, mode))
    first = next((metric for metric, _ in pairs if isinstance(metric, str)), None)
    if attribute := getattr(given.get("checkpoint_config"), "checkpoint_score_attribute", None):
        pairs.append((attribute, given["checkpoint_config"].checkpoint_score_order))
    directed = [(metric or first, mode) for metric, mode in pairs if mode in _MODES]
    return TuneObjective(first, [(metric, mode) for metric, mode in directed if metric])


def scheduler() -> Any:
    """The sweep's scheduler, or None if this release of Ray hides it."""
    outer = getattr(_controller(), "scheduler_alg", None)
    return getattr(outer, "_base_scheduler", outer)  # Of a ResourceChangingScheduler


def decisions_after_saves() -> dict[str, str] | None:
    """What Tune will do with each trial once its save is done, or None if that is hidden."""
    return getattr(_controller(), _DECISIONS, None)


def may_be_pausing(trial: Trial) -> bool:
    """Whether a save that just ended may be for a pause, which Tune makes without our asking."""
    decisions = decisions_after_saves()
    return decisions is None or decisions.get(trial.trial_id) == TrialScheduler.PAUSE


def donor_checkpoints() -> list[Checkpoint]:
    """The checkpoints that PBT has in mind for other trials to copy."""
    pbt = scheduler()
    if not isinstance(pbt, PopulationBasedTraining):
        return []
    noted = (state.last_checkpoint for state in pbt._trial_state.values())
    return [checkpoint for checkpoint in noted if hasattr(checkpoint, "path")]


class CheckpointList:
    """Tune's list of a trial's saves, each of which has a `checkpoint` and its `metrics`."""

    def __init__(self, trial: Trial) -> None:
        self._manager = trial.run_metadata.checkpoint_manager
        self.config = self._manager.checkpoint_config

    @property
    def saves(self) -> list[Any]:
        saves: list[Any] = self._manager._checkpoint_results
        return saves

    @saves.setter
    def saves(self, saves: list[Any]) -> None:
        self._manager._checkpoint_results = saves

    @property
    def latest(self) -> Any:
        """The save that the trial would go on from, or None."""
        return self._manager.latest_checkpoint_result

    @latest.setter
    def latest(self, save: Any) -> None:
        self._manager._latest_checkpoint_result = save

    def sort_by_score(self) -> None:
        self.saves.sort(key=self._manager._get_checkpoint_score)


def keep_save_out_of_output(trial: Trial) -> None:
    """Within `on_checkpoint`, keep the driver from printing anything because of this save."""
    controller = _controller()
    with suppress(AttributeError):
        # Tune is about to count it. Every `num_to_keep` saves it forces a snapshot of its state,
        # and warns if that is often. It needs none for ours, which push no checkpoint out.
        controller._checkpoint_manager._trial_num_checkpoints_since_last_sync[trial] -= 1
    with suppress(AttributeError):
        for callback in controller._callbacks._callbacks:
            if type(callback).__module__ == "ray.tune.experimental.output":
                _skip_next_checkpoint(callback)


def _skip_next_checkpoint(reporter: Any) -> None:
    """With `verbose=2`, it would print "saved a checkpoint". Tune calls it after our hook."""
    reporter.on_checkpoint = lambda **info: delattr(reporter, "on_checkpoint")


def can_forgive_saves() -> bool:
    return hasattr(Trainable, "_report_class_trainable_checkpoint")


def forgiving_next_save() -> Callable[[Any], Any]:
    """A function for a trial's actor, after which a failure of its next save fails no trial.

    Tune fails a trial whose save raises, but lets it go on if the save gives no checkpoint.
    Nor is that save announced: the user did not ask for it, and it may soon be deleted.

    The function is nested so that it is pickled whole, for nodes that lack this package.
    """

    def forgive(trainable: Any) -> None:
        import logging
        from contextlib import suppress
        from types import SimpleNamespace

        save, report = trainable.save_checkpoint, trainable._report_class_trainable_checkpoint
        failed: list[Exception] = []

        def attempt(function: Callable[..., Any], *args: Any) -> Any:
            try:
                return None if failed else function(*args)
            except Exception as error:
                failed.append(error)
                logging.getLogger("rl_tracking").exception("rl_tracking: a checkpoint failed")

        def is_news(record: logging.LogRecord) -> bool:
            return not str(record.msg).startswith("Checkpoint successfully created")

        def report_once(*args: Any) -> Any:
            del trainable.save_checkpoint, trainable._report_class_trainable_checkpoint
            storage = trainable._storage
            index = storage.current_checkpoint_index
            storage_log = logging.getLogger(type(storage).__module__)
            storage_log.addFilter(is_news)
            try:
                reported = attempt(report, *args)
            finally:
                storage_log.removeFilter(is_news)
            if not failed:
                return reported
            if storage.current_checkpoint_index != index:
                # Half a checkpoint would fill the storage, and Tune has not counted this one.
                with suppress(OSError):
                    storage.storage_filesystem.delete_dir(storage.checkpoint_fs_path)
                storage.current_checkpoint_index = index
            return SimpleNamespace(checkpoint=None, metrics={})

        trainable.save_checkpoint = lambda folder: attempt(save, folder)
        trainable._report_class_trainable_checkpoint = report_once

    return forgive
