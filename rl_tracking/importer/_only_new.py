"""Keeping what MLflow has already out of a second import. A file store would double it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rl_tracking.delivery import Annotate, Best, Event, Log, Start
from rl_tracking.scores import BEST_SCORE, is_better
from rl_tracking.store import KEY_TAG
from rl_tracking.tracking import EventSink


class OnlyNew:
    """A sink that drops the points and params that MLflow's `runs` have.

    Each metric goes on from its own last point, so one that is new gets its whole history.
    """

    def __init__(self, sink: EventSink, runs: Sequence[Any], mode: str) -> None:
        self._sink = sink
        self._mode = mode
        data = {run.data.tags.get(KEY_TAG): run.data for run in runs}
        self._params = {key: each.params for key, each in data.items()}
        self._last = {
            key: {point.key: point for point in each.to_proto().metrics}
            for key, each in data.items()
        }

    def append(self, event: Event) -> None:
        self._sink.append(self._news_in(event) if event.run in self._last else event)

    def _news_in(self, event: Event) -> Event:
        last = self._last[event.run]
        if isinstance(event, Start):  # A resumed run would take no metric at its earlier steps.
            return replace(event, resumed=False)
        if isinstance(event, Log):
            metrics = {
                key: value
                for key, value in event.metrics.items()
                if key not in last
                or (event.step, event.time_ms) > (last[key].step, last[key].timestamp)
            }
            return replace(event, metrics=metrics)
        if isinstance(event, Annotate):
            stored = self._params[event.run]
            return replace(event, params={k: v for k, v in event.params.items() if k not in stored})
        if isinstance(event, Best) and (best := last.get(BEST_SCORE)):
            if not is_better(event.score, best.value, self._mode):
                return Annotate(event.run, event.tags)
            best.step = max(event.step, best.step + 1)  # The curve's last point is the best.
            return replace(event, step=best.step)
        return event

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sink, name)
