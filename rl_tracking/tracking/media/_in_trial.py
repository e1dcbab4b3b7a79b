"""What runs in any process of a trial: `log_artifact`, and the watch on its load."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from rl_tracking.errors import ArgumentError
from rl_tracking.results import SYSTEM_METRICS
from rl_tracking.rllib import bundled_nvml, follow_trainable, is_worker, worker_logs
from rl_tracking.store import any_thread_has_a_run
from rl_tracking.tracking.media import _transport as transport
from rl_tracking.tracking.media._items import Item, Kind, is_missing_path, item_of
from rl_tracking.tracking.media._trial_files import TrialProcess
from rl_tracking.utils.notices import Notices, warn
from rl_tracking.utils.text import error_text

open_loops: list[Callable[[Item], None]] = []  # This process's `start_run` blocks, innermost last
_CPU, _MEMORY = "cpu_utilization_percentage", "memory_usage_megabytes"
LOAD_METRICS = [SYSTEM_METRICS + name for name in (_CPU, _MEMORY, "gpu_0_utilization_percentage")]
_USUAL_GAP_S, _LONGEST_GAP_S = 10, 60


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


def gpu_load(nvml: Any) -> dict[str, float]:
    """The GPUs that this process was given, or computes on."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = range(nvml.nvmlDeviceGetCount()) if visible is None else visible.split(",")
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    load: dict[str, float] = {}
    for index, name in enumerate(map(str, names)):
        with suppress(nvml.NVMLError):  # Some cards, and slices of one, answer only in part.
            is_number = name.strip().isdecimal()
            find = nvml.nvmlDeviceGetHandleByIndex if is_number else nvml.nvmlDeviceGetHandleByUUID
            card = find(int(name) if is_number else name.strip())
            users = nvml.nvmlDeviceGetComputeRunningProcesses(card)
            used = sum(each.usedGpuMemory or 0 for each in users if each.pid == os.getpid())
            # In a container NVML has other process ids.
            if not used and cuda and cuda.is_initialized():
                used = cuda.memory_reserved(index)
            if used or visible:
                load[f"gpu_{index}_{_MEMORY}"] = used / 1e6
                busy = nvml.nvmlDeviceGetUtilizationRates(card).gpu
                load[f"gpu_{index}_utilization_percentage"] = busy
    return load


def _started_nvml() -> Any:
    """NVIDIA's library, or None where there is no GPU for this process."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        with suppress(Exception):
            nvml = sys.modules.get("pynvml") or bundled_nvml()
            nvml.nvmlInit()
            return nvml
    return None


class LoadSampler:
    """Measures on a thread: often at first, so that a short trial shows, and then less often."""

    def __init__(self, send: Callable[[Item], object]) -> None:
        self._send = send
        self._began = time.monotonic()
        self._last = self._began, time.process_time()
        self._nvml: Any = None
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="rl_tracking_load", daemon=True).start()

    def _run(self) -> None:
        self._nvml = _started_nvml()
        while not self._stopped.wait(self._gap()):
            self.sample()

    def _gap(self) -> float:
        age = time.monotonic() - self._began
        return max(1, min(age, _USUAL_GAP_S), min(age / 100, _LONGEST_GAP_S))

    def sample(self) -> None:
        with suppress(Exception), self._lock:  # A missing point is no reason to warn.
            then, spent_then = self._last
            now, spent = self._last = time.monotonic(), time.process_time()
            load = {
                _CPU: 100 * (spent - spent_then) / (now - then),
                _MEMORY: psutil.Process().memory_info().rss / 1e6,
                **(gpu_load(self._nvml) if self._nvml else {}),
            }
            rounded = {SYSTEM_METRICS + name: round(float(x), 1) for name, x in load.items()}
            self._send(Item(Kind.LOAD, rounded))

    def stop(self) -> None:
        self._stopped.set()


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
    _watch.sampler = LoadSampler(transport.post) if samples_load else None
    _watch.is_first_result = True
    logs = {
        stream: (path, Path(path).stat().st_size if is_reused else 0)
        for stream, path in worker_logs().items()
        if Path(path).is_file()
    }
    node = sys.modules["ray"].get_runtime_context().get_node_id()
    return TrialProcess(node, *transport.own_address(), logs)
