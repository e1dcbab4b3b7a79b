"""What a checkpoint's folder tells without being loaded: its layout, its config and its weights."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np

from rl_tracking.errors import CheckpointError
from rl_tracking.policy._unpickling import read_arrays, read_spaces_only, read_tolerantly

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


def read_settings(
    checkpoint: Path, read: Callable[[Path], Any] = read_tolerantly
) -> dict[str, Any]:
    """The config's attributes by name. Classes that cannot be imported here are `Absent`."""
    (config, *_), _ = read(checkpoint / CONSTRUCTOR)["ctor_args_and_kwargs"]
    return dict(config if isinstance(config, dict) else vars(config))


def env_spaces(checkpoint: Path, read: Callable[[Path], Any] = read_spaces_only) -> tuple[Any, Any]:
    """The env's observation and action space. By default, no code of the checkpoint's runs."""
    parent = pipeline_parent(checkpoint)
    if parent is not None:
        stored = read(parent / ENV_TO_MODULE / CONSTRUCTOR)
        (observations, actions), _ = stored["ctor_args_and_kwargs"]
        return observations, actions
    # An offline algorithm has no pipelines.
    stored = read(checkpoint / MODULES / "default_policy" / CONSTRUCTOR)
    _, module = stored["ctor_args_and_kwargs"]
    settings = read_settings(checkpoint, read)
    return (
        settings.get("observation_space") or module["observation_space"],
        settings.get("action_space") or module["action_space"],
    )


def has_independent_modules(checkpoint: Path) -> bool:
    """Whether each module acts without the others, as it does unless they share an encoder."""
    kind = read_spaces_only(checkpoint / MODULES / CONSTRUCTOR)["class"]
    return bool(kind.__name__ == "MultiRLModule")


def read_iteration(checkpoint: Path) -> int | None:
    """How many iterations had been trained, if the checkpoint's files say so."""
    with suppress(CheckpointError, LookupError, TypeError):
        return int(read_spaces_only(checkpoint / ALGORITHM_STATE)["training_iteration"])
    return None


def weights_not_finite(checkpoint: Path) -> str | None:
    """The name of a weight that is NaN or infinite. None also if the weights cannot be read."""
    with suppress(CheckpointError, LookupError, TypeError, AttributeError):
        for module, weights in _weights_in(checkpoint):
            for name, array in weights.items():
                if isinstance(array, np.ndarray) and array.dtype.kind == "f" and _is_broken(array):
                    return f"{module}/{name}"
    return None


def require_finite_weights(checkpoint: Path) -> None:
    name = weights_not_finite(checkpoint)
    if name:
        raise CheckpointError(
            f"The checkpoint's weights are not finite, as in {name}, so training had diverged. "
            "Use an earlier checkpoint."
        )


def _weights_in(checkpoint: Path) -> Iterator[tuple[str, Any]]:
    for file in sorted(checkpoint.glob(f"{MODULES}/*/{MODULE_STATE}.*")):
        yield file.parent.name, read_arrays(file)
    for file in sorted(checkpoint.glob("policies/*/policy_state.pkl")):  # The old API stack
        yield file.parent.name, read_spaces_only(file)["weights"]


def _is_broken(array: Any) -> bool:
    if np.isfinite(array).all():
        return False
    is_mask = (array == 0).any() and ((array == 0) | (array == -np.inf)).all()  # Of attention
    return not is_mask
