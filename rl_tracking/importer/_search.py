"""Finding Tune's trials below a folder, and giving a reason for everything else that is there."""

import os
import re
from enum import Enum
from pathlib import Path

from rl_tracking.errors import NotFoundError
from rl_tracking.policy import ALGORITHM_STATE, MARKER
from rl_tracking.utils.text import listed

_REGISTER = "rl_tracking.log_model(PATH, registered_model_name=NAME) registers one without a score."
RESULT_FILES = ("result.json", "progress.csv")
PARAMS_FILE = "params.json"
ERROR_FILE = "error.txt"
STATE_FILES = "experiment_state-*.json"
OLD_RAY_MARKER = ".is_checkpoint"
_TRIALS_FILES = {*RESULT_FILES, PARAMS_FILE, ERROR_FILE, "params.pkl", "error.pkl"}
# What Tune keeps for a restore, and what file managers leave
_HOUSEKEEPING = re.compile(
    r"\..*|(?:experiment_state|basic-variant-state|search_gen_state|searcher-state|callback-states)-.*"
    r"|(?:tuner|trainable|trainer)\.pkl|pbt_(?:global|policy_.*)\.txt|log_sync.*\.log"
    r"|trial_metadata|checkpoint_manager_snapshot\.json|Thumbs\.db|desktop\.ini"
)
_PACKED = re.compile(r".*\.(?:zip|tar|t?gz|t?bz2|t?xz|zst|lz4|7z|rar)", re.IGNORECASE)
_TABLE = re.compile(r"\.(?:csv|tsv|(?:nd)?json)|result|progress", re.IGNORECASE)
_LOOSE_CHECKPOINT = re.compile(r"checkpoint-\d+(?:\..*)?")
_MLFLOWS_FOLDERS = ("mlruns", "mlartifacts")
_SAMPLE_BYTES = 2**18


class Reason(Enum):
    """Why something is left out, and what the user can do about it."""

    UNREADABLE = "as it cannot be read", "Get the permission to read it, and import again."
    BROKEN_LINK = "as it links to nothing", "Restore what it points to, and import again."
    HIDDEN = "as hidden, though it holds results", "To import such a folder, give its own path."
    MLFLOWS = "as MLflow's own copy of results", "To import such a folder, give its own path."
    PACKED = (
        "as packed",
        "If it holds results or a checkpoint, put its contents in its place, and import again.",
    )
    RENAMED = (
        "as results under another name or in another place than Tune's",
        "Move each into a folder of its own, as result.json or progress.csv, and import again.",
    )
    LONGER_CSV = (
        "though it has more results than the result.json beside it",
        "To have it read instead, move result.json away and import again.",
    )
    EMPTY_RESULTS = "as it holds no results", "Its trial gets a run without metrics."
    NO_RESULTS = "as there is no result.json or progress.csv with it", ""
    TENSORBOARD = "as TensorBoard's files are not read", ""
    LONE_CHECKPOINT = "as a checkpoint with no results beside it", _REGISTER
    UNPAIRED_CHECKPOINT = "as incomplete or not traceable to one result", _REGISTER
    LOOSE_CHECKPOINT = (
        "as checkpoint files without a folder, as early releases of Ray wrote them",
        "Move each checkpoint-N and its checkpoint-N.* into checkpoint_N/, and import again.",
    )
    OTHER = "as neither results nor checkpoints", ""


def why_unreadable(path: Path) -> Reason | None:
    if os.access(path, os.R_OK):
        return None
    leads_nowhere = os.access(path.parent, os.X_OK) and not os.access(path, os.F_OK)
    return Reason.BROKEN_LINK if leads_nowhere else Reason.UNREADABLE


class LeftOut:
    """The files and folders that an import passes over."""

    def __init__(self) -> None:
        self._reasons: dict[Path, Reason] = {}

    def add(self, path: Path, reason: Reason) -> None:
        self._reasons[path] = reason

    def take_back(self, folder: Path) -> None:
        """Forget a folder and what is in it, because it is imported after all."""
        if self._reasons.pop(folder, None) is None:
            for path in folder.rglob("*"):
                self._reasons.pop(path, None)

    def warnings(self) -> list[str]:
        messages = []
        for reason in Reason:
            if paths := sorted(path for path, why in self._reasons.items() if why is reason):
                cause, advice = reason.value
                names = listed([*dict.fromkeys(path.name for path in paths)], 10)
                folders = listed([*dict.fromkeys(str(path.parent) for path in paths)])
                messages.append(f"Left out, {cause}: {names} (in {folders}). {advice}".rstrip())
        return messages


