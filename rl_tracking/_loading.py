"""`load_model`. For an exported policy it imports nothing but NumPy and ONNX Runtime."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, cast

from rl_tracking.errors import ArgumentError

if TYPE_CHECKING:
    from ray.tune import Checkpoint

    from rl_tracking.policy import ModuleChoice, Policy


def load_model(
    uri: "str | os.PathLike[str] | Checkpoint",
    *,
    module: "ModuleChoice" = None,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
) -> "Policy":
    """The policy in a `models:/` or `runs:/` URI, a folder, a Checkpoint or an exported .onnx file.

    `module` says who plays in a multi-agent env: one module id for every agent, a dict by agent
    id, or "training" for the training mapping. By default, the one trained module has each seat
    that training sometimes gave it, and other seats are mapped as in training.

    Checkpoints are pickles, and loading one runs its code: load only what you trust.
    """
    file = _exported_file(uri)
    if file:
        from rl_tracking.runtime import load_exported

        return cast("Policy", load_exported(file, module))
    try:
        from rl_tracking.registry import load_stored
    except ModuleNotFoundError as error:
        raise ArgumentError(
            f"Only a local .onnx file loads without rl_tracking's dependencies, and {error.name} "
            "is missing. Install them, or make such a file with `rl-tracking export`."
        ) from error
    return load_stored(uri, module, tracking_uri, registry_uri)


def _exported_file(uri: object) -> Path | None:
    if not isinstance(uri, str | os.PathLike) or hasattr(uri, "to_directory"):
        return None
    path, is_uri = Path(uri).expanduser(), re.match(r"\w{2,}:/", str(uri))
    return path if path.suffix.lower() == ".onnx" and not (is_uri or path.is_dir()) else None
