"""Reading and checking the trials of one experiment folder."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from rl_tracking.importer._checkpoints import pair_checkpoints
from rl_tracking.importer._left_out import LeftOut
from rl_tracking.importer._results import ERROR_FILE, Results, note_unread_results, survey
from rl_tracking.importer._state import read_state
from rl_tracking.importer._text import open_text
from rl_tracking.importer._trial_info import trial_info
from rl_tracking.tracking import TrialInfo
from rl_tracking.utils.notices import Notices

_STATUSES = {"TERMINATED": "FINISHED", "ERROR": "FAILED"}


@dataclass(frozen=True)
class TrialFolder:
    """What one trial's folder holds."""

    path: Path
    info: TrialInfo
    results: Results
    checkpoints: dict[int, Path]  # By the position of their result
    status: str
    error: str | None


def _error(folder: Path) -> str | None:
    if not (folder / ERROR_FILE).is_file():
        return None
    with open_text(folder / ERROR_FILE) as file:
        return "\n".join(file.read().splitlines())


def read_experiment(
    folder: Path,
    trial_folders: Iterable[Path],
    notices: Notices,
    left_out: LeftOut,
    on_trial: Callable[[], object],
) -> list[TrialFolder]:
    """An experiment's trials, oldest first. Every file is checked before anything is logged."""
    state = read_state(folder, notices)
    surveyed = []
    for path in trial_folders:
        surveyed.append((path, results := survey(path, notices)))
        note_unread_results(results, left_out)
        on_trial()
    surveyed.sort(key=lambda pair: pair[1].first_timestamp or float("inf"))
    trials, taken = [], set[str]()
    for path, results in surveyed:
        saved, error = state.get(path.name), _error(path)
        # Tune's state lags behind the results, so a trial that it calls running may be done.
        guess = "FINISHED" if results.is_done else "FAILED" if error and not saved else "KILLED"
        status = _STATUSES.get(saved.status if saved else "", guess)
        checkpoints = pair_checkpoints(
            path, results.marks, saved.checkpoints if saved else {}, left_out
        )
        info = trial_info(path, results, saved, taken)
        taken.add(info.id)
        trials.append(TrialFolder(path, info, results, checkpoints, status, error))
    return trials
