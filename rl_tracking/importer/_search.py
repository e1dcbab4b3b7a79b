"""Finding Tune's trials below a folder, and giving a reason for everything else that is there."""

import os
import re
from pathlib import Path

from rl_tracking.errors import NotFoundError
from rl_tracking.importer._checkpoints import looks_like_checkpoint
from rl_tracking.importer._left_out import LeftOut, Reason, why_unreadable
from rl_tracking.importer._results import ERROR_FILE, RESULT_FILES
from rl_tracking.importer._state import STATE_FILES
from rl_tracking.importer._trial_info import PARAMS_FILE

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
    for parent, children, files in os.walk(root.resolve(), True, note_unreadable, followlinks=True):
        folder = Path(parent)
        if (real := folder.resolve()) in visited:  # A link leads to what has been seen.
            children.clear()
            continue
        visited.add(real)
        if is_trial := _is_trial(folder, files):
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
    if (reason := why_unreadable(file)) or (is_in_trial and name in _TRIALS_FILES):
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
    if looks_like_checkpoint(folder):
        if is_in_trial:
            return Reason.UNPAIRED_CHECKPOINT
        return None if _holds_results(folder) else Reason.LONE_CHECKPOINT
    return None


def _holds_results(folder: Path) -> bool:
    return any(name in files for _, _, files in os.walk(folder) for name in RESULT_FILES)
