"""A folder's files in memory, by their paths within it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

Files = dict[str, bytes]


def write_files(files: Files, folder: Path) -> None:
    for parent in {name.rpartition("/")[0] for name in files}:
        (folder / parent).mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)


def links_to_parents(folder: str, names: Iterable[str]) -> list[str]:
    """The entries of a folder that lead back to it or above it, as `copytree` wants to `ignore`."""
    real = Path(folder).resolve()
    links = (real / name for name in names if (real / name).is_symlink())
    return [link.name for link in links if link.is_dir() and real.is_relative_to(link.resolve())]


def content_hash(files: Files) -> str:
    total = hashlib.sha256()
    for name in sorted(files):
        total.update(f"{name}:{len(files[name])}:".encode())
        total.update(files[name])
    return total.hexdigest()
