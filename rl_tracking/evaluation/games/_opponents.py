"""From `opponent=` to the one opponent that every checkpoint meets."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_tracking.errors import ArgumentError, CheckpointError, NotFoundError
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation._sources import Finder
from rl_tracking.evaluation.workers._batch import Opponent
from rl_tracking.evaluation.workers._files import parcel_of
from rl_tracking.evaluation.workers._roster import Roster
from rl_tracking.flavor import checkpoint_in, require_permission
from rl_tracking.policy import MODULES, require_new_stack
from rl_tracking.utils.secrets import masked

RANDOM = "random"


def find_opponent(options: EvaluationOptions, roster: Roster) -> Opponent | None:
    """The opponent that `options` names, if any. A module id is looked up in the roster."""
    given = options.opponent
    if given is None:
        return None
    if callable(given):
        return Opponent(getattr(given, "__name__", type(given).__name__), function=given)
    if given == RANDOM:  # Also where a module has that name: RLlib's own ignores masks.
        return Opponent(RANDOM)
    known: set[str] = set()
    for index in reversed(range(len(roster.candidates))) if isinstance(given, str) else ():
        with suppress(CheckpointError):
            known |= roster.read(index, lambda _, checkpoint: _module_ids(checkpoint))
            if given in known:  # The last that has it, since each may have its own weights.
                name = f"{given} of {roster.candidates[index].label}"
                return Opponent(name, roster.parcel(index), given)
    return _checkpoint(given, options, known)


def _module_ids(checkpoint: Path) -> set[str]:
    return {entry.name for entry in (checkpoint / MODULES).iterdir() if entry.is_dir()}


def _checkpoint(given: Any, options: EvaluationOptions, modules: set[str]) -> Opponent:
    try:
        found = Finder(options.tracking_uri, options.registry_uri).find(given)
    except (NotFoundError, ArgumentError) as error:
        is_path = isinstance(given, str | os.PathLike) and {"/", os.sep} & set(os.fspath(given))
        listed = f" ({', '.join(sorted(modules))})" if modules else ""
        cause = f" {error}" if is_path else ""
        raise ArgumentError(
            f"opponent={masked(repr(given))} is not valid: give 'random', a module id{listed}, a "
            f"checkpoint's path, a model URI, or func(observation) -> action.{cause}"
        ) from None
    if len(found) > 1:
        raise ArgumentError(
            f"opponent={masked(repr(given))} names {len(found)} checkpoints. Name one, such as "
            f"{found[-1].label!r}, or let them all play each other with rate_checkpoints."
        )
    require_permission()
    with tempfile.TemporaryDirectory(prefix="rl_tracking_") as scratch:
        folder = found[0].fetch(Path(scratch))
        require_new_stack(checkpoint := checkpoint_in(folder))
        # It plays as the checkpoints do, if it has their module.
        has_it = isinstance(options.module, str) and options.module in _module_ids(checkpoint)
        return Opponent(found[0].label, parcel_of(folder), options.module if has_it else None)
