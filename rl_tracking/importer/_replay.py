"""One experiment folder's trials, passed to the tracker as Tune once would have."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from rl_tracking.delivery import Journal, link_tree
from rl_tracking.importer._folders import TrialFolder
from rl_tracking.importer._identity import ranking
from rl_tracking.importer._only_new import OnlyNew
from rl_tracking.importer._pbt_sources import PbtSources
from rl_tracking.importer._previous_import import LAG_TAG, RANKING_TAG, PreviousImport
from rl_tracking.importer._results import is_restart
from rl_tracking.importer._scoring import explain_scores, is_evaluated
from rl_tracking.importer._trial_info import steady
from rl_tracking.store import KEY_TAG
from rl_tracking.tracking import (
    EventSink,
    Recording,
    SweepState,
    Tracker,
    TrackingOptions,
    TrialState,
)
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.text import storable


def _times_ms(trial: TrialFolder) -> list[int]:
    """The start, and then each result's. One without a timestamp has that of the one before."""
    marks = trial.results.marks
    seconds = [trial.results.first_timestamp or trial.path.stat().st_mtime]
    for mark in marks:
        seconds.append(mark.timestamp or seconds[-1])
    if marks and marks[0].iteration == 1:
        seconds[0] -= min(max(marks[0].time_total or 0, 0), seconds[0] - 1)
    return [int(second * 1000) for second in seconds]


def _status(trials: Sequence[TrialFolder]) -> str:
    statuses = {trial.status for trial in trials}
    return "KILLED" if "KILLED" in statuses else "FAILED" if statuses == {"FAILED"} else "FINISHED"


def _state(
    trials: Sequence[TrialFolder], options: TrackingOptions, earlier: PreviousImport
) -> SweepState:
    evaluates = any(map(is_evaluated, trials))
    # A folder that has grown keeps its score, or two would mix.
    if earlier.scored_by and options.metric is None:
        evaluates = earlier.scored_by.startswith("evaluation/")
    return SweepState(
        earlier.key,
        evaluates=evaluates,
        splits_by_env=earlier.splits_by_env,
        lags_training=earlier.lags_training,
    )


def replay(
    name: str,
    trials: Sequence[TrialFolder],
    options: TrackingOptions,
    earlier: PreviousImport,
    notices: Notices,
    on_result: Callable[[], object],
) -> Journal:
    """Write the journal of one experiment folder."""
    times = {trial.info.id: _times_ms(trial) for trial in trials}
    dated = [times[trial.info.id] for trial in trials if trial.results.marks] or [*times.values()]
    began, ended = min(map(min, dated)), max(map(max, dated))
    if not any(trial.checkpoints for trial in trials):
        options = replace(options, keep_top_k=0)  # It is too late for advice on saving them.
    state, runs = _state(trials, options, earlier), earlier.runs()
    run_keys = {run.data.tags.get("trial_id"): run.data.tags.get(KEY_TAG) for run in runs}
    tags = {"mlflow.source.name": storable(name), RANKING_TAG: storable(ranking(options))}
    tags |= {LAG_TAG: "1"} if state.lags_training else {}
    recording = Recording(options, earlier.first, name, state, notices, time_ms=began, tags=tags)
    tracker = recording.tracker
    tracker.filter_runs(lambda sink: cast(EventSink, OnlyNew(sink, runs, state.mode)))
    try:
        # All begin first, since any of them may be another's donor.
        for trial in trials:
            # A run's key depends on the searched params, which a file added since may have changed.
            if key := run_keys.get(trial.info.id):
                state.trials[trial.info.id] = TrialState(key, "")
            tracker.start_trial(
                trial.info, times[trial.info.id][0] if trial.results.marks else began
            )
            if not trial.results.marks:  # It may have no config, and must not pass for a task.
                _end_trial(tracker, trial, began)
        tracker.note_registered(earlier.completed_versions())
        sources = PbtSources(trials)
        for trial in trials:
            if trial.results.marks:
                _replay_trial(tracker, trial, times[trial.info.id], sources, notices, on_result)
    finally:
        recording.close(_status(trials), time_ms=ended, quiet=True)
    explain_scores(trials, options, state, notices)
    return recording.journal


def _replay_trial(
    tracker: Tracker,
    trial: TrialFolder,
    times: Sequence[int],
    sources: PbtSources,
    notices: Notices,
    on_result: Callable[[], object],
) -> None:
    info, last_iteration = trial.info, None
    for place, (mark, result, is_fresh) in enumerate(trial.results.stream(notices)):
        repeats = mark.iteration is not None and mark.iteration == last_iteration
        if place and (is_restart(result) or repeats):
            if isinstance(result.get("config"), dict):
                info = replace(info, config=steady(result["config"]))
            tracker.start_trial(info)
            if is_restart(result) and (source := sources.source_of(info.id, result)):
                tracker.note_copy(info.id, *source)
        last_iteration = mark.iteration
        # The warnings in a result were advice for the run, which is over.
        tracker.log_result(
            info.id, result, time_ms=times[place + 1], is_fresh=is_fresh, with_advice=False
        )
        if checkpoint := trial.checkpoints.get(place):
            tracker.add_checkpoint(info.id, partial(link_tree, checkpoint))
        on_result()
    _end_trial(tracker, trial, times[-1])


def _end_trial(tracker: Tracker, trial: TrialFolder, time_ms: int) -> None:
    if trial.error and (run := tracker.run_of(trial.info.id)):
        run.add_error(trial.error)
    tracker.end_trial(trial.info.id, trial.status, time_ms)
