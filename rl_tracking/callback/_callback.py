"""Tune's hooks, passed on to the tracker. None of them raises."""

import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ray.tune import Callback, Checkpoint
from ray.tune.experiment import Trial

from rl_tracking.callback._failures import traceback_of
from rl_tracking.callback._processes import TrialProcesses
from rl_tracking.callback._saver import Saver, buffers_results
from rl_tracking.callback._storage import (
    Footprint,
    detach_forgotten,
    hand_score_back,
    link_checkpoint,
    name_of,
    withhold_score,
)
from rl_tracking.callback._tune_internals import (
    CheckpointList,
    keep_save_out_of_output,
    tune_objective,
)
from rl_tracking.errors import ArgumentError
from rl_tracking.playoff import Finale, PlayoffTerms
from rl_tracking.rllib import (
    TUNE_CALLBACK_IN_CONFIG,
    attach_to_trial,
    config_problems,
    finish_videos,
    is_rllib_trial,
    take_videos,
)
from rl_tracking.scores import Require
from rl_tracking.tracking import (
    Counters,
    Live,
    SweepStart,
    SweepState,
    Tracker,
    TrackingOptions,
    TrialInfo,
    checked_options,
    iteration_of,
    launch_for_the_cluster,
    open_sweep,
)
from rl_tracking.tracking.media import ALARM, Inbox
from rl_tracking.utils.notices import Notices

_COLLECT_S = 0.5


def _trial_info(trial: Trial) -> TrialInfo:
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


