"""Which result each of a trial's checkpoints belongs to.

Since Ray 2.7 the number in `checkpoint_000003` counts saves, so it is never used to guess.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_tracking.importer._left_out import LeftOut, Reason, why_unreadable
from rl_tracking.importer._results import Mark
from rl_tracking.importer._safe_unpickle import plain_values
from rl_tracking.policy import ALGORITHM_STATE, MARKER

_NAME = re.compile(r"checkpoint_(\d+)")
_OLD_RAY_MARKER = ".is_checkpoint"
_MARKERS = (ALGORITHM_STATE, _OLD_RAY_MARKER, MARKER)


def looks_like_checkpoint(folder: Path) -> bool:
    has_tunes_name = re.match(r"checkpoint_(?:-?\d|tmp)", folder.name)
    return bool(has_tunes_name) or any(os.access(folder / name, os.F_OK) for name in _MARKERS)


def _files(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def _why_not_copied(checkpoint: Path) -> Reason | None:
    for path in (checkpoint, *checkpoint.rglob("*")):
        if reason := why_unreadable(path):
            return reason
    return None if _files(checkpoint) else Reason.UNPAIRED_CHECKPOINT


def _pickled(path: Path, key: str) -> Any:
    values = plain_values(path.read_bytes()) if path.is_file() else None
    return values.get(key) if isinstance(values, dict) else None


def _own_iteration(checkpoint: Path, earlier: Path | None) -> Any:
    """The iteration that a checkpoint itself names, for one that Tune's state does not list."""
    # Before Ray 2.7, a file said the iteration. So did the name, unless a function chose it.
    for metadata in checkpoint.glob("*.tune_metadata"):
        if (iteration := _pickled(metadata, "iteration")) is not None:
            return iteration
    number = int(checkpoint.name.partition("_")[2])
    if any((checkpoint / name).exists() for name in (_OLD_RAY_MARKER, f"checkpoint-{number}")):
        return number
    if earlier and _files(earlier) - _files(checkpoint):  # A kill came while it was being written.
        return None
    return _pickled(checkpoint / ALGORITHM_STATE, "training_iteration")


def pair_checkpoints(
    folder: Path, marks: Sequence[Mark], saved: Mapping[str, tuple[Any, Any]], left_out: LeftOut
) -> dict[int, Path]:
    """The checkpoints that are still there, by the position of their result."""
    # If a restore used a name again, the folder holds the later weights.
    named = {mark.checkpoint: place for place, mark in enumerate(marks) if mark.checkpoint}
    by_iteration: dict[Any, list[int]] = {}
    for place, mark in enumerate(marks):
        by_iteration.setdefault(mark.iteration, []).append(place)
    paired: dict[int, Path] = {}
    earlier = None
    for checkpoint in sorted(folder.iterdir()):
        name = checkpoint.name
        if not ((_NAME.fullmatch(name) or name in named) and checkpoint.is_dir()):
            continue
        if reason := _why_not_copied(checkpoint):
            left_out.add(checkpoint, reason)
            continue
        if name in named:
            places = [named[name]]
        else:
            iteration, timestamp = saved.get(name, (None, None))
            if not isinstance(iteration, int):
                iteration = _own_iteration(checkpoint, earlier)
            places = by_iteration.get(iteration, []) if isinstance(iteration, int) else []
            if len(places) > 1:  # A retry or PBT made this iteration come round again.
                places = [place for place in places if marks[place].timestamp == timestamp]
        if len(places) == 1:
            paired[places[0]] = earlier = checkpoint
    for checkpoint in paired.values():
        left_out.take_back(checkpoint)
    return paired
