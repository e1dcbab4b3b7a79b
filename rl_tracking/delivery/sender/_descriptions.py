"""Descriptions, written at the start, when a stage moves, and at the end.

A failure here holds nothing up.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rl_tracking.delivery.sender._lane import Delivery
from rl_tracking.errors import NotFoundError, RLTrackingError
from rl_tracking.registry import (
    LARGE_MODEL,
    Version,
    best_by_run,
    describe_model,
    name_best_version,
    show_scores,
)
from rl_tracking.store import Feature, comparison_links, describe_run, ui_link

_SMALL_MODEL = 30  # Up to this version, each move of the stage describes the model again.


def describe(delivery: Delivery, key: str, parts: dict[str, str]) -> None:
    """Put the driver's parts into a run's description. The settings bring the links with them."""
    client, run_id = delivery.store.client, delivery.runs.get(key).run_id
    if "settings" in parts and client.supports(Feature.OWN_UI):
        parts = parts | {"links": " · ".join(_links(delivery, key))}
    with _or_warn(delivery):
        describe_run(client, run_id, parts)


def _links(delivery: Delivery, key: str) -> list[str]:
    client, sweep, experiment = delivery.store.client, delivery.sweep, delivery.store.experiment
    parent = delivery.runs.get(sweep.key).run_id if sweep.name is not None and sweep.key else None
    links = comparison_links(client, experiment, parent)
    if parent and key != sweep.key:
        page = "experiments", experiment.experiment_id, "runs", parent
        links.append(ui_link(client, f"Sweep {sweep.name}", *page))
    return links


@contextmanager
def _or_warn(delivery: Delivery) -> Iterator[None]:
    gone = suppress(NotFoundError)  # Someone has deleted the model.
    with delivery.or_warn("A description is out of date", "description"), gone:
        yield


class VersionPages:
    """Has the trials, the sweep and the model of one env link to their best version."""

    def __init__(self, delivery: Delivery, *, is_on_sweep: bool) -> None:
        self._delivery = delivery
        self._is_on_sweep = is_on_sweep  # Its description has room for only a few envs.
        self._named: dict[str, int | None] = {}  # By run id
        self._emptied: set[str] = set()  # Runs that have lost a version
        self._scored: set[tuple[str, int]] = set()  # Sources, with their number of measurements

    def show_progress(
        self, new: Version, ours: list[Version], gone: list[Version], holder: Version | None
    ) -> None:
        """Show a new version, and a stage's new `holder`. The end makes up for what fails now."""
        self._emptied |= {version.run_id for version in gone if version.run_id}
        if self._delivery.store.retries.training_done.is_set():
            return
        with suppress(RLTrackingError):
            self._show_scores([new])
        if holder:
            deleted = {version.number for version in gone}
            left = [version for version in ours if version.number not in deleted]
            with suppress(RLTrackingError):
                self._link(left, with_model=holder.number <= _SMALL_MODEL)

    def show_at_last(self, ours: list[Version], gone: list[Version]) -> None:
        self._emptied |= {version.run_id for version in gone if version.run_id}
        with _or_warn(self._delivery):
            self._show_scores(ours)
            self._link(ours, with_model=all(each.number < LARGE_MODEL for each in ours))

    def _show_scores(self, versions: list[Version]) -> None:
        for version in versions:
            scores = version.source, len(version.evidence.played)
            if scores not in self._scored:
                show_scores(self._delivery.store.client, version)
                self._scored.add(scores)

    def _link(self, ours: list[Version], *, with_model: bool) -> None:
        if not ours:
            return
        client, sweep, name = self._delivery.store.client, self._delivery.sweep, ours[0].name
        best = best_by_run(ours)
        wanted: dict[str, Version | None] = {**dict.fromkeys(self._emptied), **best}
        if best and self._is_on_sweep and sweep.name is not None and sweep.key:
            wanted[self._delivery.runs.get(sweep.key).run_id] = next(iter(best.values()))
        for run_id, version in wanted.items():
            number = version.number if version else None
            if run_id not in self._named or self._named[run_id] != number:
                name_best_version(client, name, run_id, version)
                self._named[run_id] = number
        if with_model:
            describe_model(client, name)
