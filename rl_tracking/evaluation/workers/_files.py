"""The files that a worker needs to play a checkpoint. Workers share no disk with the driver."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rl_tracking.flavor import CHECKPOINT_FOLDER, MLMODEL, WITHHELD_FILE, code_in
from rl_tracking.packing import Code, is_code_file, warn_of_differences, with_local_edits
from rl_tracking.policy import CONSTRUCTOR, MODULES, needed_to_act
from rl_tracking.utils.files import Files, content_hash


@dataclass(frozen=True)
class Parcel:
    """A checkpoint's files, and their hash. With `only`, those of other modules are left out."""

    files: Files
    key: str
    only: Collection[str] | None = None

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.files.values()))

    @cached_property
    def code(self) -> Code:
        return Code.among(self.files)

    @cached_property
    def config_only(self) -> "Parcel":
        """All that it takes to make the checkpoint's env."""
        names = {MLMODEL, CONSTRUCTOR, f"{CHECKPOINT_FOLDER}/{CONSTRUCTOR}"}
        files = {name: data for name, data in self.files.items() if name in names} | self.code.files
        return Parcel(files, content_hash(files))


def is_needed(name: str) -> bool:
    """Whether acting needs this file of a checkpoint or model. Optimiser state is not needed."""
    if name == MLMODEL or name.endswith(WITHHELD_FILE) or is_code_file(name):
        return True
    return needed_to_act(name.removeprefix(f"{CHECKPOINT_FOLDER}/"))


def read_files(folder: Path, only: Collection[str] | None = None) -> Files:
    from pyarrow.fs import LocalFileSystem

    def is_wanted(name: str) -> bool:
        module, is_inside, _ = name.partition(f"{MODULES}/")[2].partition("/")
        is_chosen = only is None or not is_inside or module in only
        return is_needed(name) and is_chosen and not is_code_file(name)

    names = files_under(LocalFileSystem(), folder.absolute().as_posix())
    return {name: (folder / name).read_bytes() for name in names if is_wanted(name)}


def code_to_play(folder: Path) -> Code:
    """A model's code, in which the modules that this program has replace the packed ones."""
    warn_of_differences(code := code_in(folder))
    return with_local_edits(code)


def parcel_of(folder: Path, only: Collection[str] | None = None) -> Parcel:
    files = read_files(folder, only) | code_to_play(folder).files
    return Parcel(files, content_hash(files), only)


def without_folder(message: str, folder: Any) -> str:
    """A message without a scratch folder's name, which differs from run to run."""
    return message.replace(f"{folder}/", "").replace(str(folder), "this folder")


def files_under(filesystem: Any, root: str) -> list[str]:
    """The files in a folder of a PyArrow filesystem, by their paths within it."""
    from pyarrow.fs import FileSelector

    listing = filesystem.get_file_info(FileSelector(root, allow_not_found=True, recursive=True))
    return [entry.path[len(root) :].lstrip("/") for entry in listing if entry.is_file]