class MLflowRLCallback(Callback):
    """Logs a Tune sweep to MLflow, and registers its best checkpoints.

    Args:
        tracking_uri: The MLflow store. By default MLflow's own: `MLFLOW_TRACKING_URI`, else
            `mlflow.db` in the working folder.
        registry_uri: The model registry, if it is another store.
        experiment_name: By default the active run's experiment, else MLflow's environment
            variables, else the env id, else the trainable's name.
        tags: Set on every run.
        tracking_token: A bearer token for the server. It is never written to disk.
        save_artifact: Upload each trial's Tune logs, console output and files when it ends.
        log_params_on_trial_end: Log params from the trial's last config instead of its first.
        metric: The score, as a flat key. By default `instrument`'s metric; else the mean return
            of evaluation, or of training if none is configured; else `TuneConfig`'s metric.
        mode: "max" or "min". By default `TuneConfig`'s if it is for the same metric, else "max".
        task: A name for the problem that is solved. Scores compare only within one. By default
            it is the env with its evaluation `env_config`.
        model_name: The registered model. By default the experiment's name. In a sweep over envs
            it holds the first env, and each other env gets a model of its own.
        keep_top_k: How many of this sweep's checkpoints stay registered. None registers every
            checkpoint, and 0 none.
        stage: Where the best goes, unless the holder is better. None moves no stage.
        confirm: Whether the best checkpoints play off when training ends, so that the stage goes to
            the one that is really best. "auto" does so for RLlib, if a stage is to move.
            A dict has keywords of `select_best`, and `timeout` in seconds.
        require: Limits on the means of metrics, as `{"violations": "<= 2"}`. Checkpoints that meet
            them are kept first, and only one that does can take the stage.
        save_code: "needed" uploads, with each version, the sources of your own that acting and the
            env need, so that it loads on any machine. True also puts the script and the uncommitted
            changes on the runs. False uploads only `code_paths`.
        code_paths: More files or folders for each version. Loading puts them on the import path.
        secrets: More config keys whose values are secret, such as ["account"]. Like the keys
            that look secret, their values are kept out of MLflow, also within checkpoints.
            "!token" says that a key holds none.
        notify: A webhook's URL, or a function that takes a dict with a "text". It gets findings,
            failed trials and the sweep's outcome, from a thread of its own.
        include: Glob patterns. If given, only the metrics that match are logged.
        exclude: Glob patterns of metrics to leave out.
        instrument: Add exact episode, agent and action metrics to RLlib trials.
        journal_dir: Where events wait until MLflow has them.
        offline: Only write the journal; `rl-tracking sync` sends it later.
        drain_timeout: The most seconds that `fit()` waits at its end for MLflow. By default it
            waits as long as delivery advances.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        registry_uri: str | None = None,
        experiment_name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        tracking_token: str | None = None,
        save_artifact: bool = False,
        log_params_on_trial_end: bool = False,
        metric: str | None = None,
        mode: str | None = None,
        task: str | None = None,
        model_name: str | None = None,
        keep_top_k: int | None = 5,
        stage: str | None = "Staging",
        confirm: bool | Literal["auto"] | Mapping[str, Any] = "auto",
        require: Require | None = None,
        save_code: bool | Literal["needed"] = "needed",
        code_paths: Sequence[str | os.PathLike[str]] | None = None,
        secrets: Sequence[str] | None = None,
        notify: str | Callable[[dict[str, Any]], object] | None = None,
        include: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        instrument: bool = True,
        journal_dir: str | os.PathLike[str] | None = None,
        offline: bool = False,
        drain_timeout: float | None = None,
    ) -> None:
        given = dict(locals())
        del given["self"]
        self._options: TrackingOptions = checked_options(**given)
        PlayoffTerms.of(self._options.confirm, self._options.require)
        self._reset()

    def _reset(self, restored: dict[str, Any] | None = None) -> None:
        self._notices = Notices()
        self._restored: dict[str, Any] | None = None
        self._state, self._resumed = SweepState(), False
        if restored:
            with self._notices.guard("continuing the runs of the restored sweep"):
                self._state, self._resumed = SweepState.from_saved(restored, self._options), True
        self._tracker: Tracker | None = None
        self._trials: dict[str, Trial] = {}  # Those with an open run
        self._saver = Saver(self._notices)
        self._inbox = Inbox(self._notices)
        self._processes = TrialProcesses(self._inbox, saves_files=self._options.save_artifact)
        self._collect_at = 0.0
        self._footprint = Footprint(self._state.requested, self._options, self._notices)
        self._error_before_fit: BaseException | None = None

    def __getstate__(self) -> dict[str, Any]:
        """The options alone, so that a copy starts afresh. Tune also pickles a used callback."""
        blank = object.__new__(MLflowRLCallback)
        blank._options = self._options
        blank._reset()
        kept = {name: value for name, value in vars(self).items() if name not in vars(blank)}
        launch = launch_for_the_cluster(self._options)  # Unpickling it is all that it takes.
        return kept | {"_options": vars(self._options), "_launch": launch}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__dict__.pop("_launch", None)
        self._options = TrackingOptions.from_pickle(state["_options"])
        self._reset()

    def get_state(self) -> dict[str, Any]:
        with self._notices.guard("noting the checkpoints that Tune's state names"):
            self._state.requested = self._footprint.snapshot()
        return self._state.to_saved()

    def set_state(self, state: dict[str, Any]) -> None:
        self._restored = state

    def setup(self, *args: Any, **info: Any) -> None:
        if self._tracker:  # The last fit ended without its last hook.
            self._tracker.close("KILLED")
        self._reset(self._restored)
        self._error_before_fit = sys.exc_info()[1]
        with self._notices.guard("preparing for artifacts"):
            self._inbox.listen(to_trials=True)

    def _open(self, trial: Trial, trials: list[Trial]) -> Tracker:
        """The tracker, with a run for this trial. Tune may end a trial that it never started."""
        if self._tracker is None or trial.trial_id not in self._trials:
            return self._start(trial, trials)
        return self._tracker

    def _start(self, trial: Trial, trials: list[Trial]) -> Tracker:
        info = _trial_info(trial)
        if self._tracker is None:
            # The first in the search, whichever of them Ray happens to start first.
            first = _trial_info(trials[0]) if trials and trials[0] is not trial else info
            name = trial.storage.experiment_dir_name
            start = SweepStart(name, first, resumed=self._resumed, tunes=tune_objective())
            live = Live(self._inbox, Finale)
            self._tracker = open_sweep(self._options, self._state, self._notices, start, live)
        self._trials[trial.trial_id] = trial
        self._tracker.start_trial(info)
        return self._tracker

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        with self._notices.guard("removing checkpoints from Tune's storage"):
            self._footprint.tidy(trials)

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        with self._notices.guard("checking the RLlib config"):
            if is_rllib_trial(trial):
                metric = self._options.metric
                if self._options.instrument:
                    terms = PlayoffTerms.of(self._options.confirm, self._options.require)
                    attach_to_trial(
                        trial,
                        metric=metric,
                        notices=self._notices,
                        alarm=ALARM,
                        options=terms.for_training,
                    )
                for problem in config_problems(trial.config, metric=metric):
                    self._notices.warn(problem)
        with self._notices.guard("preparing for checkpoints"):
            self._saver.started(trial)
            detach_forgotten(trial.storage)
        with self._notices.guard("starting a run"):
            media = self._start(trial, trials).media
            self._processes.started(trial, samples_load=bool(media and media.wants_load))

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        with self._notices.guard("ranking Tune's checkpoints"):
            hand_score_back(trial, result)
        with self._notices.guard("logging a result"):
            tracker = self._open(trial, trials)
            previous = trial.run_metadata.last_result or {}  # After PBT's copy, it is the donor's.
            donor = previous.get("trial_id", trial.trial_id)
            if donor != trial.trial_id:
                tracker.note_copy(trial.trial_id, donor, Counters.of(previous))
            if tracker.log_result(trial.trial_id, result):
                make_room = partial(self._footprint.make_room, trials)
                self._saver.ask(trial, result, make_room, every=self._options.keep_top_k is None)
            tracker.add_videos(trial.trial_id, take_videos(result, trial))

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Checkpoint, **info: Any
    ) -> None:
        with self._notices.guard("ranking Tune's checkpoints"):
            withhold_score(trial)
        with self._notices.guard("counting a checkpoint"):
            is_ours, can_load = self._saver.received(trial), self._saver.can_load(trial)
            self._footprint.before_save(trial, checkpoint, is_ours=is_ours, can_load=can_load)
            if is_ours:
                keep_save_out_of_output(trial)
        if not buffers_results(trial):
            self._add_checkpoint(trial, checkpoint, None)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        with self._notices.guard("securing a checkpoint"):
            self._saver.saved(trial)
            # Buffered results can overtake a checkpoint, and only now is its iteration known.
            if buffers_results(trial) and trial.checkpoint:
                save = CheckpointList(trial).latest
                self._add_checkpoint(trial, save.checkpoint, iteration_of(save.metrics))
        with self._notices.guard("removing checkpoints from Tune's storage"):
            best = self._tracker.best_checkpoint(trial.trial_id) if self._tracker else None
            self._footprint.after_save(trial, trials, best, can_load=self._saver.can_load(trial))

    def _add_checkpoint(self, trial: Trial, checkpoint: Checkpoint, saved_at: int | None) -> None:
        with self._notices.guard("securing a checkpoint"):
            if self._tracker:
                write, name = partial(link_checkpoint, checkpoint), name_of(checkpoint)
                self._tracker.add_checkpoint(trial.trial_id, write, saved_at, name)

    def on_trial_recover(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self._log_error(trial, trials)

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self._log_error(trial, trials)
        self._end(trial, trials, "FAILED")

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self._end(trial, trials, "FINISHED")

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        # A time budget or `stop_all` ends trials with no hook. Ctrl-C does so after the last step.
        for trial in [t for t in self._trials.values() if t.status == Trial.TERMINATED]:
            self._end(trial, trials, "FINISHED")
        with self._notices.guard("collecting the trials' artifacts"):
            self._processes.note_pauses()
        if self._tracker and time.monotonic() > self._collect_at:
            self._collect_at = time.monotonic() + _COLLECT_S
            with self._notices.guard("collecting the trials' artifacts"):
                self._processes.update()
                if media := self._tracker.media:
                    media.collect()

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        tracker = self._tracker
        if tracker is None:
            self._inbox.close()
            return
        # A trial whose actor could not be reused fails with no hook.
        for trial in [t for t in self._trials.values() if t.status == Trial.ERROR]:
            self.on_trial_error(0, trials, trial)
        interrupted = bool(self._trials) or not all(trial.is_finished() for trial in trials)
        for trial in list(self._trials.values()):
            self._end(trial, trials, "KILLED")
        # When Tune's loop crashes, this hook is called while the exception is being handled.
        crashed = sys.exc_info()[1] not in (None, self._error_before_fit)
        failed = crashed or all(trial.status == Trial.ERROR for trial in trials)
        with self._notices.guard("removing checkpoints from Tune's storage"):
            self._footprint.close(trials, is_state_saved=not crashed)
        with self._notices.guard("saving the trials' files"):
            self._processes.update(is_last=True)
        self._tracker = None
        status = "FAILED" if failed else "KILLED" if interrupted else "FINISHED"
        tracker.close(status, traceback.format_exc() if crashed else None)

    def _log_error(self, trial: Trial, trials: list[Trial]) -> None:
        with self._notices.guard("logging a trial's error"):
            self._open(trial, trials).run_of(trial.trial_id).add_error(traceback_of(trial))

    def _end(self, trial: Trial, trials: list[Trial], status: str) -> None:
        with self._notices.guard("ending a run"):
            try:
                tracker = self._open(trial, trials)
            finally:
                self._trials.pop(trial.trial_id, None)
                self._saver.ended(trial)
            with self._notices.guard("saving a trial's files"):
                self._processes.ended(trial)
                tracker.add_videos(trial.trial_id, finish_videos(trial))
                if self._options.save_artifact:
                    tracker.run_of(trial.trial_id).add_folder(Path(trial.local_path))
            tracker.end_trial(trial.trial_id, status)

    def _misplaced(self, *args: Any, **kwargs: Any) -> None:
        raise ArgumentError(TUNE_CALLBACK_IN_CONFIG.format(name=type(self).__name__))

    # The first things that RLlib calls on its own callbacks.
    __call__ = on_environment_created = on_algorithm_init = _misplaced
