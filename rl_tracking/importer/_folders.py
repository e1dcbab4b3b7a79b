"""What the folders of one experiment say of its trials: who each was, and what it left."""

import io
import json
import pickle
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import tree

from rl_tracking.errors import FormatError
from rl_tracking.importer._formats import open_text
from rl_tracking.importer._search import (
    ERROR_FILE,
    OLD_RAY_MARKER,
    PARAMS_FILE,
    STATE_FILES,
    LeftOut,
    Reason,
    why_unreadable,
)
from rl_tracking.importer._survey import Mark, Results, note_unread_results, survey
from rl_tracking.policy import ALGORITHM_STATE, Absent
from rl_tracking.results import leaves, without_addresses
from rl_tracking.tracking import TrialInfo
from rl_tracking.utils.notices import Notices

_CLASS = re.compile(r"^<class '(?:__main__\.)?(.+)'>$")
_COUNTED_ID = r"[0-9a-f]{5}_\d{5}"
_TRIAL_ID = re.compile(rf"(?<=_)(?:{_COUNTED_ID}|[0-9a-f]{{8}})(?=_)")
_DATE = r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d"
# Those of every release, since a folder may be older than the installed RLlib
_RLLIB_ALGORITHM = re.compile(
    r"(?:A[23]C|APEX(?:_DDPG|_QMIX)?|APPO|ARS|AlphaStar|AlphaZero|BC|CQL|CRR|DDPG|DDPPO|DQN|DT"
    r"|D(?:REAMER|reamer(?:V3)?)|ES|I(?:MPALA|mpala)|IQL|MADDPG|MAML|MARWIL|MBMPO|PG|PPO|QMIX|R2D2"
    r"|RNNSAC|SAC|SimpleQ|SlateQ|TD3)(?:Trainer)?(?=_|$)"
)
_CHECKPOINT_NAME = re.compile(r"checkpoint_(\d+)")
_STATUSES = {"TERMINATED": "FINISHED", "ERROR": "FAILED"}


class _SafeUnpickler(pickle.Unpickler):
    """Builds a stand-in for every class and function that a pickle names, and so runs none.

    Only a pickle says which result a class trainable's checkpoint belongs to. Metrics need none.
    """

    def find_class(self, module: str, name: str) -> Any:
        return type("Inert", (Absent,), {})


def _plain_values(pickled: bytes) -> Any:
    """A pickle's values, with objects as bags of their attributes. None if it is unreadable."""
    try:
        return _SafeUnpickler(io.BytesIO(pickled)).load()
    except Exception:  # A damaged pickle can raise anything.
        return None


@dataclass(frozen=True)
class _SavedTrial:
    """What Tune's state says of one trial."""

    id: str
    algorithm: str
    custom_name: str | None
    searched: list[str]
    status: str
    # For each checkpoint folder's name, the iteration and timestamp of its result
    checkpoints: dict[str, tuple[Any, Any]]


def _read_state(folder: Path, notices: Notices) -> dict[str, _SavedTrial]:
    """Tune's saved trials, by their folders' names. Of several files, the last one wins."""
    trials: dict[str, _SavedTrial] = {}
    for path in sorted(folder.glob(STATE_FILES)):
        try:
            with open_text(path) as file:
                state = json.load(file)
            # Ray before 2.7 kept one record for each trial, under another key.
            pairs = state.get("trial_data") or [(each, {}) for each in state.get("checkpoints", [])]
            for pair in pairs:
                trial, run = (json.loads(part) if isinstance(part, str) else part for part in pair)
                if logdir := trial.get("relative_logdir") or trial.get("logdir"):
                    name = _posix(logdir).name
                    trials[name] = _saved_trial(trial, run, name)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            notices.warn(f"{path} cannot be read ({error}), so the trials' own files are used.")
    return trials


def _posix(path: str) -> PurePosixPath:
    return PurePosixPath(path.replace("\\", "/"))


def _saved_trial(trial: dict[str, Any], run: dict[str, Any], folder_name: str) -> _SavedTrial:
    checkpoints = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        manager = _plain_values(bytes.fromhex(run["checkpoint_manager"]["value"]))
        for saved in manager._checkpoint_results:  # noqa: SLF001  (As the file has it)
            path, metrics = _posix(saved.checkpoint.path), saved.metrics
            if path.parent.name == folder_name:  # PBT hands a trial its donor's checkpoint.
                checkpoints[path.name] = metrics.get("training_iteration"), metrics.get("timestamp")
    return _SavedTrial(
        id=str(trial["trial_id"]),
        algorithm=str(trial["trainable_name"]),
        custom_name=trial.get("custom_trial_name"),
        searched=list(trial.get("evaluated_params") or ()),
        status=str(trial.get("status")),
        checkpoints=checkpoints,
    )


