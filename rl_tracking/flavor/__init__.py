"""The stored model format: an MLflow model around a Tune checkpoint.

    MLmodel             the pyfunc flavor, ours with its format version, and the signature
    requirements.txt    also as conda.yaml and python_env.yaml
    wheels/             this package, which no index serves
    code/, packed*      the user's code; `rl_tracking.packing` has its layout
    checkpoint/         the checkpoint's files, with placeholders for its secrets

Importing this package imports neither MLflow, Ray nor torch.
"""

from pathlib import Path
from typing import Any

from rl_tracking.flavor._format import (
    CHECKPOINT_FOLDER,
    MLMODEL,
    checkpoint_in,
    export_in,
    save_export,
    write_metadata,
)
from rl_tracking.flavor._opening import (
    code_in,
    load_model_folder,
    local_folder,
    pickles_in,
    prepare,
    require_permission,
)
from rl_tracking.flavor._saving import describe_checkpoint, save_model, tags_of
from rl_tracking.flavor._withheld import (
    WITHHELD_FILE,
    WITHHELD_KEYS,
    WITHHELD_TAG,
    Withheld,
    with_secrets,
    withhold_secrets,
)

__all__ = [
    "CHECKPOINT_FOLDER",
    "MLMODEL",
    "WITHHELD_FILE",
    "WITHHELD_KEYS",
    "WITHHELD_TAG",
    "Withheld",
    "checkpoint_in",
    "code_in",
    "describe_checkpoint",
    "export_in",
    "load_model_folder",
    "local_folder",
    "pickles_in",
    "prepare",
    "require_permission",
    "save_export",
    "save_model",
    "tags_of",
    "with_secrets",
    "withhold_secrets",
    "write_metadata",
]


def _load_pyfunc(path: str) -> Any:
    """MLflow's entry point. Every stored model names this module, so it cannot move."""
    from rl_tracking.flavor._pyfunc import PyfuncPolicy

    return PyfuncPolicy(load_model_folder(Path(path)))
