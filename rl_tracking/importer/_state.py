"""What Tune's experiment_state-*.json says about each trial. A folder can do without it."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from rl_tracking.importer._safe_unpickle import plain_values
from rl_tracking.importer._text import open_text
from rl_tracking.utils.notices import Notices

STATE_FILES = "experiment_state-*.json"


@dataclass(frozen=True)
class SavedTrial:
    """What Tune's state says of one trial."""

    id: str
    algorithm: str
    custom_name: str | None
    searched: list[str]
    status: str
    # For each checkpoint folder's name, the iteration and timestamp of its result
    checkpoints: dict[str, tuple[Any, Any]]


def read_state(folder: Path, notices: Notices) -> dict[str, SavedTrial]:
    """Tune's saved trials, by their folders' names. Of several files, the last one wins."""
    trials: dict[str, SavedTrial] = {}
    for path in sorted(folder.glob(STATE_FILES)):
        try:
            with open_text(path) as file:
                state = json.load(file)
            # Ray before 2.7 kept one record for each trial, under another key.
            pairs = state.get("trial_data") or [(each, {}) for each in state.get("checkpoints", [])]
            for pair in pairs:
                trial, run = (json.loads(part) if isinstance(part, str) else part for part in pair)
                if logdir := trial.get("relative_logdir") or trial.get("logdir"):
                    name = _posix(logdir).name
                    trials[name] = _saved_trial(trial, run, name)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            notices.warn(f"{path} cannot be read ({error}), so the trials' own files are used.")
    return trials


def _posix(path: str) -> PurePosixPath:
    return PurePosixPath(path.replace("\\", "/"))


def _saved_trial(trial: dict[str, Any], run: dict[str, Any], folder_name: str) -> SavedTrial:
    checkpoints = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        manager = plain_values(bytes.fromhex(run["checkpoint_manager"]["value"]))
        for saved in manager._checkpoint_results:  # noqa: SLF001  (As the file has it)
            path, metrics = _posix(saved.checkpoint.path), saved.metrics
            if path.parent.name == folder_name:  # PBT hands a trial its donor's checkpoint.
                checkpoints[path.name] = metrics.get("training_iteration"), metrics.get("timestamp")
    return SavedTrial(
        id=str(trial["trial_id"]),
        algorithm=str(trial["trainable_name"]),
        custom_name=trial.get("custom_trial_name"),
        searched=list(trial.get("evaluated_params") or ()),
        status=str(trial.get("status")),
        checkpoints=checkpoints,
    )
