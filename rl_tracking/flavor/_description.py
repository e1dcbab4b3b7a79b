"""What a model's metadata says about a checkpoint, gathered where the checkpoint was made."""

import platform
from collections.abc import Mapping
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from rl_tracking.flavor._tensors import tensors_of
from rl_tracking.policy import (
    CONSTRUCTOR,
    ENV_TO_MODULE,
    MODULES,
    Kind,
    kind_of,
    pipeline_parent,
    read_settings,
    read_spaces_only,
)
from rl_tracking.results import is_multi_agent, module_ids, trained_modules
from rl_tracking.rllib import WARM_START
from rl_tracking.utils.notices import logger
from rl_tracking.utils.text import shortened, storable

TRAINED_TAG = "trained_modules"
_RLLIB_PACKAGES = ("ray[rllib]", "torch", "gymnasium", "numpy")
_PACKAGES = {"new-stack": _RLLIB_PACKAGES, "old-stack": _RLLIB_PACKAGES, "other": ("ray[tune]",)}


def describe_checkpoint(checkpoint_dir: Path, *, may_run_code: bool = True) -> dict[str, Any]:
    """JSON-able facts for `write_metadata`. It is quick, and never raises."""
    kind: Kind = "other"
    signature, trained, parent = None, None, None
    try:
        kind = kind_of(Path(checkpoint_dir))
        if kind == "new-stack":
            signature = _signature(Path(checkpoint_dir))
            trained = _trained(Path(checkpoint_dir), may_run_code)
            parent = _parent(Path(checkpoint_dir))
    except Exception:
        logger.debug("No signature for %s", checkpoint_dir, exc_info=True)
    return {
        "kind": kind,
        "signature": signature,
        **({} if trained is None else {"trained_modules": trained}),
        **({} if parent is None else {WARM_START: parent}),
        "python": platform.python_version(),
        "requirements": [pinned(package) for package in _PACKAGES[kind]],
    }


def tags_of(description: Mapping[str, Any]) -> dict[str, str]:
    """The tags that a version gets from its checkpoint's description."""
    texts = {
        TRAINED_TAG: ", ".join(description.get("trained_modules") or ()),
        WARM_START: description.get(WARM_START),
    }
    return {tag: shortened(storable(text), 1000) for tag, text in texts.items() if text}


def _parent(checkpoint: Path) -> str | None:
    """What it has trained on from. A warm start that took place leaves a function of this name."""
    if b"warm_start_done" not in (checkpoint / CONSTRUCTOR).read_bytes():
        return None
    parent = read_settings(checkpoint, read_spaces_only).get(WARM_START)
    return parent if isinstance(parent, str) else None


def _trained(checkpoint: Path, may_run_code: bool) -> list[str] | None:
    """The modules that learn, or None for a single agent."""
    settings = read_settings(checkpoint, read_spaces_only)
    if not is_multi_agent(settings):
        return None
    if callable(settings.get("policies_to_train")):  # So far, that is only its stand-in.
        if not may_run_code:
            return []
        settings = read_settings(checkpoint)
    return trained_modules(settings, module_ids(settings))


def _signature(checkpoint: Path) -> dict[str, Any] | None:
    parent = pipeline_parent(checkpoint)
    if parent is None:  # An offline algorithm has no pipelines.
        file = checkpoint / MODULES / "default_policy" / CONSTRUCTOR
        if not file.is_file():
            return None
        _, module = read_spaces_only(file)["ctor_args_and_kwargs"]
        settings = read_settings(checkpoint, read_spaces_only)
        observation_space = settings.get("observation_space") or module["observation_space"]
        action_space = settings.get("action_space") or module["action_space"]
    else:
        stored = read_spaces_only(parent / ENV_TO_MODULE / CONSTRUCTOR)
        (observation_space, action_space), _ = stored["ctor_args_and_kwargs"]
    inputs, outputs = tensors_of(observation_space), tensors_of(action_space)
    return {"inputs": inputs, "outputs": outputs} if inputs and outputs else None


@cache
def pinned(package: str) -> str:
    try:
        version = metadata.version(package.partition("[")[0])
    except metadata.PackageNotFoundError:
        return package
    return f"{package}=={version.partition('+')[0]}"  # PyPI has no local builds such as +cpu.
