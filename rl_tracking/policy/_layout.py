"""Where RLlib keeps things in a checkpoint folder. Nothing here opens a pickle."""

import json
from pathlib import Path
from typing import Any, Literal

from rl_tracking.errors import CheckpointError

Kind = Literal["new-stack", "old-stack", "other"]

MARKER = "rllib_checkpoint.json"
CONSTRUCTOR = "class_and_ctor_args.pkl"
ALGORITHM_STATE = "algorithm_state.pkl"
MODULES = "learner_group/learner/rl_module"
ENV_TO_MODULE = "env_to_module_connector"
MODULE_TO_ENV = "module_to_env_connector"
MODULE_STATE = "module_state"
PIPELINES = ENV_TO_MODULE, MODULE_TO_ENV
# With a local runner; without one; and offline algorithms, whose only runner evaluates.
_PIPELINE_PARENTS = ("env_runner", ".", "eval_env_runner")


def kind_of(checkpoint: Path) -> Kind:
    if "policy_ids" in _marker(checkpoint):
        return "old-stack"
    if (checkpoint / MARKER).exists() or (checkpoint / MODULES).is_dir():
        return "new-stack"
    return "other"


def require_new_stack(checkpoint: Path) -> None:
    """Raise a CheckpointError that names the fix, unless the checkpoint can act."""
    if not checkpoint.is_dir():
        raise CheckpointError(f"There is no checkpoint folder at {checkpoint}.")
    kind = kind_of(checkpoint)
    if kind == "old-stack":
        raise CheckpointError(
            "This checkpoint is from RLlib's old API stack, and only the new one can act here. "
            "Get it with load_checkpoint() and pass it to Algorithm.from_checkpoint(), "
            "or train on the new stack, which is RLlib's default."
        )
    if kind == "other":
        raise CheckpointError(
            f"{checkpoint} is not the checkpoint of an RLlib algorithm (it has no {MARKER}), "
            "so it cannot act. load_checkpoint() returns the files of any trainable."
        )


def pipeline_parent(checkpoint: Path) -> Path | None:
    """The folder that holds both connector pipelines, if any was saved."""
    for name in _PIPELINE_PARENTS:
        if (checkpoint / name / ENV_TO_MODULE).is_dir():
            return checkpoint / name
    return None


def needed_to_act(name: str) -> bool:
    """Whether loading a policy may read the file at this path within a checkpoint."""
    if name in (MARKER, CONSTRUCTOR, ALGORITHM_STATE) or name.startswith("env_runner/state."):
        return True
    *folders, file = name.split("/")
    if ENV_TO_MODULE in folders or MODULE_TO_ENV in folders:
        is_pipeline = folders[-1] in PIPELINES
        return file == CONSTRUCTOR if is_pipeline else file.startswith("state.")
    return name.startswith(f"{MODULES}/") and file != "metadata.json"


def written_by(checkpoint: Path) -> str | None:
    """The release of Ray that wrote the checkpoint."""
    return _marker(checkpoint).get("ray_version")


def _marker(checkpoint: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((checkpoint / MARKER).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
