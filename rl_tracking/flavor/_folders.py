"""From a Checkpoint, a path or a storage URI to a folder on this machine."""

import os
from pathlib import Path
from typing import Any

from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.utils.secrets import masked


def local_folder(source: Any, scratch: Path) -> Path:
    """The folder itself if it is local; else its download, in `scratch`."""
    if isinstance(source, str) and source.startswith(("models:/", "runs:/")):
        raise NotFoundError(f"{source} is no folder. Pass load_checkpoint({source!r}) instead.")
    if isinstance(source, str) and "://" in source:
        from ray.tune import Checkpoint

        source = Checkpoint(source)
    if hasattr(source, "to_directory"):  # First: a Checkpoint passes for a PathLike.
        name, folder = source.path, Path(source.path)
        if source.filesystem.type_name != "local":
            try:
                folder = Path(source.to_directory(scratch))
            except FileNotFoundError as error:
                raise _missing(name) from error
    elif isinstance(source, str | os.PathLike):
        name, folder = source, Path(source).expanduser()
    else:
        raise ArgumentError(
            f"Expected a ray.tune.Checkpoint, a path or a URI, and got a {type(source).__name__}. "
            "Use result.checkpoint, or the folder that algo.save_to_path() returns."
        )
    if Path(str(name)).suffix.lower() == ".onnx" and not folder.is_dir():
        raise NotFoundError(
            f"There is no checkpoint at {masked(str(name))}. An export only acts, from a local "
            "path through load_model(); for anything else, use its source."
        )
    if not folder.is_dir() or not any(folder.iterdir()):
        raise _missing(name)
    return folder.absolute()


def _missing(name: object) -> NotFoundError:
    return NotFoundError(
        f"There is no checkpoint at {masked(str(name))}: expected a folder with files. To load a "
        "registered one, write models:/NAME/Staging."
    )
