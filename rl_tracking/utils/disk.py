"""The one rule for free disk: checkpoints that only we want take at most a quarter of it."""

import math
import shutil
from pathlib import Path

_OUR_SHARE = 0.25


def room_for(folder: Path, size: int, *, held: int = 0, reserved: int = 0) -> float:
    """How many checkpoints of `size` bytes we may keep on a folder's disk, with those `held` now.

    The space of `reserved` more is left to the user first.
    """
    try:
        disk = shutil.disk_usage(folder)
    except OSError:
        return math.inf
    if not (disk.total and size):  # Some mounts, as of a bucket, report no size.
        return math.inf
    return max(0.0, _OUR_SHARE * (disk.free / size + held - reserved))
