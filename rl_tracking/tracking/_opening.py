"""Where a sweep's parts are put together, for the callback, `start_run` and `import` alike."""

from collections.abc import Callable
from dataclasses import dataclass

from rl_tracking.delivery import Sweep, warn_of_no_model
from rl_tracking.results import PlainConfig
from rl_tracking.tracking._destination import destination_warnings, opening_line, settle_destination
from rl_tracking.tracking._options import TrackingOptions
from rl_tracking.tracking._recording import Recording
from rl_tracking.tracking._state import SweepState
from rl_tracking.tracking._tracker import Finale, SweepStart, Tracker, recall_secrets
from rl_tracking.tracking._trial import TrialInfo
from rl_tracking.tracking.media import Inbox
from rl_tracking.tracking.runs._provenance import Provenance, provenance
from rl_tracking.tracking.runs._run import run_name
from rl_tracking.utils.notices import Notices, say
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import storable


@dataclass(frozen=True)
class Live:
    """What only a sweep that this program trains has: media, and an end that may be a playoff."""

    inbox: Inbox
    finale: Callable[[Recording, TrialInfo], Finale]


def open_sweep(
    options: TrackingOptions,
    state: SweepState,
    notices: Notices,
    start: SweepStart,
    live: Live | None = None,
) -> Tracker:
    """Open a sweep's journal, start its sender, and return its tracker."""
    first, is_live = start.first, live is not None
    recall_secrets(state, first)
    config = PlainConfig(first.config, first.searched, keys=options.secrets)
    if start.tags is None:
        record = provenance(config, options, notices)
    else:
        record = Provenance(start.tags, secrets=config.secrets)
    Tracker.close_earlier(state.key)
    fallback_name = storable(masked(first.env or first.algorithm))
    record.outer_run = settle_destination(options, state, fallback_name, is_live=is_live)
    sweep = Sweep(
        key=state.key,
        name=start.name and run_name(start.name),
        time_ms=start.time_ms,
        model=options.model_name,
        keep=options.keep_top_k,
        stage=options.stage,
        default_experiment=state.default_experiment,
    )
    recording = Recording(options, state, notices, sweep, is_live=is_live)
    for warning in destination_warnings(options, recording.destination):
        notices.warn(warning)
    if live is None:
        return Tracker(recording, start, record)
    finale = None
    with notices.guard("planning the playoff"):
        _say_where_it_goes(recording)
        finale = live.finale(recording, first)
    return Tracker(recording, start, record, inbox=live.inbox, finale=finale)


def _say_where_it_goes(recording: Recording) -> None:
    options, destination = recording.options, recording.destination
    problem = destination.host.registry.problem_with(recording.model_name(None) or "NAME")
    if problem and options.keep_top_k != 0:
        warn_of_no_model(recording.notices, problem)
    say(opening_line(destination, recording.journal.folder, offline=options.offline))
