"""Putting a sweep's parts together: its destination, its journal and sender, and its tracker."""

import atexit
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from rl_tracking._notices import Notices
from rl_tracking._secrets import masked
from rl_tracking._text import storable
from rl_tracking.delivery import Journal, Session, Sweep, default_root
from rl_tracking.store import PARENT_TAG
from rl_tracking.tracker import (
    SweepState,
    Tracker,
    TrackingOptions,
    TrialInfo,
    TuneObjective,
    destination_warnings,
    now_ms,
    provenance,
    resolve_destination,
    run_name,
)

_NO_OBJECTIVE = TuneObjective()


class Recording:
    """A sweep that is being recorded. With `sweep_name=None`, it is one trial without a parent."""

    _open: ClassVar[dict[str, "Recording"]] = {}

    def __init__(
        self,
        options: TrackingOptions,
        first: TrialInfo,
        sweep_name: str | None,
        state: SweepState,
        notices: Notices,
        *,
        resumed: bool = False,
        time_ms: int | None = None,
        tags: dict[str, str] | None = None,
        tunes: TuneObjective = _NO_OBJECTIVE,
    ) -> None:
        self._key, self._notices = state.key, notices
        tags = provenance() if tags is None else tags
        # A second Ctrl-C skips Tune's last hook, so in a notebook the earlier fit may be open.
        if earlier := self._open.get(self._key):
            earlier.close("KILLED")
        default_name = storable(masked(first.env or first.algorithm))
        destination, user_run, is_default = resolve_destination(
            options, default_name, state.destination
        )
        state.destination = destination
        if is_default:
            state.default_experiment = destination.experiment_name
        for warning in destination_warnings(options, destination):
            notices.warn(warning)
        time_ms, name = time_ms or now_ms(), sweep_name and run_name(sweep_name)
        registering = options.model_name, options.keep_top_k, options.stage
        self._session = Session(
            _journal_folder(options, state),
            destination,
            Sweep(self._key, name, time_ms, *registering, state.default_experiment),
            secrets=options.secrets,
            offline=options.offline,
            drain_timeout=options.drain_timeout,
            notices=notices,
        )
        state.journal = str(self.journal.folder)
        self.tracker = Tracker(
            options,
            first,
            state,
            self._session.writer,
            notices,
            tags=tags,
            nesting={PARENT_TAG: user_run} if user_run else {},
            resumed=resumed,
            tunes=tunes,
        )
        self._open[self._key] = self
        atexit.register(self.close, "KILLED")
        if name is not None:
            self.tracker.start_sweep(name, first, time_ms)

    @property
    def journal(self) -> Journal:
        return self._session.writer.journal

    def close(
        self, status: str, error: str | None = None, time_ms: int | None = None, quiet: bool = False
    ) -> None:
        """End the sweep, and wait for its delivery."""
        if self._open.get(self._key) is not self:
            return
        del self._open[self._key]
        atexit.unregister(self.close)
        with self._notices.guard("ending the sweep"):
            self.tracker.end_sweep(status, error, time_ms)
            self._session.save_postponed()
            if not self._session.writer.postponed:
                self.tracker.explain_the_registry(quiet)
        with self._notices.guard("delivering to MLflow"):
            self._session.close(quiet=quiet)


def _journal_folder(options: TrackingOptions, state: SweepState) -> Path:
    """The journal's folder. A restore appends to what is unsent, even in a spare folder."""
    with suppress(OSError):
        if state.journal and (earlier := Journal(Path(state.journal))).exists():
            return earlier.folder
    return Path(options.journal_dir or default_root()) / state.key