def steady(value: Any) -> Any:
    """A config without the addresses in its objects' reprs, which differ between processes."""

    def plain(leaf: Any) -> Any:
        is_text = isinstance(leaf, str)
        return _CLASS.sub(r"\1", without_addresses(leaf)) if is_text else leaf

    return tree.map_structure(plain, value)


@cache
def _rllib_defaults(algorithm: str) -> Mapping[str, Any]:
    """The installed RLlib's defaults, as Tune would write them. Empty for an unknown name."""
    from ray.rllib.algorithms.registry import ALGORITHMS

    with suppress(Exception):
        config = ALGORITHMS[algorithm]()[1].to_dict()
        return dict(steady(json.loads(json.dumps(config, default=str))))
    return {}


def _config(folder: Path, results: Results) -> dict[str, Any]:
    """A trial's config. The first result's comes first, because PBT rewrites params.json."""
    config = results.config
    path = folder / PARAMS_FILE
    if not isinstance(config, dict) and path.is_file():
        with open_text(path) as file:
            text = file.read()
        try:
            config = json.loads(text) if text.strip() else {}
        except ValueError as error:
            raise FormatError(f"{path} is not JSON ({error}). Repair or delete it.") from None
    return steady(config) if isinstance(config, dict) else {}


def _searched_in_name(folder: Path, config: Mapping[str, Any]) -> list[str]:
    """The searched paths, by their last parts in a folder's name such as `..._lr=0.01_...`."""
    paths: dict[str, str] = {}
    for path, _ in sorted(leaves(config), key=lambda leaf: leaf[0].count("/")):
        paths.setdefault(path.rpartition("/")[2].strip("_"), path)
    searched = []
    for words in re.findall(r"(\w+)=", folder.name):
        endings = (words.split("_", cut)[-1] for cut in range(words.count("_") + 1))
        searched += [paths[ending] for ending in endings if ending in paths][:1]
    return searched


def _algorithm_in_name(name: str, trial_id: str, env: Any, is_rllib: bool) -> str:
    """The trainable in Tune's `TRAINABLE_ENV_ID_NUMBER_..._DATE`. Other names say nothing sure."""
    if known := _RLLIB_ALGORITHM.match(name):
        return known[0]
    stem, has_id, rest = name.partition(f"_{trial_id}_")
    is_tunes = has_id and (re.fullmatch(_COUNTED_ID, trial_id) or re.search(_DATE, rest))
    ending = f"_{env}".replace("/", "_") if isinstance(env, str) else ""
    if not is_tunes:
        return "unknown"
    if not is_rllib:
        return stem.removesuffix(ending)
    # An algorithm of the user's own is a class, and Tune puts the env after it.
    is_class = stem[:1].isupper() and "_" in stem
    return stem.partition("_")[0] if is_class else "unknown"


def _found_id(folder: Path, results: Results, saved: _SavedTrial | None) -> str:
    if saved:
        return saved.id
    # A spreadsheet reads an id such as 12e45678 as a number, so the folder's name comes first.
    in_name = _TRIAL_ID.search(folder.name) if results.is_csv else None
    return in_name[0] if in_name else results.trial_id or folder.name


def _trial_info(
    folder: Path, results: Results, saved: _SavedTrial | None, taken: set[str]
) -> TrialInfo:
    """What the tracker is told about a trial. Its id is none of those that are `taken`."""
    config = _config(folder, results)
    trial_id = found_id = _found_id(folder, results, saved)
    copies = 1
    while trial_id in taken:  # After a kill, Tune may use an id again.
        copies += 1
        trial_id = f"{found_id}-{copies}"
    is_rllib = results.is_rllib or {"evaluation_interval", "framework"} <= config.keys()
    stem, has_id, _ = folder.name.partition(f"_{found_id}")
    if saved:
        algorithm, searched, custom_name = saved.algorithm, saved.searched, saved.custom_name
    else:
        algorithm = _algorithm_in_name(folder.name, found_id, config.get("env"), is_rllib)
        searched, custom_name = _searched_in_name(folder, config), None if has_id else folder.name
    return TrialInfo(
        id=trial_id,
        name=custom_name or (f"{stem}_{trial_id}" if has_id else folder.name),
        algorithm=algorithm,
        config=config,
        searched=searched,
        defaults=_rllib_defaults(algorithm) if is_rllib else {},
        is_rllib=is_rllib,
        folder=folder.absolute().as_posix(),
        is_named=bool(custom_name),
    )


