"""The two ways into a playoff: as a live sweep ends, or later from a file beside its shortlists."""

import math
import os
import pickle
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rl_tracking.delivery import Sweep
from rl_tracking.errors import FormatError, NotFoundError
from rl_tracking.flavor import require_permission
from rl_tracking.packing import gymnasium_specs
from rl_tracking.playoff._outcome import Ending, run_names
from rl_tracking.playoff._plan import Plan
from rl_tracking.playoff._running import conclude
from rl_tracking.rllib import pickled_env
from rl_tracking.scores import Measurement
from rl_tracking.tracking import Recording, SweepState, TopK, TrackingOptions, TrialInfo
from rl_tracking.utils.notices import Notices

FORMAT_VERSION = 1  # Raise it if an older release would misread the file.
_FILE = "playoff.pkl"


class Finale:
    """The end of a live sweep, with or without a playoff."""

    def __init__(self, recording: Recording, first: TrialInfo) -> None:
        self._recording = recording
        self._plan = Plan.for_a_sweep(
            recording.options,
            first,
            recording.journal.folder,
            recording.notices,
            is_plain_loop=recording.sweep.name is None,
        )
        self.shortlist_for = self._plan.shortlist_for(recording.notices)

    def conclude(self, rankings: list[TopK], status: str, *, quiet: bool) -> list[str]:
        recording, plan, notices = self._recording, self._plan, self._recording.notices
        endings = []
        with notices.guard("preparing the playoff"):
            names = run_names(recording.state)
            endings = [Ending(top, recording.model_name(top.other_env), names) for top in rankings]
            plan.allow_for(recording.elapsed())
            _save_for_later(plan, endings, recording.state, recording.sweep, notices.secrets)
        return conclude(endings, status, plan, recording.session, notices, quiet=quiet)


def _save_for_later(
    plan: Plan, endings: Sequence[Ending], state: SweepState, sweep: Sweep, secrets: set[str]
) -> None:
    """Write down what only this process knows: the options, and how to find the user's code."""
    from ray import cloudpickle

    if plan.folder is None or not plan.folder.is_dir():
        return
    envs = *plan.env_names, plan.terms.env, *(ranking.env for ranking in state.rankings)
    names = [name for name in envs if isinstance(name, str)]
    saved = {
        "format": FORMAT_VERSION,
        "folder": str(Path.cwd()),
        "path": [str(Path(entry).absolute()) for entry in sys.path],
        "state": state.to_saved(),
        "sweep": asdict(sweep),
        "budget": plan.budget,
        "secrets": secrets,  # The checkpoints beside it hold them too.
        "rankings": {
            each.top.key: (each.model, each.top.latest and each.top.latest.to_tags())
            for each in endings
        },
        # These may name the user's code, so they are unpickled once that can be imported.
        "options": cloudpickle.dumps(vars(plan.options)),
        "specs": cloudpickle.dumps(gymnasium_specs(names)),
        "factories": {name: pickled for name in names if (pickled := pickled_env(name))},
    }
    (plan.folder / _FILE).write_bytes(pickle.dumps(saved))
    plan.is_saved = True


def finish_playoff(folder: Path, changes: Mapping[str, Any]) -> bool:
    """Play a saved playoff, with `changes` to its `confirm`. Says whether each has a verdict."""
    import ray

    folder = folder.expanduser().absolute()
    saved, notices = _load(folder), Notices()
    notices.secrets.update(saved.get("secrets", ()))
    _restore_the_code(saved)
    options = TrackingOptions.from_pickle(pickle.loads(saved["options"]))
    confirm = dict(options.confirm) if isinstance(options.confirm, Mapping) else {}
    options = replace(options, confirm=confirm | {"timeout": math.inf} | dict(changes))
    plan = Plan(options, folder, acts=True, can_be_restored=False)
    plan.is_saved, plan.budget = True, changes.get("budget") or saved["budget"]
    state = SweepState.from_saved(saved["state"], options)
    if not ray.is_initialized():
        ray.init(include_dashboard=False, logging_level="WARNING")
    sweep = Sweep(**saved["sweep"])
    recording = Recording(
        options, state, notices, sweep, is_live=True, folder=folder.with_suffix("")
    )
    session, packer = recording.session, recording.packer
    endings = []
    for ranking in state.rankings:
        top = TopK(recording, ranking, plan.shortlist_for(notices))
        if top.key in saved["rankings"] and (folder / top.key).is_dir():
            model, tags = saved["rankings"][top.key]
            top.latest = Measurement.from_tags(tags or {})
            endings.append(Ending(top, model, run_names(state)))
    if packer:
        packer.wait()
    conclude(endings, "FINISHED", plan, session, notices)
    return all(ending.verdict for ending in endings)


def _load(folder: Path) -> dict[str, Any]:
    require_permission()
    try:
        saved: dict[str, Any] = pickle.loads((folder / _FILE).read_bytes())
        version = saved["format"]
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(
            f"There is no unfinished playoff in {folder}. It may have been finished since; "
            "`rl-tracking evaluate models:/NAME --budget 400` plays the registered versions."
        ) from None
    except (pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError) as error:
        raise FormatError(
            f"{folder / _FILE} is damaged ({error}). `rl-tracking evaluate {folder} --budget 400` "
            "still ranks its checkpoints."
        ) from None
    if version > FORMAT_VERSION:
        raise FormatError(f"A newer rl_tracking wrote {folder}. Upgrade to finish its playoff.")
    return saved


def _restore_the_code(saved: Mapping[str, Any]) -> None:
    """Have this process and its workers find what the training did."""
    import gymnasium
    from ray import tune

    with suppress(OSError):
        os.chdir(saved["folder"])
    added = [entry for entry in saved["path"] if entry not in sys.path]
    sys.path += added
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [inherited, *added]))
    gymnasium.registry.update(pickle.loads(saved["specs"]))
    for name, pickled in saved["factories"].items():
        tune.register_env(name, pickle.loads(pickled))
