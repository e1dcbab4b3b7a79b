"""The files that a worker needs to play a checkpoint. Workers share no disk with the driver."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_tracking.flavor import CHECKPOINT_FOLDER, CODE_FOLDER, MLMODEL
from rl_tracking.policy import MODULES, needed_to_act

Files = dict[str, bytes]


@dataclass(frozen=True)
class Parcel:
    """A checkpoint's files, and their hash. With `only`, those of other modules are left out."""

    files: Files
    key: str
    only: Collection[str] | None = None

    @property
    def size(self) -> int:
        return sum(map(len, self.files.values()))


def is_needed(name: str) -> bool:
    """Whether acting needs this file of a checkpoint or model. Optimiser state is not needed."""
    if name == MLMODEL or name.startswith(f"{CODE_FOLDER}/"):
        return True
    return needed_to_act(name.removeprefix(f"{CHECKPOINT_FOLDER}/"))


def read_files(folder: Path, only: Collection[str] | None = None) -> Files:
    from pyarrow.fs import LocalFileSystem

    def is_wanted(name: str) -> bool:
        module, is_inside, _ = name.partition(f"{MODULES}/")[2].partition("/")
        return is_needed(name) and (only is None or not is_inside or module in only)

    names = files_under(LocalFileSystem(), folder.absolute().as_posix())
    return {name: (folder / name).read_bytes() for name in names if is_wanted(name)}


def parcel_of(folder: Path, only: Collection[str] | None = None) -> Parcel:
    files = read_files(folder, only)
    return Parcel(files, content_hash(files), only)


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
