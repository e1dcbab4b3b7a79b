"""The CPU, memory and GPU of a trial's process, and of its remote runners and learners."""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import psutil

from rl_tracking.results import FREE_MEMORY, MEMORY, PRIVATE_MEMORY, SYSTEM_METRICS
from rl_tracking.rllib import (
    bundled_nvml,
    call_in_actor,
    free_memory,
    is_worker,
    portable,
    remote_workers,
)
from rl_tracking.tracking.media._items import Item, Kind
from rl_tracking.tracking.media._transport import is_connected

_CPU, _GPU = "cpu_utilization_percentage", "utilization_percentage"
LOAD_METRICS = [SYSTEM_METRICS + name for name in (_CPU, MEMORY, f"gpu_0_{_GPU}")]
_USUAL_GAP_S, _LONGEST_GAP_S = 10, 60


class _Load(NamedTuple):
    """One process at one moment."""

    node: str
    time: float
    cpu_s: float
    memory: float
    private_memory: float
    free_memory: float  # Of its node
    gpus: dict[str, dict[str, float]]


def gpu_load(nvml: Any, given: Collection[Any] | None) -> dict[str, dict[str, float]]:
    """By card, the load of those that Ray has `given` a worker.

    Ray gives the program itself none, so for None it is those that this process computes on.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = range(nvml.nvmlDeviceGetCount()) if visible is None else visible.split(",")
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    cards: dict[str, dict[str, float]] = {}
    for index, name in enumerate(str(name).strip() for name in names):
        if given is not None and name not in map(str, given):
            continue
        with suppress(nvml.NVMLError):  # Some cards, and slices of one, answer only in part.
            is_number = name.isdecimal()
            find = nvml.nvmlDeviceGetHandleByIndex if is_number else nvml.nvmlDeviceGetHandleByUUID
            card = find(int(name) if is_number else name)
            users = nvml.nvmlDeviceGetComputeRunningProcesses(card)
            used = sum(each.usedGpuMemory or 0 for each in users if each.pid == os.getpid())
            # In a container NVML has other process ids.
            if not used and cuda and cuda.is_initialized():
                used = cuda.memory_reserved(index)
            if used or given:
                cards[name] = {MEMORY: used / 1e6}
                cards[name][_GPU] = nvml.nvmlDeviceGetUtilizationRates(card).gpu
    return cards


@cache
def _started_nvml() -> Any:
    """NVIDIA's library, or None where there is no GPU for this process."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        with suppress(Exception):
            nvml = sys.modules.get("pynvml") or bundled_nvml()
            nvml.nvmlInit()
            return nvml
    return None


def measure(actor: Any = None) -> _Load:
    """The load of this process."""
    node, given = "", None
    if is_connected() and is_worker():
        ray = sys.modules["ray"]
        node, given = ray.get_runtime_context().get_node_id(), ray.get_gpu_ids()
    nvml = _started_nvml() if given is None or given else None
    memory = psutil.Process().memory_info()
    return _Load(
        node=node,
        time=time.monotonic(),
        cpu_s=time.process_time(),
        memory=memory.rss / 1e6,
        private_memory=(memory.rss - getattr(memory, "shared", 0)) / 1e6,
        free_memory=free_memory() / 1e6,
        gpus=gpu_load(nvml, given) if nvml else {},
    )


def _pooled(prefix: str, pairs: Collection[tuple[_Load, _Load]]) -> dict[str, float]:
    """The sums over some processes, each with its earlier load and its latest."""
    metrics = {
        MEMORY: sum(now.memory for _, now in pairs),
        PRIVATE_MEMORY: sum(now.private_memory for _, now in pairs),
        FREE_MEMORY: sum({now.node: now.free_memory for _, now in pairs}.values()),
    }
    if all(now.time > then.time and now.cpu_s >= then.cpu_s for then, now in pairs):
        shares = ((now.cpu_s - then.cpu_s) / (now.time - then.time) for then, now in pairs)
        metrics[_CPU] = 100 * sum(shares)
    cards: dict[tuple[str, str], int] = {}
    for _, now in pairs:
        for card, load in now.gpus.items():
            name = f"gpu_{cards.setdefault((now.node, card), len(cards))}"
            metrics[f"{name}_{MEMORY}"] = metrics.get(f"{name}_{MEMORY}", 0) + load[MEMORY]
            if _GPU in load:
                metrics[f"{name}_{_GPU}"] = load[_GPU]
    return {prefix + name: round(float(value), 1) for name, value in metrics.items()}


class LoadSampler:
    """Measures on a thread: often at first, so that a short trial shows, and then less often.

    It never waits for a worker, and asks none again before it has answered.
    """

    def __init__(self, send: Callable[[Item], object], trainable: Any) -> None:
        self._send = send
        self._trainable = weakref.ref(trainable)
        self._began = time.monotonic()
        self._last = _Load("", self._began, time.process_time(), 0, 0, 0, {})
        self._asked: dict[str, Future[Any]] = {}
        self._answers: dict[str, tuple[_Load, _Load]] = {}  # Each worker's last two
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="rl_tracking_load", daemon=True).start()

    def _run(self) -> None:
        with suppress(Exception), self._lock:
            self._ask_workers()
        while not self._stopped.wait(self._gap()):
            self.sample()

    def _gap(self) -> float:
        age = time.monotonic() - self._began
        return max(1, min(age / 4, _USUAL_GAP_S), min(age / 100, _LONGEST_GAP_S))

    def sample(self) -> None:
        with suppress(Exception), self._lock:  # A missing point is no reason to warn.
            then, self._last = self._last, measure()
            load = _pooled(SYSTEM_METRICS, [(then, self._last)])
            with suppress(Exception):
                load |= self._ask_workers()
            self._send(Item(Kind.LOAD, load))

    def _ask_workers(self) -> dict[str, float]:
        """Ask each worker for its load, and return what they have answered since the last time."""
        load: dict[str, float] = {}
        # Ray starts anew for a call that comes after it has been shut down.
        roles = remote_workers(self._trainable()) if is_connected() else {}
        for role, workers in roles.items():
            news = [self._ask(name, actor) for name, actor in workers.items()]
            if any(news) and workers.keys() <= self._answers.keys():
                load |= _pooled(f"{SYSTEM_METRICS}{role}/", [self._answers[n] for n in workers])
        return load

    def _ask(self, name: str, actor: Any) -> bool:
        asked = self._asked.get(name)
        if asked and not asked.done():
            return False
        self._asked[name] = call_in_actor(actor, portable(__name__, measure.__name__))
        now = asked.result()[0] if asked and not asked.exception() else None
        if now:
            self._answers[name] = self._answers.get(name, (now, now))[1], now
        return bool(now)

    def stop(self) -> None:
        self._stopped.set()
