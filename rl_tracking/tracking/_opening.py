"""Opening a sweep, for the callback, `start_run` and `import` alike.

Which store and experiment it goes to is worked out without importing MLflow.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from rl_tracking.delivery import Destination, Sweep, warn_of_no_model, with_password
from rl_tracking.results import PlainConfig
from rl_tracking.store import Feature, active_run, chosen_experiment, sqlite_file
from rl_tracking.tracking._options import TrackingOptions
from rl_tracking.tracking._recording import Recording
from rl_tracking.tracking._state import SweepState
from rl_tracking.tracking._tracker import Finale, SweepStart, Tracker, recall_secrets
from rl_tracking.tracking._trial import TrialInfo
from rl_tracking.tracking.media import Inbox
from rl_tracking.tracking.runs._provenance import Provenance, provenance
from rl_tracking.tracking.runs._texts import run_name
from rl_tracking.utils.notices import Notices, say
from rl_tracking.utils.secrets import MASK, masked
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
        env=state.rankings[0].env if state.rankings else first.env_id,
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
    say(_opening_line(destination, recording.journal.folder, offline=options.offline))


def settle_destination(
    options: TrackingOptions, state: SweepState, fallback_name: str, *, is_live: bool
) -> str | None:
    """Put the destination into `state`, and return the user's run to nest under, if any."""
    # `mlflow.set_tracking_uri`, `set_registry_uri` and `set_workspace` set these variables too.
    tracking_uri = options.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    registry_uri = options.registry_uri or os.environ.get("MLFLOW_REGISTRY_URI")
    active = active_run(options.tracking_uri)
    name, experiment_id = options.experiment_name, None
    if name is None and active:
        experiment_id = active.info.experiment_id
    elif name is None:
        name, experiment_id = chosen_experiment(options.tracking_uri)
    # `mlflow run` and the jobs of Azure ML name their run so. Only the sender can look it up.
    outer_run = os.environ.get("MLFLOW_RUN_ID") if is_live and not active else None
    destination = Destination(
        tracking_uri=tracking_uri or None,
        registry_uri=registry_uri or None,
        folder=str(_lasting_folder(tracking_uri)),
        experiment_name=None if experiment_id else name or fallback_name[:500],
        experiment_id=experiment_id,
        workspace=os.environ.get("MLFLOW_WORKSPACE", "").strip() or None,
        outer_run=outer_run or None,
        joins_outer_run=bool(outer_run) and options.experiment_name is None,
    )
    saved = state.destination
    if saved and options.tracking_uri in (None, saved.tracking_uri):
        # A restore goes on where it was, from any folder, also if that one has moved.
        destination = replace(saved, folder=str(saved.working_folder))
    state.destination = destination.without_secrets()
    if not (experiment_id or name) and destination.experiment_name == fallback_name[:500]:
        state.default_experiment = destination.experiment_name
    return active.info.run_id if active else None


def _lasting_folder(tracking_uri: str | None) -> Path:
    """The working folder, where a local store keeps its files. Ray deletes a job's own."""
    file = sqlite_file(tracking_uri or "")
    if not _is_rays(Path.cwd()):
        return Path.cwd()
    if file and file.is_absolute():
        return file.parent
    lasting = Path.home() / ".rl_tracking" / "store"
    links = [Path(name) for name in ("mlflow.db", "mlruns")]
    if tracking_uri is None and all(link.is_symlink() or not link.exists() for link in links):
        with suppress(OSError):
            (lasting / "mlruns").mkdir(parents=True, exist_ok=True)
            for link in links:  # The job's loaders look for the store in its working folder.
                if not link.is_symlink():
                    link.symlink_to(lasting / link)
            return lasting
    return Path.cwd()


def _is_rays(folder: Path) -> bool:
    return "runtime_resources" in folder.parts


def destination_warnings(options: TrackingOptions, destination: Destination) -> Iterator[str]:
    """What Tune's driver lacks to reach the store. It may not be where the callback was built."""
    if options.offline:
        return
    if fix := destination.host.missing_plugin():
        yield f"Everything is kept for `rl-tracking sync`, since {fix}"
    missing = _missing_variables(options) if options.has_lost_its_secrets else None
    if missing:
        yield (
            "The callback's token or password is never pickled, so it did not reach this process, "
            f"as with Ray Client or a restore. Set {missing} where Tune's driver runs, for example "
            "in runtime_env['env_vars']."
        )
    file = sqlite_file(destination.tracking_uri or "sqlite:///mlflow.db")
    is_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ and destination.tracking_uri is None
    is_disposable = _is_rays(Path(destination.folder))
    if is_job or (is_disposable and file and not file.is_absolute()):
        yield (
            f"This is a Ray job, and its runs go to a store in {destination.folder}, on the "
            f"cluster{', which Ray deletes after the job' if is_disposable else ''}. Pass "
            "tracking_uri=..., or set MLFLOW_TRACKING_URI in runtime_env['env_vars']."
        )


def _opening_line(destination: Destination, journal: Path, *, offline: bool) -> str:
    """The line that says where a sweep's runs go."""
    number, name = destination.experiment_id, destination.experiment_name
    experiment = f"the experiment {name!r}" if name else f"experiment {number}"
    if destination.joins_outer_run:
        experiment = f"the experiment of run {destination.outer_run}"
    elif name and destination.host.has_experiment_paths and not name.startswith("/"):
        experiment += " of your user folder"
    if offline:
        return (
            f"Offline: runs go to {journal}, and from there to {experiment} by `rl-tracking sync`."
        )
    uri = masked(destination.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI", ""))
    has_page = destination.host.has(Feature.OWN_UI) and not destination.joins_outer_run
    if has_page and uri.startswith(("http://", "https://")):
        server = re.sub(r"//[^/]*@", "//", uri).partition("?")[0].rstrip("/")
        page = f"/{number}" if number else f"?experimentSearchFilter={quote(name or '', safe='')}"
        return f"Runs go to {experiment} at {server}/#/experiments{page}"
    return f"Runs go to {experiment} in {destination}."


def _missing_variables(options: TrackingOptions) -> str | None:
    uris = {
        "MLFLOW_TRACKING_URI": options.tracking_uri,
        "MLFLOW_REGISTRY_URI": options.registry_uri,
    }
    with_secret = {variable: uri for variable, uri in uris.items() if uri and MASK in uri}
    has_login = any(os.environ.get(f"MLFLOW_TRACKING_{name}") for name in ("TOKEN", "PASSWORD"))
    for variable, uri in with_secret.items():
        is_whole = with_password(uri, variable) == os.environ.get(variable)
        if not (is_whole or (has_login and uri.startswith("http"))):
            return f"{variable} to the whole URI"
    return None if with_secret or has_login else "MLFLOW_TRACKING_TOKEN"
