"""The lane `runs` as MLflow calls: runs, metrics, params and tags."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from rl_tracking.delivery._faults import is_outage, on_failure
from rl_tracking.delivery.journal._events import Annotate, Best, End, Event, Log, Start
from rl_tracking.delivery.sender._batches import Batches
from rl_tracking.delivery.sender._descriptions import describe
from rl_tracking.delivery.sender._lane import Delivery
from rl_tracking.delivery.sender._late_tags import (
    can_be_outdated,
    can_change,
    final_tags,
    with_its_leader,
    without_outdated,
)
from rl_tracking.results import CHECKPOINT_SCORE, GRID_SCORE, SYSTEM_METRICS, our_key
from rl_tracking.scores import BEST_SCORE, Measurement, Objective, Tag, beats, is_better
from rl_tracking.store import MODEL_METRICS, Feature, end_run, parts_in

# The chart view first shows the sweeps alone, and its first section would be empty.
_SWEEPS_CURVE = f"{GRID_SCORE.partition('/')[0]}/sweep_best"

Reject = Callable[[Event, Exception], None]


@dataclass
class _Pending:
    """One run's share of a window of events."""

    metrics: list[Any] = field(default_factory=list)
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)


class MetricSender:
    """Sends the events of the lane `runs`.

    Tune's saved state is older than its last result, so a restored trial repeats some steps, and
    its best score may have been beaten already. Only MLflow knows how far the run had come, so
    `memory`, which is saved with the cursor, holds for each open run what a restore found there.

    Events that were set aside, or are in a spare journal, arrive after later ones. So a status or
    a tag that changes is compared with the run's before it is set.
    """

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._store, self._runs = delivery.store, delivery.runs
        self.batches = Batches(self._store, self._runs)

    def send(self, events: Iterable[Event], memory: dict[str, Any], reject: Reject) -> None:
        by_run: dict[str, list[Event]] = {}
        for event in events:
            by_run.setdefault(event.run, []).append(event)

        def send_run(key: str) -> None:
            refused: list[tuple[Event, Exception]] = []
            try:
                self._send_run(key, by_run[key], memory, lambda *pair: refused.append(pair))
            except Exception as error:
                if is_outage(error):
                    raise
                refused = [(event, error) for event in by_run[key]]
                if isinstance(by_run[key][-1], End):
                    memory.pop(key, None)
            for event, reason in refused:
                # Sent later, a resumed Start would hide the steps that are set aside with it.
                reject(replace(event, resumed=False) if isinstance(event, Start) else event, reason)

        starts = (each for events in by_run.values() for each in events if isinstance(each, Start))
        parents = {start.run for start in starts if start.parent is None}
        for key in parents:
            send_run(key)
        self._store.client.side_by_side(send_run, [key for key in by_run if key not in parents])

    def _send_run(
        self, key: str, events: list[Event], memory: dict[str, Any], reject: Reject
    ) -> None:
        from mlflow.entities import Metric

        pending = _Pending()
        for event in events:
            before = memory.get(key, {})
            if isinstance(event, Log):
                axis = _axis_of_all(event.metrics) if before else "step"
                if event.step > before.get(axis, -1):
                    before.pop(axis, None)
                    metrics = _keeping_best(event.metrics, before)
                    time_ms, step = event.time_ms, event.step
                    pending.metrics += [Metric(k, v, time_ms, step) for k, v in metrics.items()]
            elif isinstance(event, Annotate):
                if _era_in(event.tags) > before.get("era", 0):
                    before.pop("best", None)  # It was earned against earlier opponents.
                pending.tags |= event.tags
                pending.params |= event.params
            elif isinstance(event, Best):
                if _beats_what_was_found(event, before):
                    step = max(event.step, before.get("step", 0))
                    for name in (BEST_SCORE, _SWEEPS_CURVE):
                        pending.metrics.append(Metric(name, event.score, event.time_ms, step))
                    pending.tags |= event.tags
            elif isinstance(event, Start):
                memory[key] = self._start(event)
            elif isinstance(event, End):
                if not self._store.client.supports(Feature.TAG_UPDATES):
                    pending.tags = final_tags(before.get("held", {}) | pending.tags, event.status)
                self._flush(key, pending, before, reject)
                pending = _Pending()
                self._end(event, reject)
                memory.pop(key, None)
        if key in memory and not self._store.client.supports(Feature.TAG_UPDATES):
            # A tag's first value would stay, so those that change wait for the run's end.
            changing = {tag: pending.tags.pop(tag) for tag in list(pending.tags) if can_change(tag)}
            memory[key]["held"] = memory[key].get("held", {}) | changing
        self._flush(key, pending, memory.get(key, {}), reject)

    def _start(self, event: Start) -> dict[str, Any]:
        run_id = self._runs.get(event.run, event).run_id
        if not event.resumed:
            return {}
        run = self._store.client.get_run(run_id)
        if run.info.lifecycle_stage == "active" and not _has_ended_since(run, event.time_ms):
            self._store.client.update_run(run_id, status="RUNNING")
        reached: dict[str, int] = {}
        for metric in run.data.to_proto().metrics:
            axis = _axis_of(metric.key)
            reached[axis] = max(reached.get(axis, -1), metric.step)
        return {
            **{axis: reached.get(axis, -1) for axis in ("step", "grid step")},
            "best": run.data.metrics.get(our_key(BEST_SCORE, run.data.metrics)),
            "era": _era_in(run.data.tags),
            # State that was saved before the first result may not know the mode yet.
            "mode": run.data.tags.get(Tag.MODE, event.mode),
            "has_params": bool(run.data.params),
        }

    def _end(self, event: End, reject: Reject) -> None:
        client, run_id = self._store.client, self._runs.get(event.run).run_id
        with on_failure(lambda error: reject(event, error)):
            run = client.get_run(run_id)
            if not _has_ended_since(run, event.time_ms):
                end_run(client, run, event.status, event.time_ms)
            self._runs.delete_twins(event.run)

    def _flush(self, key: str, pending: _Pending, before: dict[str, Any], reject: Reject) -> None:
        from mlflow.entities import Param, RunTag

        if not (pending.metrics or pending.params or pending.tags):
            return
        run_id, params, tags = self._runs.get(key).run_id, pending.params, pending.tags
        is_restored = bool(before.get("has_params") and (params or tags))
        if is_restored or can_be_outdated(tags):
            stored = self._store.client.get_run(run_id).data
            # A param cannot change.
            params = {name: value for name, value in params.items() if name not in stored.params}
            tags = without_outdated(tags, stored.tags, is_restored=is_restored)
        every_tag = tags
        parts, tags = parts_in(tags)
        if key in self._runs.unnamed and "trial_name" in tags:
            tags = tags | {"mlflow.runName": tags["trial_name"]}

        def reject_params(refused: list[Any], error: Exception) -> None:
            for param in refused:
                reject(Annotate(key, params={param.key: param.value}), error)

        def reject_tags(refused: list[Any], error: Exception) -> None:
            for tag in refused:
                reject(Annotate(key, with_its_leader(tag.key, every_tag)), error)

        def reject_metrics(refused: list[Any], error: Exception) -> None:
            for when, metrics in groupby(refused, lambda metric: (metric.timestamp, metric.step)):
                reject(Log(key, *when, {metric.key: metric.value for metric in metrics}), error)

        self.batches.send(key, "params", [Param(*pair) for pair in params.items()], reject_params)
        self.batches.send(key, "tags", [RunTag(*pair) for pair in tags.items()], reject_tags)
        self.batches.send(key, "metrics", pending.metrics, reject_metrics)
        if parts:
            describe(self._delivery, key, parts)


