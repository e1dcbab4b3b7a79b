"""From a model folder on this machine to a policy."""

import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from rl_tracking.errors import CheckpointError
from rl_tracking.flavor._code import code_in, pickles_in
from rl_tracking.flavor._format import checkpoint_in
from rl_tracking.flavor._onnx import export_in
from rl_tracking.flavor._withheld import Withheld, with_secrets
from rl_tracking.packing import (
    CODE_FOLDER,
    Code,
    Pickles,
    borrowed_modules,
    install,
    module_of,
    references_of,
    sources_in_use,
    warn_of_differences,
)
from rl_tracking.packing.withholding import variables_in
from rl_tracking.policy import ModuleChoice, Policy, load_policy
from rl_tracking.runtime import load_exported
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.text import listed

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
    # pyfunc adds the folder itself, where it would be found for every later model.
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(folder, CODE_FOLDER)]
    with tempfile.TemporaryDirectory(prefix="rl-tracking-") as scratch:
        # A module may use a secret if it is there, as to download its backbone.
        has_any = Withheld.of(checkpoint_in(folder)).places.keys() & os.environ.keys()
        checkpoint, code = prepare(with_secrets(folder, Path(scratch))[0] if has_any else folder)
        policy = load_policy(checkpoint, module, code)
        if withheld := Withheld.of(checkpoint).places:
            _warn_of_placeholders(checkpoint, code, withheld)
        borrowed = borrowed_modules(code, lambda: _modules_to_act(checkpoint))
    if borrowed:
        raise CheckpointError(
            f"This checkpoint does not carry {listed(borrowed)}, and would run the code of that "
            "name that another model has brought. Load it in a new process that can import its "
            "own, or first give it its code with save_model(checkpoint, folder, code_paths=[...])."
        )
    return policy


def _warn_of_placeholders(checkpoint: Path, code: Code, places: Mapping[str, str]) -> None:
    """Say if the policy's own code lacks a value, which may have been no secret after all."""
    sources, modules = sources_in_use(code), _modules_to_act(checkpoint)
    files = {name: data for name, data in sources.items() if module_of(name) in modules}
    files |= {str(number): part for number, part in enumerate(pickles_in(checkpoint).parts)}
    if missing := sorted(variables_in(files) & places.keys()):
        _notices.warn(
            f"This policy's own code lacks a secret, in {listed([places[v] for v in missing])}. "
            f"If its actions depend on that, set the environment variable {listed(missing)}."
        )


def _modules_to_act(checkpoint: Path) -> set[str]:
    return references_of(Pickles(parts=pickles_in(checkpoint).parts)).modules


def prepare(folder: Path) -> tuple[Path, Code]:
    """Make the code that a model carries importable, and return its checkpoint and that code."""
    checkpoint = checkpoint_in(folder)
    require_permission()
    install(code := code_in(folder))
    warn_of_differences(code, sys.modules)
    return checkpoint, code
