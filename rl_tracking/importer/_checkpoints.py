"""Which result each of a trial's checkpoints belongs to.

The number in `checkpoint_000003` counts saves, not iterations, so it is never used to guess.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rl_tracking._notices import Notices
from rl_tracking.importer._results import Mark
from rl_tracking.importer._safe_unpickle import plain_values

_NAME = re.compile(r"checkpoint_(\d+)")
_RLLIB_STATE = "algorithm_state.pkl"
_OLD_RAY_MARKER = ".is_checkpoint"


def _files(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def _own_iteration(checkpoint: Path, earlier: Path | None) -> Any:
    """The iteration that a checkpoint itself names, for one that Tune's state does not list."""
    if (checkpoint / _OLD_RAY_MARKER).exists():  # Before Ray 2.7, the name was the iteration.
        return int(checkpoint.name.partition("_")[2])
    # A kill may have come while it was being written.
    if not (checkpoint / _RLLIB_STATE).is_file() or (
        earlier and _files(earlier) - _files(checkpoint)
    ):
        return None
    with (checkpoint / _RLLIB_STATE).open("rb") as file:
        state = plain_values(file)
    return state.get("training_iteration") if isinstance(state, dict) else None


def pair_checkpoints(
    folder: Path, marks: Sequence[Mark], saved: Mapping[str, tuple[Any, Any]], notices: Notices
) -> dict[int, Path]:
    """The checkpoints that are still there, by the position of their result."""
    # If a restore used a name again, the folder holds the later weights.
    named = {mark.checkpoint: place for place, mark in enumerate(marks) if mark.checkpoint}
    by_iteration: dict[Any, list[int]] = {}
    for place, mark in enumerate(marks):
        by_iteration.setdefault(mark.iteration, []).append(place)
    checkpoints = sorted(
        path
        for path in folder.iterdir()
        if (_NAME.fullmatch(path.name) or path.name in named) and path.is_dir() and _files(path)
    )
    paired, unpaired, earlier = {}, [], None
    for checkpoint in checkpoints:
        iteration, timestamp = saved.get(checkpoint.name, (None, None))
        if checkpoint.name in named:
            places = [named[checkpoint.name]]
        else:
            if not isinstance(iteration, int):
                iteration = _own_iteration(checkpoint, earlier)
            places = by_iteration.get(iteration, []) if isinstance(iteration, int) else []
            if len(places) > 1:  # A retry or PBT made this iteration come round again.
                places = [place for place in places if marks[place].timestamp == timestamp]
        if len(places) == 1:
            paired[places[0]], earlier = checkpoint, checkpoint
        else:
            unpaired.append(checkpoint.name)
    if unpaired:
        names = ", ".join(unpaired[:3]) + (f" and {len(unpaired) - 3} more" * (len(unpaired) > 3))
        notices.warn(
            f"{folder}: left out, as incomplete or not traceable to one result: {names}. "
            "rl_tracking.log_model registers a checkpoint without a score."
        )
    return paired
