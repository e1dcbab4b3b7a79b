"""Putting a sweep's parts together: its destination, its journal and sender, and its tracker."""

import atexit
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from rl_tracking.delivery import (
    Journal,
    Session,
    Sweep,
    default_root,
    warn_of_no_model,
)
from rl_tracking.playoff import Ending, Plan, conclude, opening_line, save_for_later
from rl_tracking.results import PlainConfig
from rl_tracking.store import PARENT_TAG, CannotRegisterError
from rl_tracking.tracking import (
    Provenance,
    SweepPacker,
    SweepState,
    Tracker,
    TrackingOptions,
    TrialInfo,
    TuneObjective,
    destination_warnings,
    now_ms,
    provenance,
    recall_secrets,
    resolve_destination,
    run_name,
)
from rl_tracking.tracking.media import Inbox
from rl_tracking.utils.notices import Notices, say
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import storable

_NO_OBJECTIVE = TuneObjective()


class Recording:
    """A sweep that is being recorded. With `sweep_name=None`, it is one trial without a parent.

    One that `is_live` says where its runs go and how it ended, packs the user's code, and may
    end with a playoff. With an `inbox`, it also gets media.
    """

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
        is_live: bool = False,
        inbox: Inbox | None = None,
    ) -> None:
        self._key, self._notices, self._state = state.key, notices, state
        recall_secrets(state, first)
        config = PlainConfig(first.config, first.searched, keys=options.secrets)
        if tags is None:
            record = provenance(config, options, notices)
        else:
            record = Provenance(tags, secrets=config.secrets)
        # A second Ctrl-C skips Tune's last hook, so in a notebook the earlier fit may be open.
        if earlier := self._open.get(self._key):
            earlier.close("KILLED")
        default_name = storable(masked(first.env or first.algorithm))
        destination, user_run, is_default = resolve_destination(
            options, default_name, state.destination, is_live=is_live
        )
        state.destination = destination
        if is_default:
            state.default_experiment = destination.experiment_name
        for warning in destination_warnings(options, destination):
            notices.warn(warning)
        time_ms, name = time_ms or now_ms(), sweep_name and run_name(sweep_name)
        registering = options.model_name, options.keep_top_k, options.stage
        self._sweep = Sweep(self._key, name, time_ms, *registering, state.default_experiment)
        self._destination = destination
        if is_live and options.keep_top_k != 0 and (problem := self._why_no_model()):
            warn_of_no_model(notices, problem)
        self._session = Session(
            _journal_folder(options, state),
            destination,
            self._sweep,
            secrets=options.logins,
            offline=options.offline,
            drain_timeout=options.drain_timeout,
            notices=notices,
        )
        state.journal = str(self.journal.folder)
        self._plan: Plan | None = None
        if is_live:
            with notices.guard("planning the playoff"):
                say(opening_line(destination, self.journal.folder, offline=options.offline))
                self._plan = Plan.for_a_sweep(
                    options, first, self.journal.folder, notices, is_plain_loop=name is None
                )
        packs = is_live and options.keep_top_k != 0 and (options.save_code or options.code_paths)
        self._packer = SweepPacker(options, notices) if packs else None
        self.tracker = Tracker(
            options,
            first,
            state,
            self._session.writer,
            notices,
            record=record,
            nesting={PARENT_TAG: user_run} if user_run else {},
            resumed=resumed,
            tunes=tunes,
            is_live=is_live,
            shortlist_for=self._plan.shortlist_for(notices) if self._plan else None,
            packer=self._packer,
            inbox=inbox,
        )
        self._open[self._key] = self
        atexit.register(self.close, "KILLED")
        if name is not None:
            self.tracker.start_sweep(name, first, time_ms)

    @property
    def journal(self) -> Journal:
        return self._session.writer.journal

    def run_id(self) -> str | None:
        """MLflow's id for the outermost run."""
        return self._session.run_id()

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
            if self._packer:
                self._packer.wait()
            self._session.save_postponed()
            if not self._session.writer.postponed:
                self.tracker.explain_the_registry(quiet)
        if (plan := self._plan) is None:
            with self._notices.guard("delivering to MLflow"):
                self._session.close(quiet=quiet)
            return
        endings = []
        with self._notices.guard("preparing the playoff"):
            for top in self.tracker.scored_rankings():
                endings.append(Ending(top, self._model_name(top.other_env)))
            plan.allow_for(self.tracker.elapsed())
            save_for_later(plan, endings, self._state, self._sweep, self._notices.secrets)
        conclude(endings, status, plan, self._session, self._notices, quiet=quiet)

    def _model_name(self, other_env: str | None) -> str | None:
        """None if it is named after an experiment whose name only MLflow knows."""
        destination = self._destination
        experiment = None if destination.joins_outer_run else destination.experiment_name
        if not (experiment or self._sweep.model):
            return None
        return self._sweep.model_for(destination.host.without_folder(experiment or ""), other_env)

    def _why_no_model(self) -> CannotRegisterError | None:
        return self._destination.host.registry.problem_with(self._model_name(None) or "NAME")


def _journal_folder(options: TrackingOptions, state: SweepState) -> Path:
    """The journal's folder. A restore appends to what is unsent, even in a spare folder."""
    with suppress(OSError):
        if state.journal and (earlier := Journal(Path(state.journal))).exists():
            return earlier.folder
    return Path(options.journal_dir or default_root()) / state.key
