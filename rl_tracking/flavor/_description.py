"""What a model's metadata says about a checkpoint, gathered where the checkpoint was made."""

import platform
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from rl_tracking._notices import logger
from rl_tracking.flavor._tensors import tensors_of
from rl_tracking.policy import (
    CONSTRUCTOR,
    ENV_TO_MODULE,
    Kind,
    kind_of,
    pipeline_parent,
    read_spaces_only,
)

_RLLIB_PACKAGES = ("ray[rllib]", "torch", "gymnasium", "numpy")
_PACKAGES = {"new-stack": _RLLIB_PACKAGES, "old-stack": _RLLIB_PACKAGES, "other": ("ray[tune]",)}


def describe_checkpoint(checkpoint_dir: Path) -> dict[str, Any]:
    """JSON-able facts for `write_metadata`. It is quick, and never raises."""
    kind: Kind = "other"
    signature = None
    try:
        kind = kind_of(Path(checkpoint_dir))
        if kind == "new-stack":
            signature = _signature(Path(checkpoint_dir))
    except Exception:
        logger.debug("No signature for %s", checkpoint_dir, exc_info=True)
    return {
        "kind": kind,
        "signature": signature,
        "python": platform.python_version(),
        "requirements": [_pinned(package) for package in _PACKAGES[kind]],
    }


def _signature(checkpoint: Path) -> dict[str, Any] | None:
    parent = pipeline_parent(checkpoint)
    if parent is None:
        return None
    stored = read_spaces_only(parent / ENV_TO_MODULE / CONSTRUCTOR)
    (observation_space, action_space), _ = stored["ctor_args_and_kwargs"]
    inputs, outputs = tensors_of(observation_space), tensors_of(action_space)
    return {"inputs": inputs, "outputs": outputs} if inputs and outputs else None


@cache
def _pinned(package: str) -> str:
    try:
        version = metadata.version(package.partition("[")[0])
    except metadata.PackageNotFoundError:
        return package
    return f"{package}=={version.partition('+')[0]}"  # PyPI has no local builds such as +cpu.