def _files(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def _why_not_copied(checkpoint: Path) -> Reason | None:
    for path in (checkpoint, *checkpoint.rglob("*")):
        if reason := why_unreadable(path):
            return reason
    return None if _files(checkpoint) else Reason.UNPAIRED_CHECKPOINT


def _pickled(path: Path, key: str) -> Any:
    values = _plain_values(path.read_bytes()) if path.is_file() else None
    return values.get(key) if isinstance(values, dict) else None


def _own_iteration(checkpoint: Path, earlier: Path | None) -> Any:
    """The iteration that a checkpoint itself names, for one that Tune's state does not list."""
    # Before Ray 2.7, a file said the iteration. So did the name, unless a function chose it.
    for metadata in checkpoint.glob("*.tune_metadata"):
        iteration = _pickled(metadata, "iteration")
        if iteration is not None:
            return iteration
    number = int(checkpoint.name.partition("_")[2])
    if any((checkpoint / name).exists() for name in (OLD_RAY_MARKER, f"checkpoint-{number}")):
        return number
    if earlier and _files(earlier) - _files(checkpoint):  # A kill came while it was being written.
        return None
    return _pickled(checkpoint / ALGORITHM_STATE, "training_iteration")


def _pair_checkpoints(
    folder: Path, marks: Sequence[Mark], saved: Mapping[str, tuple[Any, Any]], left_out: LeftOut
) -> dict[int, Path]:
    """The checkpoints that are still there, by the position of their result.

    Since Ray 2.7 the number in `checkpoint_000003` counts saves, so it is never used to guess.
    """
    # If a restore used a name again, the folder holds the later weights.
    named = {mark.checkpoint: place for place, mark in enumerate(marks) if mark.checkpoint}
    by_iteration: dict[Any, list[int]] = {}
    for place, mark in enumerate(marks):
        by_iteration.setdefault(mark.iteration, []).append(place)
    paired: dict[int, Path] = {}
    earlier = None
    for checkpoint in sorted(folder.iterdir()):
        name = checkpoint.name
        if not ((_CHECKPOINT_NAME.fullmatch(name) or name in named) and checkpoint.is_dir()):
            continue
        if reason := _why_not_copied(checkpoint):
            left_out.add(checkpoint, reason)
            continue
        if name in named:
            places = [named[name]]
        else:
            iteration, timestamp = saved.get(name, (None, None))
            if not isinstance(iteration, int):
                iteration = _own_iteration(checkpoint, earlier)
            places = by_iteration.get(iteration, []) if isinstance(iteration, int) else []
            if len(places) > 1:  # A retry or PBT made this iteration come round again.
                places = [place for place in places if marks[place].timestamp == timestamp]
        if len(places) == 1:
            paired[places[0]] = earlier = checkpoint
    for checkpoint in paired.values():
        left_out.take_back(checkpoint)
    return paired


@dataclass(frozen=True)
class TrialFolder:
    """What one trial's folder holds."""

    path: Path
    info: TrialInfo
    results: Results
    checkpoints: dict[int, Path]  # By the position of their result
    status: str
    error: str | None


def _error(folder: Path) -> str | None:
    if not (folder / ERROR_FILE).is_file():
        return None
    with open_text(folder / ERROR_FILE) as file:
        return "\n".join(file.read().splitlines())


def _status(results: Results, saved: _SavedTrial | None, error: str | None) -> str:
    if saved and saved.status in _STATUSES:
        return _STATUSES[saved.status]
    # Tune's state lags behind the results, so a trial that it calls running may be done.
    if results.is_done:
        return "FINISHED"
    return "FAILED" if error and not saved else "KILLED"


def read_experiment(
    folder: Path,
    trial_folders: Iterable[Path],
    notices: Notices,
    left_out: LeftOut,
    on_trial: Callable[[], object],
) -> list[TrialFolder]:
    """An experiment's trials, oldest first. Every file is checked before anything is logged."""
    state = _read_state(folder, notices)
    surveyed = []
    for path in trial_folders:
        results = survey(path, notices)
        note_unread_results(results, left_out)
        surveyed.append((path, results))
        on_trial()
    surveyed.sort(key=lambda pair: pair[1].first_timestamp or float("inf"))
    trials, taken = [], set[str]()
    for path, results in surveyed:
        saved, error = state.get(path.name), _error(path)
        saves = saved.checkpoints if saved else {}
        trial = TrialFolder(
            path=path,
            info=_trial_info(path, results, saved, taken),
            results=results,
            checkpoints=_pair_checkpoints(path, results.marks, saves, left_out),
            status=_status(results, saved, error),
            error=error,
        )
        taken.add(trial.info.id)
        trials.append(trial)
    return trials
