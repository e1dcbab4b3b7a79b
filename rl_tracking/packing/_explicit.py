"""What the user asks to have packed: `save_code`, and the files and folders in `code_paths`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import StrictBool

from rl_tracking.errors import ArgumentError
from rl_tracking.packing._code import LINK_SUFFIX
from rl_tracking.utils.files import Files
from rl_tracking.utils.notices import Notices

CodePaths = Sequence[str | os.PathLike[str]] | None
SaveCode = Annotated[Literal["needed"] | StrictBool, "give 'needed', True or False"]
_MOST_LINKS = 2
_notices = Notices()


def checked_code_paths(given: Any) -> tuple[str, ...]:
    """`code_paths` as absolute paths, since the working folder may change before a read."""
    paths = [given] if isinstance(given, str | os.PathLike) else given or ()
    listed: list[Any] = list(paths) if isinstance(paths, Iterable) else [paths]
    if not all(isinstance(path, str | os.PathLike) and os.fspath(path) for path in listed):
        raise ArgumentError(
            f"code_paths must list files or folders, such as ['my_package']; got {given!r}."
        )
    located = {_located(Path(path).expanduser()): path for path in listed}
    for path, as_given in located.items():
        if not path.exists():
            raise ArgumentError(f"code_paths names {as_given}, which does not exist.")
    return tuple(map(str, located))


def _located(path: Path) -> Path:
    """An absolute path. A link keeps its own name, by which it is imported."""
    return path.parent.resolve() / path.name if path.is_symlink() else path.resolve()


def read_code_paths(paths: Iterable[str], skipped: Sequence[str] = ()) -> Files:
    """The files under some paths, by the path that each has in a model's `code/`.

    A file that links give several names is there once, and the others refer to it.
    """
    checked_code_paths(paths := list(paths))  # Under Ray Client, this is another machine.
    names = {
        file.relative_to(root.parent).as_posix(): file
        for root in map(Path, paths)
        for file in _files(root, ("__pycache__", ".git", *skipped), [root], set())
    }
    files, first_names = Files(), dict[Path, str]()
    for name in sorted(names, key=lambda name: names[name] != names[name].resolve()):
        first = first_names.setdefault(names[name].resolve(), name)
        if first == name:
            files[name] = names[name].read_bytes()
        else:
            files[name + LINK_SUFFIX] = os.fsencode(first)
    return files


def _files(
    path: Path, skipped: Sequence[str], above: list[Path], seen: set[Path], links: int = 0
) -> Iterator[Path]:
    """The files at or below a path. The folders `above` it were reached through some `links`."""
    if not path.is_dir():
        yield from filter(Path.is_file, [path])
        return
    seen.add(real := path.resolve())
    for entry in sorted(path.iterdir()):
        if entry.is_dir() and entry.name in skipped:
            continue
        is_link = entry.is_dir() and entry.is_symlink()
        if is_link and any(folder.is_relative_to(entry.resolve()) for folder in (*above, real)):
            _notices.warn(
                f"The link {real / entry.name} in code_paths leads back to a folder that holds "
                "it, so it is not followed. Name in code_paths what the model needs from there."
            )
        # Folders that all link to each other would give each file countless names.
        elif not (is_link and links >= _MOST_LINKS and entry.resolve() in seen):
            yield from _files(entry, skipped, [*above, real], seen, links + is_link)
