"""`save_model`, by the conventions of MLflow's flavors."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl_tracking.errors import ArgumentError
from rl_tracking.flavor._description import describe_checkpoint
from rl_tracking.flavor._folders import local_folder
from rl_tracking.flavor._format import CHECKPOINT_FOLDER, CODE_FOLDER, checkpoint_in, write_metadata


def save_model(
    checkpoint: Any,
    path: str | os.PathLike[str],
    *,
    code_paths: Sequence[str | os.PathLike[str]] | None = None,
    mlflow_model: Any = None,
    signature: Any = None,
    pip_requirements: str | Sequence[str] | None = None,
    extra_pip_requirements: str | Sequence[str] | None = None,
    metadata: dict[str, Any] | None = None,
) -> None:
    """Save a checkpoint of any trainable as an MLflow model in a local folder.

    Args:
        checkpoint: A `ray.tune.Checkpoint`, or the path or URI of a checkpoint folder.
        path: A folder that is new or empty.
        code_paths: Files or packages that the checkpoint needs, such as a custom module's.
            Loading the model puts them on the import path.
        mlflow_model: An `mlflow.models.Model` to add the flavor to.
        signature: Replaces the signature that is read from the checkpoint's spaces.
        pip_requirements: Replaces the pinned requirements: a list, or a requirements file.
        extra_pip_requirements: Adds to them, in the same form.
        metadata: Stored in the MLmodel file.
    """
    target = Path(path).absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ArgumentError(f"{path} already exists. Save the model to a new or empty folder.")
    if pip_requirements is not None and extra_pip_requirements is not None:
        raise ArgumentError("Give pip_requirements or extra_pip_requirements, not both.")

    with tempfile.TemporaryDirectory() as download:
        source = checkpoint_in(local_folder(checkpoint, Path(download)))
        if target.resolve().is_relative_to(source.resolve()):
            raise ArgumentError(f"{path} is inside the checkpoint. Save the model elsewhere.")
        description = describe_checkpoint(source)
        if pip_requirements is not None:
            description["requirements"] = _requirement_lines(pip_requirements)
        description["requirements"] += _requirement_lines(extra_pip_requirements or ())

        # Built beside its place and then moved, so that a failure leaves no half of a model.
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            draft = Path(scratch) / "model"
            shutil.copytree(source, draft / CHECKPOINT_FOLDER)
            for code_path in code_paths or ():
                _copy_code(Path(code_path), draft / CODE_FOLDER)
            write_metadata(
                draft,
                description,
                metadata=metadata,
                mlflow_model=mlflow_model,
                signature=signature,
            )
            target.mkdir(exist_ok=True)
            for entry in draft.iterdir():
                entry.rename(target / entry.name)


def _requirement_lines(requirements: str | Sequence[str]) -> list[str]:
    if not isinstance(requirements, str):
        return list(requirements)
    if not Path(requirements).is_file():
        raise ArgumentError(
            f"There is no requirements file {requirements!r}. For one package, pass a list."
        )
    lines = map(str.strip, Path(requirements).read_text("utf-8-sig").splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def _copy_code(source: Path, folder: Path) -> None:
    if not source.exists():
        raise ArgumentError(f"code_paths names {source}, which does not exist.")
    folder.mkdir(exist_ok=True)
    target = folder / source.resolve().name
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(source, target)
