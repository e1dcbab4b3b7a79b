"""What a model says of its checkpoint, and `save_model` by the conventions of MLflow's flavors."""

import os
import platform
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from rl_tracking.errors import ArgumentError
from rl_tracking.flavor._format import (
    CHECKPOINT_FOLDER,
    MLMODEL,
    checkpoint_in,
    pinned,
    tensors_of,
    write_metadata,
)
from rl_tracking.flavor._opening import local_folder, pickles_in
from rl_tracking.flavor._withheld import withhold_secrets
from rl_tracking.packing import (
    Code,
    CodePaths,
    Pack,
    Packer,
    Pickles,
    SaveCode,
    checked_code_paths,
    read_code_paths,
)
from rl_tracking.policy import env_spaces, kind_of, read_settings, read_spaces_only
from rl_tracking.results import is_multi_agent, module_ids, trained_modules
from rl_tracking.rllib import WARM_START, warm_start_of
from rl_tracking.scores import TRAINED_TAG
from rl_tracking.utils.files import links_to_parents, write_files
from rl_tracking.utils.notices import log_traceback, say, warn
from rl_tracking.utils.secrets import Clues
from rl_tracking.utils.text import shortened, storable
from rl_tracking.utils.validation import checked, checked_secret_keys

_RLLIB_PACKAGES = ("ray[rllib]", "torch", "gymnasium", "numpy")
_PACKAGES = {"new-stack": _RLLIB_PACKAGES, "old-stack": _RLLIB_PACKAGES, "other": ("ray[tune]",)}

_announced: set[str] = set()


def describe_checkpoint(checkpoint_dir: Path, *, may_run_code: bool = True) -> dict[str, Any]:
    """JSON-able facts for `write_metadata`. It is quick, and never raises."""
    checkpoint = Path(checkpoint_dir)
    description: dict[str, Any] = {"kind": "other", "signature": None}
    try:
        description["kind"] = kind_of(checkpoint)
        if description["kind"] == "new-stack":
            _add_policy(description, checkpoint, may_run_code)
    except Exception:  # Its pickles may hold anything, and whoever loads them says what is wrong.
        log_traceback()
    description["python"] = platform.python_version()
    description["requirements"] = [pinned(package) for package in _PACKAGES[description["kind"]]]
    return description


def _add_policy(description: dict[str, Any], checkpoint: Path, may_run_code: bool) -> None:
    """Add the signature, the parent of a warm start, and which of several modules learn."""
    inputs, outputs = map(tensors_of, env_spaces(checkpoint))
    if inputs and outputs:
        description["signature"] = {"inputs": inputs, "outputs": outputs}
    settings = read_settings(checkpoint, read_spaces_only)
    parent = warm_start_of(settings)
    if parent:
        description[WARM_START] = parent
    if not is_multi_agent(settings):
        return
    if callable(settings.get("policies_to_train")):  # So far, that is only its stand-in.
        if not may_run_code:
            description["trained_modules"] = []
            return
        settings = read_settings(checkpoint)
    description["trained_modules"] = trained_modules(settings, module_ids(settings))


def tags_of(description: Mapping[str, Any]) -> dict[str, str]:
    """The tags that a version gets from its checkpoint's description."""
    texts = {
        TRAINED_TAG: ", ".join(description.get("trained_modules") or ()),
        WARM_START: description.get(WARM_START),
    }
    return {tag: shortened(storable(text), 1000) for tag, text in texts.items() if text}


def save_model(
    checkpoint: Any,
    path: str | os.PathLike[str],
    *,
    code_paths: CodePaths = None,
    save_code: bool | Literal["needed"] = "needed",
    secrets: Sequence[str] | None = None,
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
        code_paths: Files or packages to add. Loading puts them first on the import path.
        save_code: "needed" packs the sources of your own that acting and the env need, for
            programs that cannot import them. False packs only `code_paths`.
        secrets: More config keys whose values are secret. Like the keys that look secret, their
            values are replaced in the model's copy of the checkpoint.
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
    finds_needed = checked("save_code", save_code, SaveCode) is not False
    explicit = read_code_paths(checked_code_paths(code_paths))
    packer = Packer(explicit, finds_needed=finds_needed)
    clues = Clues.of(checked_secret_keys(secrets))

    with tempfile.TemporaryDirectory() as download:
        folder = local_folder(checkpoint, Path(download))
        source = checkpoint_in(folder)
        if source.name == CHECKPOINT_FOLDER and (source.parent / MLMODEL).is_file():
            folder = source.parent  # As from `load_checkpoint`: its model has its code.
        if target.resolve().is_relative_to(source.resolve()):
            raise ArgumentError(f"{path} is inside the checkpoint. Save the model elsewhere.")
        description = describe_checkpoint(source)
        pack = _pack(packer, folder, source, keeps_code=finds_needed)
        extra = _requirement_lines(extra_pip_requirements or ())
        description["requirements"] += _not_among(extra, pack.requirements) + extra
        if pip_requirements is not None:
            description["requirements"] = _requirement_lines(pip_requirements)

        # Built beside its place and then moved, so that a failure leaves no half of a model.
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            draft = Path(scratch) / "model"
            shutil.copytree(source, draft / CHECKPOINT_FOLDER, ignore=links_to_parents)
            write_files(pack.code.files, draft)
            write_metadata(
                draft,
                description,
                metadata=metadata,
                mlflow_model=mlflow_model,
                signature=signature,
            )
            withheld = withhold_secrets(draft, clues)
            if withheld.places:
                pack.warnings.append(withheld.notice)
            target.mkdir(exist_ok=True)
            for entry in draft.iterdir():
                entry.rename(target / entry.name)
    for warning in pack.warnings:
        warn(warning)
    if pack.announcement and pack.announcement not in _announced:
        _announced.add(pack.announcement)
        say(pack.announcement)


def _pack(packer: Packer, folder: Path, checkpoint: Path, *, keeps_code: bool) -> Pack:
    """A model that is saved again keeps its code, since the code here may be another."""
    kept = Code.in_folder(folder) if keeps_code and folder != checkpoint else Code({})
    pack = packer.pack(Pickles() if kept else pickles_in(checkpoint))
    pack.code = Code(kept.files | pack.code.files)
    pack.requirements += kept.requirements
    return pack


def _not_among(chosen: Sequence[str], found: Sequence[str]) -> list[str]:
    """The requirements that we found, without the packages for which the user has a line."""

    def name(line: str) -> str:
        return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", line)[0]).lower()

    return [line for line in found if name(line) not in map(name, chosen)]


def _requirement_lines(requirements: str | Sequence[str]) -> list[str]:
    if not isinstance(requirements, str):
        return list(requirements)
    if not Path(requirements).is_file():
        raise ArgumentError(
            f"There is no requirements file {requirements!r}. For one package, pass a list."
        )
    lines = map(str.strip, Path(requirements).read_text("utf-8-sig").splitlines())
    return [line for line in lines if line and not line.startswith("#")]
