"""From a model folder on this machine to a policy."""

import atexit
import shutil
import sys
import tempfile
from pathlib import Path

from rl_tracking.flavor._format import CODE_FOLDER, checkpoint_in
from rl_tracking.policy import ModuleChoice, Policy, load_policy


def load_model_folder(folder: Path, module: ModuleChoice = None) -> Policy:
    """Load a model folder, or a bare checkpoint. The folder may then be deleted."""
    return load_policy(prepare(folder), module)


def prepare(folder: Path) -> Path:
    """Make the code that a model carries importable, and return its checkpoint."""
    checkpoint = checkpoint_in(folder)
    code = Path(folder) / CODE_FOLDER
    if checkpoint != Path(folder) and code.is_dir():
        # A copy, since that code may import more of itself after the folder is gone.
        copy = tempfile.mkdtemp(prefix="rl_tracking_code_")
        atexit.register(shutil.rmtree, copy, ignore_errors=True)
        shutil.copytree(code, copy, dirs_exist_ok=True)
        sys.path.insert(0, copy)
    return checkpoint
