"""`log_artifact`, which may be called in any process of a trial."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl_tracking.errors import ArgumentError
from rl_tracking.rllib import is_worker
from rl_tracking.tracking.media import _mailbox as mailbox
from rl_tracking.tracking.media._items import Item, Kind, is_missing_path, item_of
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.text import error_text

open_loops: list[Callable[[Item], None]] = []  # This process's `start_run` blocks, innermost last
_notices = Notices()
_told: set[str] = set()


def log_artifact(name: str, value: Any) -> None:
    """Put an image, a video, a figure, a table, text or a file on the current trial's run.

    Call it in a trial, in an RLlib callback on any node, or in a `start_run` block. It copies the
    value and returns; the driver encodes it. It never raises, and warns of what it leaves out.

    Args:
        name: A path inside the run, such as "plots/q_values". With a suffix, such as ".png" or
            ".npy", the file has exactly this name, and a later call replaces it.
        value: An array, a PIL image, a Matplotlib or Plotly figure, a list of frames, a DataFrame,
            text, bytes, a dict, or the path of a file or folder. At most 100 MB before encoding.
    """
    try:
        if not _deliver(item_of(name, value)):
            message = (
                f"log_artifact({name!r}) logs nothing here. Call it in a trial of a sweep with "
                "MLflowRLCallback or in one of its runners, or in a start_run block. A worker of "
                "Ray Train is no part of a trial: have it report the value to the trial."
            )
            _notices.warn(message, "no run")
            tell_the_user(message, "no run")
        elif is_missing_path(value):
            where = Path(value).absolute()
            tell_the_user(f"The artifact {name!r} is only text: there is no file {where}.", "text")
    except Exception as error:
        reason = error_text(error, plain=ArgumentError)
        tell_the_user(f"The artifact {name!r} is left out: {reason}.", reason[:12])


def _deliver(item: Item) -> bool:
    if open_loops:
        open_loops[-1](item)
        return True
    return mailbox.is_connected() and is_worker() and mailbox.post(item)


def tell_the_user(message: str, cause: str) -> None:
    """Warn once, in the driver if it can be reached. A worker's own log is easily missed."""
    if cause not in _told or open_loops:
        _told.add(cause)
        with _notices.guard("passing a warning on"):
            if _deliver(Item(Kind.NOTICE, message)):
                return
        _notices.warn(message, cause)
