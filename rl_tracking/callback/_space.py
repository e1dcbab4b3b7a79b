"""How many more checkpoints fit into Tune's storage. Only a local disk has a size that we know."""

import math
import shutil
from pathlib import Path

from ray.tune import Checkpoint
from ray.tune.experiment import Trial

from rl_tracking.callback._tune_internals import CheckpointList
from rl_tracking.delivery import bytes_in


def saves_to_come(trial: Trial, saved: int) -> int:
    """For how many of the user's own checkpoints to leave room, given the number that it has."""
    if trial.is_finished():
        return 0
    if not trial.checkpoint_freq:
        return int(bool(trial.checkpoint_at_end))
    keep = CheckpointList(trial).config.num_to_keep or 0
    # Tune deletes the oldest only after the next is there. We look again at each save.
    return 2 if saved < keep else 1


class Space:
    """The free space of Tune's storage, counted in checkpoints."""

    def __init__(self) -> None:
        self._folder: Path | None = None
        self._checkpoint_bytes = 0

    def measure(self, checkpoint: Checkpoint) -> None:
        if checkpoint.filesystem.type_name == "local":
            self._folder = Path(checkpoint.path).parents[1]
            self._checkpoint_bytes = bytes_in(Path(checkpoint.path))

    def room(self) -> float:
        if self._folder is None or not self._checkpoint_bytes:
            return math.inf
        disk = shutil.disk_usage(self._folder)
        # Some mounts, as of a bucket, report no size.
        return disk.free / self._checkpoint_bytes if disk.total else math.inf
