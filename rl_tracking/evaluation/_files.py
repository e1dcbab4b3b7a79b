"""The files that a worker needs to play a checkpoint. Workers share no disk with the driver."""

import hashlib
from pathlib import Path
from typing import Any

from rl_tracking.flavor import CHECKPOINT_FOLDER, CODE_FOLDER, MLMODEL
from rl_tracking.policy import needed_to_act

Files = dict[str, bytes]


def is_needed(name: str) -> bool:
    """Whether acting needs this file of a checkpoint or model. Optimiser state is not needed."""
    if name == MLMODEL or name.startswith(f"{CODE_FOLDER}/"):
        return True
    return needed_to_act(name.removeprefix(f"{CHECKPOINT_FOLDER}/"))


def read_files(folder: Path) -> Files:
    from pyarrow.fs import LocalFileSystem

    names = files_under(LocalFileSystem(), folder.absolute().as_posix())
    return {name: (folder / name).read_bytes() for name in names if is_needed(name)}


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


def files_under(filesystem: Any, root: str) -> list[str]:
    """The files in a folder of a PyArrow filesystem, by their paths within it."""
    from pyarrow.fs import FileSelector

    listing = filesystem.get_file_info(FileSelector(root, allow_not_found=True, recursive=True))
    return [entry.path[len(root) :].lstrip("/") for entry in listing if entry.is_file]
