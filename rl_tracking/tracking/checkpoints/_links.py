"""Taking a checkpoint's files before Tune's `num_to_keep` deletes them."""

import shutil
from pathlib import Path
from typing import Any

from rl_tracking.delivery import link_tree


def link_checkpoint(checkpoint: Any, folder: Path) -> None:
    if checkpoint.filesystem.type_name == "local":
        link_tree(Path(checkpoint.path), folder)
    else:
        checkpoint.to_directory(folder)


def detach_forgotten(storage: Any) -> None:
    """Turn hard links into copies, in the checkpoints that a trial is about to write again.

    After a kill, Tune's state may not know its newest checkpoints, and it reuses their folders.
    Our links to them, in whichever journal, would then hold later weights than their score.
    """
    if storage.storage_filesystem.type_name != "local" or not storage.trial_dir_name:
        return
    for folder in Path(storage.trial_fs_path).glob("checkpoint_*"):
        if folder.name > storage.checkpoint_dir_name:
            for path in list(folder.rglob("*")):
                if path.is_file() and path.stat().st_nlink > 1:
                    Path(shutil.copy2(path, folder / ".copy")).replace(path)
