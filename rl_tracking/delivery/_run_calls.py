"""The lane `runs` as MLflow calls: runs, metrics, params and tags."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from rl_tracking.delivery._batches import Batches
from rl_tracking.delivery._events import Annotate, Best, End, Event, Log, Start
from rl_tracking.delivery._faults import BlockedError, Fault, classify
from rl_tracking.delivery._retries import side_by_side
from rl_tracking.delivery._store import Store
from rl_tracking.registry._versions import KEY_TAG
from rl_tracking.results._scores import is_better
from rl_tracking.results._tags import PARENT_TAG

Reject = Callable[[Event, Exception], None]


@dataclass
class _Pending:
    """One run's share of a window of events."""

    metrics: list[Any] = field(default_factory=list)
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)


class RunCalls:
    """`memory` is saved with the cursor. For each open run, it holds what a restore found there.

    Tune's saved state is older than its last result, so a restored trial repeats some steps, and
    its best score may have been beaten already. Only MLflow knows how far the run had come.
    """

    window_bytes = 2**20

    def __init__(self, store: Store) -> None:
        self._store = store
        self._batches = Batches(store)
        self._maybe_twice: set[str] = set()

    @staticmethod
    def stands_alone(event: Event) -> bool:
        """What a resumed run holds must be read and saved before anything is added to it."""
        return isinstance(event, Start) and event.resumed

    def send(self, events: Iterable[Event], memory: dict[str, Any], reject: Reject) -> None:
        by_run: dict[str, list[Event]] = {}
        for event in events:
            by_run.setdefault(event.run, []).append(event)

        def send_run(key: str) -> None:
            try:
                self._send_run(key, by_run[key], memory, reject)
            except Exception as error:
                if classify(error) is not Fault.REJECTED:
                    raise
                for event in by_run[key]:
                    reject(event, error)
                    if isinstance(event, End):
                        memory.pop(key, None)

        starts = (
            event for events in by_run.values() for event in events if isinstance(event, Start)
        )
        parents = {start.run for start in starts if start.parent is None}
        for key in parents:
            send_run(key)
        # While a server stores one run's batch, we encode another's. A database gains nothing.
        is_server = self._store.client.tracking_uri.startswith("http")
        side_by_side(send_run, [key for key in by_run if key not in parents], 3 if is_server else 1)

    def finished(self, event: Event) -> None:
        """Nothing is left to clean up."""

    def _send_run(
        self, key: str, events: list[Event], memory: dict[str, Any], reject: Reject
    ) -> None:
        from mlflow.entities import Metric

        pending = _Pending()
        for event in events:
            before = memory.get(key, {})
            if isinstance(event, Log):
                if event.step > before.get("step", -1):
                    before.pop("step", None)
                    metrics = _keeping_best(event.metrics, before)
                    time_ms, step = event.time_ms, event.step
                    pending.metrics += [Metric(k, v, time_ms, step) for k, v in metrics.items()]
            elif isinstance(event, Annotate):
                pending.tags |= event.tags
                pending.params |= event.params
            elif isinstance(event, Best):
                if is_better(event.score, before.get("best"), before.get("mode", "max")):
                    step = max(event.step, before.get("step", 0))
                    pending.metrics.append(Metric("best_score", event.score, event.time_ms, step))
                    pending.tags |= event.tags
            elif isinstance(event, Start):
                memory[key] = self._store.retries.call(self._start, event)
            elif isinstance(event, End):
                self._flush(key, pending, before, reject)
                pending = _Pending()
                self._end(event)
                memory.pop(key, None)
        self._flush(key, pending, memory.get(key, {}), reject)

    def _start(self, event: Start) -> dict[str, Any]:
        client = self._store.client
        if runs := self._store.search(event.run):
            run_id = self._store.remember(event.run, runs[0]).id
            if not event.resumed:
                return {}
            client.update_run(run_id, status="RUNNING")
            return {
                "step": max(
                    (metric.step for metric in runs[0].data.to_proto().metrics), default=-1
                ),
                "best": runs[0].data.metrics.get("best_score"),
                "mode": event.mode,
                "has_params": bool(runs[0].data.params),
            }
        tags = {KEY_TAG: event.run}
        if event.parent:
            tags[PARENT_TAG] = self._store.run(event.parent).id
        experiment = self._store.experiment.experiment_id
        try:
            run = client.create_run(experiment, event.time_ms, tags, event.name)
        except Exception as error:
            self._maybe_twice.add(event.run)
            if classify(error) is Fault.REJECTED:  # Or all of the run's events would be set aside.
                raise BlockedError(f"it will not create a run: {error}") from error
            raise
        self._store.remember(event.run, run)
        return {}

    def _end(self, event: End) -> None:
        run_id = self._store.run(event.run).id
        if event.run in self._maybe_twice:
            # A request that we gave up on may have been stored after we searched for it.
            for twin in self._store.search(event.run):
                if twin.info.run_id != run_id and twin.info.lifecycle_stage == "active":
                    self._store.client.delete_run(twin.info.run_id)
        self._store.client.set_terminated(run_id, event.status, event.time_ms)

    def _flush(self, key: str, pending: _Pending, before: dict[str, Any], reject: Reject) -> None:
        from mlflow.entities import Param, RunTag

        if not (pending.metrics or pending.params or pending.tags):
            return
        run_id = self._store.run(key).id
        params = pending.params
        if params and before.get("has_params"):  # A param cannot change.
            logged = self._store.client.get_run(run_id).data.params
            params = {name: value for name, value in params.items() if name not in logged}
        self._batches.send(
            run_id,
            "params",
            [Param(name, value) for name, value in params.items()],
            lambda param, error: reject(Annotate(key, params={param.key: param.value}), error),
        )
        self._batches.send(
            run_id,
            "tags",
            [RunTag(name, value) for name, value in pending.tags.items()],
            lambda tag, error: reject(Annotate(key, tags={tag.key: tag.value}), error),
        )
        self._batches.send(
            run_id,
            "metrics",
            pending.metrics,
            lambda m, error: reject(Log(key, m.timestamp, m.step, {m.key: m.value}), error),
        )


def _keeping_best(metrics: dict[str, float], before: dict[str, Any]) -> dict[str, float]:
    best = before.get("best")
    if best is None or is_better(metrics.get("best_score", best), best, before["mode"]):
        return metrics
    return {name: best if name == "best_score" else value for name, value in metrics.items()}
