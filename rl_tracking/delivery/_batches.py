"""`log_batch` for servers that take less than MLflow's own limits, or refuse single entries."""

import math
from collections.abc import Callable
from typing import Any

from rl_tracking.delivery._faults import Fault, classify
from rl_tracking.delivery._store import Store

_LIMITS = {"metrics": 1000, "params": 100, "tags": 100}


class Batches:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._sizes = dict(_LIMITS)
        # Known to be refused. Without this, one bad key would be hunted down in every batch.
        self._refused: dict[tuple[str, str, bool], Exception] = {}

    def send(
        self, run_id: str, kind: str, entries: list[Any], reject: Callable[[Any, Exception], None]
    ) -> None:
        """Send metrics, params or tags in order. Each that is refused goes to `reject`."""
        if kind == "metrics" and self._refused:
            for entry in entries:
                if error := self._refused.get(_signature(run_id, entry)):
                    reject(entry, error)
            entries = [entry for entry in entries if _signature(run_id, entry) not in self._refused]
        start = 0
        while start < len(entries):
            batch = entries[start : start + self._sizes[kind]]
            self._send_or_halve(run_id, kind, batch, reject)
            start += len(batch)

    def _send_or_halve(
        self, run_id: str, kind: str, batch: list[Any], reject: Callable[[Any, Exception], None]
    ) -> bool:
        """Whether every entry was taken."""
        try:
            self._store.client.log_batch(run_id, synchronous=True, **{kind: batch})
            return True
        except Exception as error:
            if classify(error) is not Fault.REJECTED:
                raise
            if len(batch) == 1 or self._is_deleted(run_id):
                for entry in batch:
                    reject(entry, error)
                    if kind == "metrics":
                        self._refused[_signature(run_id, entry)] = error
                return False
        half = (len(batch) + 1) // 2
        taken = [self._send_or_halve(run_id, kind, p, reject) for p in (batch[:half], batch[half:])]
        if all(taken):  # So it was the size. A short batch says nothing about the exact limit.
            self._sizes[kind] = min(self._sizes[kind], half)
        return all(taken)

    def _is_deleted(self, run_id: str) -> bool:
        return bool(self._store.client.get_run(run_id).info.lifecycle_stage != "active")


def _signature(run_id: str, metric: Any) -> tuple[str, str, bool]:
    return run_id, metric.key, isinstance(metric.value, float) and math.isfinite(metric.value)
