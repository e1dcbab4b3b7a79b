"""`log_batch` for servers that take less than MLflow's own limits, or refuse single entries."""

import math
from collections.abc import Callable
from typing import Any

from rl_tracking.delivery._faults import on_failure
from rl_tracking.delivery.sender._connection import Connection, Runs
from rl_tracking.store import KEY_TAG, QuotaError

_LIMITS = {"metrics": 1000, "params": 100, "tags": 100}

RejectEntries = Callable[[list[Any], Exception], None]


class Batches:
    """Sends a run's entries in batches, and halves a refused batch to find the cause."""

    def __init__(self, store: Connection, runs: Runs) -> None:
        self._store = store
        self._runs = runs
        self._sizes = dict(_LIMITS)
        # Known to be refused. Without this, one bad key would be hunted down in every batch.
        self._refused: dict[tuple[str, str, bool], Exception] = {}

    def forget_refusals(self) -> None:
        self._refused = {}

    def send(self, run: str, kind: str, entries: list[Any], reject: RejectEntries) -> None:
        """Send metrics, params or tags in order. Those that are refused go to `reject`."""
        start = 0
        while start < len(entries):
            batch = entries[start : start + self._sizes[kind]]
            self._send_or_halve(run, kind, batch, reject, is_whole=True)
            start += len(batch)

    def _send_or_halve(
        self, run: str, kind: str, batch: list[Any], reject: RejectEntries, is_whole: bool = False
    ) -> bool:
        """Send a batch, in halves if it is refused, and say whether every entry was taken."""
        size = len(batch)
        if kind == "metrics" and self._refused:
            for entry in batch:
                if known := self._refused.get(_signature(run, entry)):
                    reject([entry], known)
            batch = [entry for entry in batch if _signature(run, entry) not in self._refused]
        error = self._refusal(run, **{kind: batch}) if batch else None
        if error is None:
            return len(batch) == size
        is_full = kind == "metrics" and isinstance(error, QuotaError)
        if is_full or (is_whole and self._takes_nothing(run)):
            reject(batch, error)
        elif len(batch) == 1:
            reject(batch, error)
            if kind == "metrics":
                self._refused[_signature(run, batch[0])] = error
        else:
            half = (len(batch) + 1) // 2
            taken = [
                self._send_or_halve(run, kind, p, reject) for p in (batch[:half], batch[half:])
            ]
            if all(taken):  # So it was the size. A short batch says nothing about the exact limit.
                self._sizes[kind] = min(self._sizes[kind], half)
                return len(batch) == size
        return False

    def _refusal(self, run: str, **entries: list[Any]) -> Exception | None:
        run_id = self._runs.get(run).run_id
        errors: list[Exception] = []
        with on_failure(errors.append):
            self._store.client.log_batch(run_id, synchronous=True, **entries)
        return errors[0] if errors else None

    def _takes_nothing(self, run: str) -> bool:
        """Whether the run refuses even a tag that it has, as a deleted one does."""
        from mlflow.entities import RunTag

        return self._refusal(run, tags=[RunTag(KEY_TAG, run)]) is not None


def _signature(run: str, metric: Any) -> tuple[str, str, bool]:
    return run, metric.key, isinstance(metric.value, float) and math.isfinite(metric.value)
