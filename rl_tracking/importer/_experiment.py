"""One experiment folder, passed to the tracker as Tune once would have, and sent to MLflow."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rl_tracking.delivery import Destination, Drain, Journal
from rl_tracking.importer._folders import TrialFolder, read_experiment, steady
from rl_tracking.importer._previous import (
    LAG_TAG,
    RANKING_TAG,
    OnlyNew,
    PreviousImport,
    not_tracked,
    ranking,
)
from rl_tracking.importer._search import LeftOut
from rl_tracking.importer._survey import is_restart
from rl_tracking.importer._warnings import elsewhere, explain_scores, import_notices, is_evaluated
from rl_tracking.results import Metric, as_number
from rl_tracking.store import KEY_TAG, Client
from rl_tracking.tracking import (
    Counters,
    SweepStart,
    SweepState,
    Tracker,
    TrackingOptions,
    TrialState,
    iteration_of,
    open_sweep,
)
from rl_tracking.utils.files import link_tree
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.progress import progress_bar
from rl_tracking.utils.text import storable

# A spreadsheet keeps about nine digits.
_PRECISION = 1e-8


def _with_passwords(destination: Destination, options: TrackingOptions) -> Destination:
    """The destination with the passwords that its journal leaves out."""
    uris: dict[str, Any] = {
        variable.removeprefix("MLFLOW_").lower(): uri for variable, uri in options.logins.items()
    }
    return replace(destination, **uris)


def import_experiment(
    folder: Path,
    trial_folders: list[Path],
    client: Client,
    options: TrackingOptions,
    *,
    timeout: float,
    left_out: LeftOut,
) -> tuple[bool, str]:
    """Import one folder, and return whether all went well and what to tell the user."""
    notices = import_notices(options)
    with progress_bar("Checking trials", len(trial_folders)) as advance:
        trials = read_experiment(folder, trial_folders, notices, left_out, advance)
    found, trials = len(trials), not_tracked(client, options.experiment_name or "", trials)
    if not trials:
        return True, f"was tracked while it ran. If it lacks something, {elsewhere(options)}."
    if len(trials) < found:
        notices.warn(
            f"{found - len(trials)} trials of {folder.name} were tracked while they ran, and are "
            f"left out. To have all as one sweep, {elsewhere(options)}."
        )
    previous = PreviousImport(client, options, trials)
    if previous.is_deleted:
        return True, "was imported and then deleted in MLflow, so it is left out."
    previous.check_score()
    if previous.is_up_to_date():
        return True, "is imported already."
    results = sum(len(trial.results.marks) for trial in trials)
    scratch = tempfile.mkdtemp(prefix="rl-tracking-")
    try:
        options = replace(previous.options, journal_dir=scratch)
        with progress_bar("Reading results", results) as advance:
            journal = _replay(folder.name, trials, options, previous, notices, advance)
        with progress_bar("Sending", journal.events_left()) as advance:
            drain = Drain(
                journal,
                stall_timeout=timeout,
                destination=_with_passwords(journal.destination(), options),
                notices=notices,
                keeps_journal=False,
                progress=advance,
            )
            outcome = drain.run()
    finally:
        # Tune's folder can make the journal again. What MLflow rejected stays beside it.
        shutil.rmtree(Path(scratch, previous.key), ignore_errors=True)
        with suppress(OSError):
            Path(scratch).rmdir()
    if not outcome.delivered:
        return False, "MLflow did not take all of it. Run the command again to send the rest."
    previous.record()
    if outcome.rejected:
        return False, f"imported, but for {outcome.rejected} entries that are set aside."
    checkpoints = sum(len(trial.checkpoints) for trial in trials)
    return True, (
        f"imported. Trials: {len(trials)}, results: {results}, checkpoints: {checkpoints}, "
        f"registered: {len(previous.versions())}."
    )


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
        evaluates = bool(Metric.logged(earlier.scored_by).phase)
    return SweepState(
        earlier.key,
        evaluates=evaluates,
        splits_by_env=earlier.splits_by_env,
        lags_training=earlier.lags_training,
    )


def _replay(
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
    tracker = open_sweep(options, state, notices, SweepStart(name, earlier.first, began, tags=tags))
    tracker.recording.rewrite = OnlyNew(runs, state.mode).news_in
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
        sources = _PbtSources(trials)
        for trial in trials:
            if trial.results.marks:
                _replay_trial(tracker, trial, times[trial.info.id], sources, notices, on_result)
    finally:
        tracker.close(_status(trials), time_ms=ended, quiet=True)
    explain_scores(trials, options, state, notices)
    return tracker.recording.journal


def _replay_trial(
    tracker: Tracker,
    trial: TrialFolder,
    times: Sequence[int],
    sources: "_PbtSources",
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
            source = sources.source_of(info.id, result) if is_restart(result) else None
            if source:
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
    if trial.error:
        tracker.run_of(trial.info.id).add_error(trial.error)
    tracker.end_trial(trial.info.id, trial.status, time_ms)


class _PbtSources:
    """Finds the result that a trial's weights came from, by the `time_total_s` that they carry."""

    def __init__(self, trials: Sequence[TrialFolder]) -> None:
        self._by_iteration: dict[int | None, list[tuple[str, float, int | None]]] = {}
        for trial in trials:
            for mark in trial.results.marks:
                if mark.time_total is not None:
                    entry = trial.info.id, mark.time_total, mark.env_steps
                    self._by_iteration.setdefault(mark.iteration, []).append(entry)

    def source_of(self, trial_id: str, result: dict[str, Any]) -> tuple[str, Counters] | None:
        """The id and the counters of another trial's result, if `result` follows on from it."""
        iteration = iteration_of(result)
        total, last = (as_number(result.get(key)) for key in ("time_total_s", "time_this_iter_s"))
        if iteration is None or total is None or last is None:
            return None
        matches = [
            (donor != trial_id, abs(time - (total - last)), donor, steps)
            for donor, time, steps in self._by_iteration.get(iteration - 1, [])
            if abs(time - (total - last)) <= _PRECISION * max(total, 1)
        ]
        if not matches:
            return None
        is_other, _, donor, steps = min(matches, key=lambda match: match[:3])
        return (donor, Counters(iteration - 1, steps)) if is_other else None
