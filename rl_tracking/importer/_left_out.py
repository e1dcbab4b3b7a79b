"""What lies below the given folder and is not imported, told in one warning for each reason."""

import os
from enum import Enum
from pathlib import Path

from rl_tracking.utils.text import listed

_REGISTER = "rl_tracking.log_model(PATH, registered_model_name=NAME) registers one without a score."


class Reason(Enum):
    """Why something is left out, and what the user can do about it."""

    UNREADABLE = "as it cannot be read", "Get the permission to read it, and import again."
    BROKEN_LINK = "as it links to nothing", "Restore what it points to, and import again."
    HIDDEN = "as hidden, though it holds results", "To import such a folder, give its own path."
    MLFLOWS = "as MLflow's own copy of results", "To import such a folder, give its own path."
    PACKED = (
        "as packed",
        "If it holds results or a checkpoint, put its contents in its place, and import again.",
    )
    RENAMED = (
        "as results under another name or in another place than Tune's",
        "Move each into a folder of its own, as result.json or progress.csv, and import again.",
    )
    LONGER_CSV = (
        "though it has more results than the result.json beside it",
        "To have it read instead, move result.json away and import again.",
    )
    EMPTY_RESULTS = "as it holds no results", "Its trial gets a run without metrics."
    NO_RESULTS = "as there is no result.json or progress.csv with it", ""
    TENSORBOARD = "as TensorBoard's files are not read", ""
    LONE_CHECKPOINT = "as a checkpoint with no results beside it", _REGISTER
    UNPAIRED_CHECKPOINT = "as incomplete or not traceable to one result", _REGISTER
    LOOSE_CHECKPOINT = (
        "as checkpoint files without a folder, as early releases of Ray wrote them",
        "Move each checkpoint-N and its checkpoint-N.* into checkpoint_N/, and import again.",
    )
    OTHER = "as neither results nor checkpoints", ""


def why_unreadable(path: Path) -> Reason | None:
    if os.access(path, os.R_OK):
        return None
    leads_nowhere = os.access(path.parent, os.X_OK) and not os.access(path, os.F_OK)
    return Reason.BROKEN_LINK if leads_nowhere else Reason.UNREADABLE


class LeftOut:
    """The files and folders that an import passes over."""

    def __init__(self) -> None:
        self._reasons: dict[Path, Reason] = {}

    def add(self, path: Path, reason: Reason) -> None:
        self._reasons[path] = reason

    def take_back(self, folder: Path) -> None:
        """Forget a folder and what is in it, because it is imported after all."""
        if self._reasons.pop(folder, None) is None:
            for path in folder.rglob("*"):
                self._reasons.pop(path, None)

    def warnings(self) -> list[str]:
        messages = []
        for reason in Reason:
            if paths := sorted(path for path, why in self._reasons.items() if why is reason):
                cause, advice = reason.value
                names = listed([*dict.fromkeys(path.name for path in paths)], 10)
                folders = listed([*dict.fromkeys(str(path.parent) for path in paths)])
                messages.append(f"Left out, {cause}: {names} (in {folders}). {advice}".rstrip())
        return messages
