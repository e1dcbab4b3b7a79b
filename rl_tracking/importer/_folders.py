"""Finding Tune's experiment folders, and reading what they say about their trials."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import tree

from rl_tracking._notices import Notices
from rl_tracking.errors import FormatError, NotFoundError
from rl_tracking.importer._checkpoints import pair_checkpoints
from rl_tracking.importer._results import RESULT_FILES, Results, survey
from rl_tracking.importer._state import SavedTrial, read_state
from rl_tracking.importer._text import open_text
from rl_tracking.results import leaves, without_addresses
from rl_tracking.tracker import TrialInfo

_PARAMS = "params.json"
_STATUSES = {"TERMINATED": "FINISHED", "ERROR": "FAILED"}
_CLASS = re.compile(r"^<class '(?:__main__\.)?(.+)'>$")
_TRIAL_ID = re.compile(r"(?<=_)(?:[0-9a-f]{5}_\d{5}|[0-9a-f]{8})(?=_)")


@dataclass(frozen=True)
class TrialFolder:
    """What one trial's folder holds."""

    path: Path
    info: TrialInfo
    results: Results
    checkpoints: dict[int, Path]  # By the position of their result
    status: str
    error: str | None


def _is_trial(files: Iterable[str]) -> bool:
    names = set(files)
    return bool(names & set(RESULT_FILES)) or {_PARAMS, "error.txt"} <= names


def find_experiments(root: Path) -> dict[Path, list[Path]]:
    """Each experiment folder at or below `root`, with its trials' folders."""
    if not root.is_dir():
        raise NotFoundError(
            f"There is no folder {root}. Name a Tune experiment's folder, such as "
            "~/ray_results/PPO_2024-05-01_12-00-00. One on cloud storage must be downloaded first."
        )
    experiments: dict[Path, list[Path]] = {}
    visited = set()
    for parent, children, files in os.walk(root.resolve(), followlinks=True):
        folder, real = Path(parent), Path(parent).resolve()
        is_experiment = any(name.startswith("experiment_state-") for name in files)
        if real in visited:
            children.clear()
        elif _is_trial(files) and not is_experiment:
            experiments.setdefault(folder.parent, []).append(folder)
            children.clear()
        visited.add(real)
        # MLflow's own folder holds copies of Tune's logs, if they were saved as artifacts.
        children[:] = sorted(
            c for c in children if c[0] != "." and c not in ("mlruns", "mlartifacts")
        )
    if not experiments:
        raise NotFoundError(
            f"No folder in {root} has a result.json or a progress.csv. Name a Tune experiment's "
            "folder, or a folder of them such as ~/ray_results."
        )
    return experiments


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
    if not isinstance(config, dict) and (path := folder / _PARAMS).is_file():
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


def _info(folder: Path, results: Results, saved: SavedTrial | None, taken: set[str]) -> TrialInfo:
    config = _config(folder, results)
    # A spreadsheet reads an id such as 12e45678 as a number, so the folder's name comes first.
    in_name = _TRIAL_ID.search(folder.name) if results.path.suffix == ".csv" else None
    found_id = saved.id if saved else in_name[0] if in_name else results.trial_id or folder.name
    trial_id, copies = found_id, 1
    while trial_id in taken:  # After a kill, Tune may use an id again.
        trial_id = f"{found_id}-{(copies := copies + 1)}"
    taken.add(trial_id)
    env = f"_{config['env']}".replace("/", "_") if isinstance(config.get("env"), str) else ""
    stem, has_id, _ = folder.name.partition(f"_{found_id}")
    algorithm = saved.algorithm if saved else stem.removesuffix(env) if has_id else "unknown"
    is_rllib = results.is_rllib or {"evaluation_interval", "framework"} <= config.keys()
    if is_rllib and not saved:
        algorithm = folder.name.partition("_")[0]
    name = f"{stem}_{trial_id}" if has_id else folder.name
    return TrialInfo(
        id=trial_id,
        name=(saved and saved.custom_name) or name,
        algorithm=algorithm,
        config=config,
        searched=saved.searched if saved else _searched_in_name(folder, config),
        defaults=_rllib_defaults(algorithm) if is_rllib else {},
        is_rllib=is_rllib,
        folder=folder.absolute().as_posix(),
        is_named=bool(saved.custom_name if saved else not has_id),
    )


def read_experiment(
    folder: Path, trial_folders: Iterable[Path], notices: Notices, on_trial: Callable[[], object]
) -> list[TrialFolder]:
    """An experiment's trials, oldest first. Every file is checked before anything is logged."""
    state = read_state(folder, notices)
    surveyed = []
    for path in trial_folders:
        surveyed.append((path, survey(path, notices)))
        on_trial()
    surveyed.sort(key=lambda pair: next((m.timestamp for m in pair[1].marks if m.timestamp), 1e18))
    trials, taken = [], set[str]()
    for path, results in surveyed:
        saved, error = state.get(path.name), None
        if (path / "error.txt").is_file():
            error = (path / "error.txt").read_text("utf-8", "replace")
        # Tune's state lags behind the results, so a trial that it calls running may be done.
        guess = "FINISHED" if results.is_done else "FAILED" if error and not saved else "KILLED"
        status = _STATUSES.get(saved.status if saved else "", guess)
        checkpoints = pair_checkpoints(
            path, results.marks, saved.checkpoints if saved else {}, notices
        )
        info = _info(path, results, saved, taken)
        trials.append(TrialFolder(path, info, results, checkpoints, status, error))
    return trials
