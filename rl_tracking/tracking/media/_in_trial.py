"""What runs in any process of a trial: `log_artifact`, the alarm, and the watch on a trial."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_tracking.errors import ArgumentError
from rl_tracking.rllib import follow_trainable, is_worker, portable, worker_logs
from rl_tracking.store import any_thread_has_a_run
from rl_tracking.tracking.media import _transport as transport
from rl_tracking.tracking.media._items import Item, Kind, is_missing_path, item_of
from rl_tracking.tracking.media._load import LoadSampler
from rl_tracking.tracking.media._trial_files import TrialProcess
from rl_tracking.utils.notices import Notices, warn
from rl_tracking.utils.text import error_text

open_loops: list[Callable[[Item], None]] = []  # This process's `start_run` blocks, innermost last


def log_artifact(name: str, value: Any) -> None:
    """Put an image, a video, a figure, a table, text or a file on the current trial's run.

    Call it in a trial, in an RLlib callback on any node, or in a `start_run` block. It copies the
    value and returns; the driver encodes it. It never raises, and warns of what it leaves out.
    An image or a video gets the step of the trial's next result if that comes within 3 s, and else
    of the last one. Floats up to 1 are scaled to 255, and values outside 0 to 255 are stretched.

    Args:
        name: A path inside the run, such as "plots/q_values". With a suffix, such as ".png" or
            ".npy", the file has exactly this name, and a later call replaces it. ".json"
            stores a DataFrame or a Plotly figure as JSON.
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
            _notices().warn(message, "no run")
        elif is_missing_path(value):
            where = Path(value).absolute()
            _notices().warn(
                f"The artifact {name!r} is only text: there is no file {where}.", "text"
            )
    except Exception as error:
        reason = error_text(error, plain=ArgumentError)
        _notices().warn(f"The artifact {name!r} is left out: {reason}.", reason[:12])


def _deliver(item: Item) -> bool:
    if open_loops:
        open_loops[-1](item)
        return True
    return transport.is_connected() and is_worker() and transport.post(item)


def _pass_on(message: str, cause: str) -> None:
    """Have the driver warn, if it can be reached. A worker's own log is easily missed."""
    with suppress(Exception):
        if _deliver(Item(Kind.NOTICE, message, name=cause)):
            return
    warn(message)


_process_notices = Notices(forward=_pass_on)


def _notices() -> Notices:
    """A process passes each cause on once. But each loop hears of it, and warns once itself."""
    return Notices(forward=_pass_on) if open_loops else _process_notices


def sound_alarm(clues: dict[str, str]) -> None:
    """Tell the driver of a runner's trouble at once, since no result may follow."""
    _deliver(Item(Kind.CLUES, clues))


ALARM = portable(__name__, sound_alarm.__name__)


class _Watch:
    """Looks at the process after each result, and as the trial stops."""

    def __init__(self) -> None:
        self.has_had_a_trial = False
        self.sampler: LoadSampler | None = None
        self.is_first_result = True

    def __call__(self) -> None:
        with suppress(Exception):
            if self.sampler and self.is_first_result:  # A trial may end within a second.
                self.is_first_result = False
                self.sampler.sample()
            if any_thread_has_a_run() and not open_loops:
                _notices().warn(
                    "A trial has opened an MLflow run of its own, as mlflow.log_figure() and "
                    "similar calls do. What they log is not on the trial's run. Use "
                    "rl_tracking.log_artifact(name, value) for files, and report metrics in the "
                    "result.",
                    "stray run",
                )


_watch = _Watch()


def watch_trial(trainable: Any, samples_load: bool) -> TrialProcess:
    """Begin to watch a starting trial, and tell the driver where it is."""
    follow_trainable(trainable, _watch)
    is_reused, _watch.has_had_a_trial = _watch.has_had_a_trial, True
    if _watch.sampler:
        _watch.sampler.stop()
    _watch.sampler = LoadSampler(transport.post, trainable) if samples_load else None
    _watch.is_first_result = True
    logs = {
        stream: (path, Path(path).stat().st_size if is_reused else 0)
        for stream, path in worker_logs().items()
        if Path(path).is_file()
    }
    node = sys.modules["ray"].get_runtime_context().get_node_id()
    return TrialProcess(node, *transport.own_address(), logs)
