"""Who a trial was: its id, name, algorithm and config, from Tune's state or its own folder."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import tree

from rl_tracking.errors import FormatError
from rl_tracking.importer._results import Results
from rl_tracking.importer._state import SavedTrial
from rl_tracking.importer._text import open_text
from rl_tracking.results import leaves, without_addresses
from rl_tracking.tracking import TrialInfo

PARAMS_FILE = "params.json"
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
    if not isinstance(config, dict) and (path := folder / PARAMS_FILE).is_file():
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


def _found_id(folder: Path, results: Results, saved: SavedTrial | None) -> str:
    if saved:
        return saved.id
    # A spreadsheet reads an id such as 12e45678 as a number, so the folder's name comes first.
    in_name = _TRIAL_ID.search(folder.name) if results.is_csv else None
    return in_name[0] if in_name else results.trial_id or folder.name


def trial_info(
    folder: Path, results: Results, saved: SavedTrial | None, taken: set[str]
) -> TrialInfo:
    """What the tracker is told about a trial. Its id is none of those that are `taken`."""
    config = _config(folder, results)
    trial_id = found_id = _found_id(folder, results, saved)
    copies = 1
    while trial_id in taken:  # After a kill, Tune may use an id again.
        trial_id = f"{found_id}-{(copies := copies + 1)}"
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
