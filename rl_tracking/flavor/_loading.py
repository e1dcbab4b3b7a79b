"""From a model folder on this machine to a policy."""

import os
import sys
from pathlib import Path
from typing import cast

from rl_tracking._notices import Notices
from rl_tracking._text import listed
from rl_tracking.errors import CheckpointError
from rl_tracking.flavor._code import code_in, pickles_in
from rl_tracking.flavor._format import checkpoint_in
from rl_tracking.flavor._onnx import export_in
from rl_tracking.packing import (
    CODE_FOLDER,
    Code,
    Pickles,
    borrowed_modules,
    install,
    references_of,
    warn_of_differences,
)
from rl_tracking.policy import ModuleChoice, Policy, load_policy
from rl_tracking.runtime import load_exported

_SWITCHES = ("MLFLOW_ALLOW_MODEL_CODE_EXECUTION", "MLFLOW_ALLOW_PICKLE_DESERIALIZATION")
_notices = Notices()


def require_permission() -> None:
    """Honour MLflow's switches, also where its release is older than they are."""
    off = [name for name in _SWITCHES if (os.environ.get(name) or "1").lower() not in ("1", "true")]
    if off:
        raise CheckpointError(
            f"An RLlib checkpoint is made of pickles, which run code, and {' and '.join(off)} "
            "forbids that. If you trust the model, set that environment variable to 'true'."
        )


def load_model_folder(folder: Path, module: ModuleChoice = None) -> Policy:
    """Load a model folder, or a bare checkpoint. The folder may then be deleted."""
    if file := export_in(folder):
        return cast(Policy, load_exported(file, module))
    checkpoint, code = prepare(folder)
    policy = load_policy(checkpoint, module, code)
    if borrowed := borrowed_modules(code, lambda: _modules_to_act(checkpoint)):
        _notices.warn(
            f"This checkpoint does not carry {listed(borrowed)}, and runs the code of that name "
            "that another model has brought. If that is not meant, load it in a new process."
        )
    return policy


def _modules_to_act(checkpoint: Path) -> set[str]:
    return references_of(Pickles(parts=pickles_in(checkpoint).parts)).modules


def prepare(folder: Path) -> tuple[Path, Code]:
    """Make the code that a model carries importable, and return its checkpoint and that code."""
    checkpoint = checkpoint_in(folder)
    require_permission()
    # pyfunc adds the folder itself, where it would be found for every later model.
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(folder, CODE_FOLDER)]
    install(code := code_in(folder))
    warn_of_differences(code, sys.modules)
    return checkpoint, code
