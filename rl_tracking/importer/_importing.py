"""One experiment folder, from its files to MLflow."""

import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlflow import MlflowClient

from rl_tracking._sending import send_and_draw
from rl_tracking.delivery import Destination, Drain
from rl_tracking.importer._advice import ImportNotices, elsewhere
from rl_tracking.importer._folders import read_experiment
from rl_tracking.importer._left_out import LeftOut
from rl_tracking.importer._previous_import import PreviousImport, not_tracked
from rl_tracking.importer._replay import replay
from rl_tracking.tracking import TrackingOptions
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.progress import progress_bar


def _with_passwords(destination: Destination, options: TrackingOptions) -> Destination:
    """The destination with the passwords that its journal leaves out."""
    uris: dict[str, Any] = {
        variable.removeprefix("MLFLOW_").lower(): uri for variable, uri in options.logins.items()
    }
    return replace(destination, **uris)


def import_experiment(
    folder: Path,
    trial_folders: list[Path],
    client: MlflowClient,
    options: TrackingOptions,
    timeout: float,
    notices: Notices,
    left_out: LeftOut,
) -> tuple[bool, str]:
    """Import one folder, and return whether all went well and what to tell the user."""
    notices = ImportNotices(notices, options)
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
            journal = replay(folder.name, trials, options, previous, notices, advance)
        with progress_bar("Sending", journal.events_left()) as advance:
            drain = Drain(
                journal,
                stall_timeout=timeout,
                destination=_with_passwords(journal.destination(), options),
                notices=notices,
                keeps_journal=False,
                progress=advance,
            )
            outcome = send_and_draw(drain)
    finally:
        # Tune's folder can make the journal again. What MLflow rejected stays beside it.
        shutil.rmtree(Path(scratch, previous.key), ignore_errors=True)
        with suppress(OSError):
            Path(scratch).rmdir()
    if not outcome.delivered:
        return False, "MLflow did not take all of it. Run the command again to send the rest."
    previous.record()
    if outcome.rejected:
        return False, f"imported, but for {outcome.rejected} entries that MLflow rejected."
    checkpoints = sum(len(trial.checkpoints) for trial in trials)
    return True, (
        f"imported. Trials: {len(trials)}, results: {results}, checkpoints: {checkpoints}, "
        f"registered: {len(previous.versions())}."
    )
