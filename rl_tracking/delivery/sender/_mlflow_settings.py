"""The process-wide settings under which a journal is sent."""

import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rl_tracking.delivery._faults import watching_replies
from rl_tracking.delivery.journal._destination import Destination

# MLflow's own retries would block for minutes and repeat a create; the lanes retry instead.
_FORCED = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_DATABRICKS_ENDPOINT_HTTP_RETRY_TIMEOUT": "1",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"


def request_timeout(stall_timeout: float) -> dict[str, str]:
    """The variable that keeps one hung request from outlasting `stall_timeout` by much."""
    return {_TIMEOUT: os.environ.get(_TIMEOUT) or str(math.ceil(max(5, min(30, stall_timeout))))}


@contextmanager
def environment(settings: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name)
        os.environ.update(before)


@contextmanager
def mlflow_settings(destination: Destination, stall_timeout: float) -> Iterator[None]:
    """Apply the sender's settings. They are process-wide, so it has a process of its own."""
    previous_folder = Path.cwd()
    os.chdir(destination.working_folder)
    settings = request_timeout(stall_timeout) | _FORCED
    if destination.workspace is not None:
        settings["MLFLOW_WORKSPACE"] = destination.workspace
    # Importing MLflow and building its batches make objects by the million, and few are garbage.
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, *thresholds[1:])
    try:
        with environment(settings), watching_replies():
            import mlflow  # noqa: F401  (Imported from two threads at once, it fails.)

            gc.freeze()  # Going through its modules once takes a third of a second.
            yield
    finally:
        gc.unfreeze()
        gc.set_threshold(*thresholds)
        os.chdir(previous_folder)
