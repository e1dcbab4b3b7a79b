"""The load of this process: its CPU, its memory and its GPUs."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from rl_tracking.results import SYSTEM_METRICS
from rl_tracking.rllib import bundled_nvml
from rl_tracking.tracking.media._items import Item, Kind

_CPU, _MEMORY = "cpu_utilization_percentage", "memory_usage_megabytes"
LOAD_METRICS = [SYSTEM_METRICS + name for name in (_CPU, _MEMORY, "gpu_0_utilization_percentage")]
_USUAL_GAP_S, _LONGEST_GAP_S = 10, 60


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
            (nvml := sys.modules.get("pynvml") or bundled_nvml()).nvmlInit()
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
            (then, spent), self._last = self._last, (time.monotonic(), time.process_time())
            load = {
                _CPU: 100 * (self._last[1] - spent) / (self._last[0] - then),
                _MEMORY: psutil.Process().memory_info().rss / 1e6,
                **(gpu_load(self._nvml) if self._nvml else {}),
            }
            rounded = {SYSTEM_METRICS + name: round(float(x), 1) for name, x in load.items()}
            self._send(Item(Kind.LOAD, rounded))

    def stop(self) -> None:
        self._stopped.set()
