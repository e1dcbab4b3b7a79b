"""Keeping descriptions up to date as versions come and go. A failure here holds nothing up."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rl_tracking.delivery._faults import Fault, classify, explain
from rl_tracking.delivery.sender._lane import Delivery
from rl_tracking.delivery.sender._retries import Schedule
from rl_tracking.errors import NotFoundError
from rl_tracking.registry import (
    LARGE_MODEL,
    Version,
    best_by_run,
    describe_model,
    name_best_version,
    show_scores,
)
from rl_tracking.store import (
    PARENT_TAG,
    POOLED_VIEW,
    UNFOLDED,
    VIEW_TAG,
    Feature,
    describe_run,
    supports,
    ui_link,
)

_SMALL_MODEL = 30  # Up to this version, each new best describes the model again.


def describe(delivery: Delivery, key: str, parts: dict[str, str]) -> None:
    """Put the driver's parts into a run's description. The settings bring the links with them."""
    client, run_id = delivery.store.client, delivery.runs.get(key).id
    if "settings" in parts:
        parts = parts | _links(delivery, key)
    with _or_warn(delivery):
        describe_run(client, run_id, parts)


def _links(delivery: Delivery, key: str) -> dict[str, str]:
    client, sweep, experiment = delivery.store.client, delivery.sweep, delivery.store.experiment
    if not supports(client, Feature.OWN_UI):
        return {}
    runs = "experiments", experiment.experiment_id, "runs"
    charts: dict[str, Any] = {"compareRunsMode": "CHART"}
    if sweep.name is None or sweep.key is None:
        links = [ui_link(client, "Compare runs", *runs, **charts)]
    else:
        parent = delivery.runs.get(sweep.key).id
        own = f"tags.`{PARENT_TAG}` = '{parent}'"
        links = [
            ui_link(client, "Compare the trials", *runs, searchFilter=own, **charts | UNFOLDED)
        ]
        if key != sweep.key:
            links.append(ui_link(client, f"Sweep {sweep.name}", *runs, parent))
    if VIEW_TAG + POOLED_VIEW in experiment.tags:
        links.insert(
            1, ui_link(client, "Pool the seeds", *runs, viewStateShareKey=POOLED_VIEW, **charts)
        )
    return {"links": " · ".join(links)}


@contextmanager
def _or_warn(delivery: Delivery) -> Iterator[None]:
    try:
        yield
    except NotFoundError:  # Someone has deleted the model.
        pass
    except Exception as error:
        if classify(error) is not Fault.REJECTED:
            raise
        delivery.notices.warn(f"A description is out of date: {explain(error)}", "description")


class VersionPages:
    """Has the trials, the sweep, the logged models and the model of one env show its versions."""

    def __init__(self, delivery: Delivery, *, is_on_sweep: bool) -> None:
        self._delivery = delivery
        self._is_on_sweep = is_on_sweep  # Its description has room for only a few envs.
        self._named: dict[str, Version | None] = {}  # By run id
        self._scored: set[object] = set()
        self._emptied: set[str] = set()  # Runs that have lost a version
        self._known: dict[int, Version] = {}
        self._is_behind = self._has_new_best = False
        self._next = Schedule(10, 60)

    def update_soon(self, ours: list[Version], gone: list[Version], best: Version | None) -> None:
        """Show a new version, which may be the `best`. What fails now is made up for at the end."""
        self._emptied |= {version.run_id for version in gone if version.run_id}
        # Without a top k, only some of the sweep's versions are at hand.
        self._known |= {version.number: version for version in ours}
        for version in gone:
            self._known.pop(version.number, None)
        self._has_new_best |= best is not None and best.number <= _SMALL_MODEL
        self._is_behind = True
        self.catch_up()

    def catch_up(self) -> None:
        """Show what is new, if that is due. Early on, most versions are soon displaced."""
        is_over = self._delivery.store.retries.training_done.is_set()
        if self._is_behind and self._next.is_due() and not is_over:
            self._next.postpone()
            with suppress(Exception):
                self._update(list(self._known.values()), with_model=self._has_new_best)
                self._is_behind = self._has_new_best = False

    def update_at_last(self, ours: list[Version], gone: list[Version]) -> None:
        self._emptied |= {version.run_id for version in gone if version.run_id}
        with _or_warn(self._delivery):
            self._update(ours, with_model=all(each.number < LARGE_MODEL for each in ours))

    def _update(self, ours: list[Version], *, with_model: bool) -> None:
        if not ours:
            return
        client, sweep, name = self._delivery.store.client, self._delivery.sweep, ours[0].name
        wanted: dict[str, Version | None] = dict.fromkeys(self._emptied)
        wanted |= (best := best_by_run(ours))
        if best and self._is_on_sweep and sweep.name is not None and sweep.key:
            wanted[self._delivery.runs.get(sweep.key).id] = next(iter(best.values()))
        for run_id, version in wanted.items():
            if run_id not in self._named or _shown(self._named[run_id]) != _shown(version):
                name_best_version(client, name, run_id, version)
                self._named[run_id] = version
        for version in (each for each in ours if _shown(each) not in self._scored):
            show_scores(client, version)
            self._scored.add(_shown(version))
        if with_model:
            describe_model(client, name)


def _shown(version: Version | None) -> object:
    return version and (version.number, *(m.placing for m in version.evidence.measurements[:1]))