def find_experiments(root: Path, left_out: LeftOut) -> dict[Path, list[Path]]:
    """Each experiment folder at or below `root`, with its trials' folders."""
    if root.is_file():
        fix = "Unpack it, and name the folder" if _PACKED.fullmatch(root.name) else "Name a folder"
        raise NotFoundError(f"{root} is a file. {fix} that holds Tune's results.")
    if not root.is_dir():
        raise NotFoundError(
            f"There is no folder {root}. Name a Tune experiment's folder, such as "
            "~/ray_results/PPO_2024-05-01_12-00-00. One on cloud storage must be downloaded first."
        )

    def note_unreadable(error: OSError) -> None:
        left_out.add(Path(error.filename), Reason.UNREADABLE)

    experiments: dict[Path, list[Path]] = {}
    visited = set(root.resolve().parents)  # A link must not bring in all that lies around `root`.
    walk = os.walk(root.resolve(), onerror=note_unreadable, followlinks=True)
    for parent, children, files in walk:
        folder = Path(parent)
        if folder.resolve() in visited:  # A link leads to what has been seen.
            children.clear()
            continue
        visited.add(folder.resolve())
        is_trial = _is_trial(folder, files)
        if is_trial:
            experiments.setdefault(folder.parent, []).append(folder)
        elif not children and all(map(_HOUSEKEEPING.fullmatch, files)):
            left_out.add(folder, Reason.NO_RESULTS)
        for name in files:
            if reason := _why_not_read(folder / name, is_trial):
                left_out.add(folder / name, reason)
        for name in children.copy():
            if reason := _why_not_entered(folder / name, is_trial):
                left_out.add(folder / name, reason)
                children.remove(name)
        children.sort()
    if not experiments:
        raise NotFoundError(
            f"No folder in {root} has a result.json or a progress.csv. Name a Tune experiment's "
            "folder, or a folder of them such as ~/ray_results."
        )
    return experiments


def _is_trial(folder: Path, files: list[str]) -> bool:
    if any(Path(name).match(STATE_FILES) for name in files):
        return False
    if ERROR_FILE in files and (
        # A trial that fails as it starts leaves nothing but its error.
        {PARAMS_FILE, "error.pkl"} & set(files) or any(folder.parent.glob(STATE_FILES))
    ):
        return True
    return any(name in files for name in RESULT_FILES)


def _why_not_read(file: Path, is_in_trial: bool) -> Reason | None:
    """None for a file that is read, or that is of no use outside Tune."""
    name = file.name
    if name.startswith("events.out.tfevents"):  # Tune writes its results there too.
        return None if is_in_trial else Reason.TENSORBOARD
    if _HOUSEKEEPING.fullmatch(name):
        return None
    reason = why_unreadable(file)
    if reason or (is_in_trial and name in _TRIALS_FILES):
        return reason
    if _PACKED.fullmatch(name):
        return Reason.PACKED
    if _LOOSE_CHECKPOINT.fullmatch(name):
        return Reason.LOOSE_CHECKPOINT if is_in_trial else Reason.NO_RESULTS
    if _TABLE.search(name) and file.is_file():
        with file.open("rb") as content:
            if b"training_iteration" in content.read(_SAMPLE_BYTES):
                return Reason.RENAMED
    return Reason.NO_RESULTS if name in _TRIALS_FILES - set(RESULT_FILES) else Reason.OTHER


def _why_not_entered(folder: Path, is_in_trial: bool) -> Reason | None:
    """None for a folder that is searched. A trial's checkpoints are left out until paired."""
    if folder.name.startswith(".") or folder.name in _MLFLOWS_FOLDERS:
        if not _holds_results(folder):
            return Reason.OTHER
        return Reason.MLFLOWS if folder.name in _MLFLOWS_FOLDERS else Reason.HIDDEN
    if _looks_like_checkpoint(folder):
        if is_in_trial:
            return Reason.UNPAIRED_CHECKPOINT
        return None if _holds_results(folder) else Reason.LONE_CHECKPOINT
    return None


def _looks_like_checkpoint(folder: Path) -> bool:
    if re.match(r"checkpoint_(?:-?\d|tmp)", folder.name):
        return True
    markers = (ALGORITHM_STATE, OLD_RAY_MARKER, MARKER)
    return any(os.access(folder / name, os.F_OK) for name in markers)


def _holds_results(folder: Path) -> bool:
    return any(name in files for _, _, files in os.walk(folder) for name in RESULT_FILES)
