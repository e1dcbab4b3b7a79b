"""Taking a checkpoint's files before Tune's `num_to_keep` deletes them."""

from pathlib import Path
from typing import Any

from rl_tracking.delivery._writer import link_tree


def secure(checkpoint: Any, folder: Path) -> None:
    if checkpoint.filesystem.type_name == "local":
        link_tree(Path(checkpoint.path), folder)
    else:
        checkpoint.to_directory(folder)
