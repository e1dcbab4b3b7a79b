"""Linking, measuring and writing files, and a folder's files in memory by their paths within it."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Files = dict[str, bytes]


def write_files(files: Files, folder: Path) -> None:
    for parent in {name.rpartition("/")[0] for name in files}:
        (folder / parent).mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)


def read_folder(folder: Path) -> Files:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def links_to_parents(folder: str, names: Iterable[str]) -> list[str]:
    """The entries of a folder that lead back to it or above it, as `copytree` wants to `ignore`."""
    real = Path(folder).resolve()
    links = (real / name for name in names if (real / name).is_symlink())
    return [link.name for link in links if link.is_dir() and real.is_relative_to(link.resolve())]


def _link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def link_tree(source: Path, target: Path) -> None:
    shutil.copytree(
        source, target, ignore=links_to_parents, copy_function=_link_or_copy, dirs_exist_ok=True
    )


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def write_atomically(path: Path, data: Any) -> None:
    draft = path.with_suffix(".draft")
    draft.write_bytes(json.dumps(data).encode())
    draft.replace(path)


def content_hash(files: Files) -> str:
    total = hashlib.sha256()
    for name in sorted(files):
        total.update(f"{name}:{len(files[name])}:".encode())
        total.update(files[name])
    return total.hexdigest()
