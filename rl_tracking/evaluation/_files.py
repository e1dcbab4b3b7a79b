"""The files that a worker needs to play a checkpoint. Workers share no disk with the driver."""

import glob
import hashlib
import os
from pathlib import Path

from rl_tracking.flavor import CHECKPOINT_FOLDER, CODE_FOLDER, MLMODEL
from rl_tracking.policy import needed_to_act

Files = dict[str, bytes]


def is_needed(name: str) -> bool:
    """Whether acting needs this file of a checkpoint or model. Optimiser state is not needed."""
    if name == MLMODEL or name.startswith(f"{CODE_FOLDER}/"):
        return True
    return needed_to_act(name.removeprefix(f"{CHECKPOINT_FOLDER}/"))


def read_files(folder: Path) -> Files:
    return {name: (folder / name).read_bytes() for name in _names(folder) if is_needed(name)}


def write_files(files: Files, folder: Path) -> None:
    for parent in {name.rpartition("/")[0] for name in files}:
        (folder / parent).mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)


def content_hash(files: Files) -> str:
    total = hashlib.sha256()
    for name in sorted(files):
        total.update(f"{name}:{len(files[name])}:".encode())
        total.update(files[name])
    return total.hexdigest()


def _names(folder: Path) -> list[str]:
    # Unlike Path.rglob, this follows links to folders.
    found = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207
    return [name.replace(os.sep, "/") for name in found if (folder / name).is_file()]
