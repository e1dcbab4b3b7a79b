"""One experiment folder's trials, passed to the tracker as Tune once would have."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from rl_tracking._notices import Notices
from rl_tracking._recording import Recording
from rl_tracking._text import digest, storable
from rl_tracking.delivery import Journal, link_tree
from rl_tracking.importer._folders import TrialFolder, steady
from rl_tracking.importer._pbt_sources import PbtSources
from rl_tracking.importer._previous_import import RANKING_TAG, PreviousImport, ranking
from rl_tracking.importer._results import is_restart
from rl_tracking.scores import DEFAULT_MODE
from rl_tracking.tracker import SweepState, Tracker, TrackingOptions


def sweep_key(trials: Sequence[TrialFolder]) -> str:
    """The sweep's key. It comes from the first result, so the folder may move or grow."""
    first = trials[0]
    timestamp = first.results.marks[0].timestamp if first.results.marks else None
    # Tune's ids are short, so two experiments may share one; they do not also share the second.
    told_apart = int(timestamp) if timestamp else json.dumps([first.info.config, first.path.name])
    return digest(f"import {first.info.id} {told_apart}", 24)


def fingerprint(trials: Sequence[TrialFolder], options: TrackingOptions) -> str:
    """A hash that changes when another import could add something."""
    counts = [(trial.info.id, len(trial.results.marks), trial.status) for trial in trials]
    choices = options.keep_top_k, options.model_name, options.include, options.exclude
    return digest(repr((sorted(counts), choices, ranking(options))), 16)


def _times_ms(trial: TrialFolder) -> list[int]:
    """The start, and then each result's. One without a timestamp has that of the one before."""
    marks = trial.results.marks
    known = next((mark.timestamp for mark in marks if mark.timestamp), None)
    seconds = [known or trial.path.stat().st_mtime]
    for mark in marks:
        seconds.append(mark.timestamp or seconds[-1])
    if marks and marks[0].iteration == 1:
        seconds[0] -= min(max(marks[0].time_total or 0, 0), seconds[0] - 1)
    return [int(second * 1000) for second in seconds]


def _state(
    trials: Sequence[TrialFolder],
    options: TrackingOptions,
    earlier: PreviousImport,
    notices: Notices,
) -> SweepState:
    evaluates = any(t.info.evaluates and t.results.has_evaluation for t in trials)
    if options.metric is None and not evaluates and any(t.info.evaluates for t in trials):
        notices.warn(
            f"{trials[0].path.parent} was set to evaluate but holds no evaluation, so it is ranked "
            "by training return. progress.csv lacks the columns that the first result lacked."
        )
    return SweepState(sweep_key(trials), evaluates=evaluates, splits_by_env=earlier.splits_by_env)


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
    state = _state(trials, options, earlier, notices)
    tags = {"mlflow.source.name": storable(name), RANKING_TAG: storable(ranking(options))}
    recording = Recording(options, earlier.first, name, state, notices, time_ms=began, tags=tags)
    tracker = recording.tracker
    statuses = {trial.status for trial in trials}
    status = (
        "KILLED" if "KILLED" in statuses else "FAILED" if statuses == {"FAILED"} else "FINISHED"
    )
    try:
        # All begin first, since any of them may be another's donor.
        for trial in trials:
            if not trial.results.marks:
                times[trial.info.id] = [began]
            tracker.start_trial(trial.info, times[trial.info.id][0])
        tracker.note_registered(earlier.completed_versions())
        sources = PbtSources(trials)
        for trial in trials:
            _replay_trial(tracker, trial, times[trial.info.id], sources, notices, on_result)
    finally:
        recording.close(status, time_ms=ended, quiet=True)
    if state.metric != options.metric and options.mode == DEFAULT_MODE:
        notices.warn(
            f"{name} is ranked by {state.metric}, which the training gave to instrument(), and "
            "higher is taken as better. If lower is, import it into another experiment with "
            "--mode min."
        )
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
    if trial.error and (run := tracker.run_of(info.id)):
        run.add_error(trial.error)
    tracker.end_trial(info.id, trial.status, times[-1])