def _axis_of(key: str) -> str:
    """Which steps a metric counts. A few have their own, and say nothing about the results'."""
    if key.startswith((SYSTEM_METRICS, MODEL_METRICS)):
        return "other"
    return "grid step" if key == GRID_SCORE else "step"


def _axis_of_all(keys: Iterable[str]) -> str:
    axes = set(map(_axis_of, keys))
    return axes.pop() if len(axes) == 1 else "step"


def _has_ended_since(run: Any, time_ms: int) -> bool:
    return bool(run.info.status != "RUNNING" and (run.info.end_time or 0) > time_ms)


def _era_in(tags: dict[str, str]) -> int:
    text = tags.get(Tag.ERA, "")
    return int(text) if text.isdecimal() else 0


def _beats_what_was_found(event: Best, before: dict[str, Any]) -> bool:
    if before.get("best") is None:
        return True
    found = Measurement(before["best"], Objective("", before["mode"]), era=before.get("era", 0))
    return beats(replace(found, value=event.score, era=_era_in(event.tags)), found)


def _keeping_best(metrics: dict[str, float], before: dict[str, Any]) -> dict[str, float]:
    best, key = before.get("best"), our_key(BEST_SCORE, metrics)
    # Without our score beside it, a `best_score` is the user's own.
    if best is None or CHECKPOINT_SCORE not in metrics or key not in metrics:
        return metrics
    return metrics if is_better(metrics[key], best, before["mode"]) else metrics | {key: best}
