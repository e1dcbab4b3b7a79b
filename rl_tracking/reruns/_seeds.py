"""Seeds that share no random numbers with those of earlier trials.

RLlib adds a runner's index and an env's index to the seed, and a million for evaluation. So seeds 1
and 2 play many of the same episodes, and new ones are far apart.
"""

import itertools
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from rl_tracking.errors import ArgumentError
from rl_tracking.results import is_seed, key_text, safe_key

_SMALLEST_GAP = 1000
_EVALUATION_OFFSET = 1_000_000
_LARGEST = 2**32 - 2 * _EVALUATION_OFFSET  # NumPy's limit, with room for RLlib's offsets
_ADDS_TO_THE_SEED = re.compile(r"(?:^|[/_])num_(?:env_runners|envs_per_env_runner|workers)$")


def checked_seeds(seeds: Any) -> int | list[int]:
    def is_whole(value: Any, least: int) -> bool:
        is_int = isinstance(value, Integral) and not isinstance(value, bool)
        return is_int and least <= value <= _LARGEST

    if is_whole(seeds, 1):
        return int(seeds)
    given = list(seeds) if isinstance(seeds, Iterable) else []
    if given and all(is_whole(each, 0) for each in given) and len(set(given)) == len(given):
        return [int(each) for each in given]
    raise ArgumentError(
        f"seeds={seeds!r} is not valid: give how many new seeds to train, or a list of different "
        "whole numbers from 0."
    )


def new_seeds(count: int, earlier: Sequence[Mapping[str, str]]) -> list[int]:
    """Round seeds, given the params of the trials that there are."""
    used, widest = set(), 0
    for params in earlier:
        numbers = {name: int(text) for name, text in params.items() if text.isdecimal()}
        used |= {number for name, number in numbers.items() if is_seed(name)}
        widest = max(
            widest, sum(n for name, n in numbers.items() if _ADDS_TO_THE_SEED.search(name))
        )
    gap = _SMALLEST_GAP
    while gap < 4 * widest:
        gap *= 10
    offsets = (-_EVALUATION_OFFSET, 0, _EVALUATION_OFFSET)
    taken = {round((seed + offset) / gap) for seed in used for offset in offsets}
    free = (number * gap for number in itertools.count(1) if number not in taken)
    return list(itertools.islice(free, count))


def why_it_may_differ(config: Any) -> str | None:
    """What in RLlib makes two runs of a config differ on one seed, if anything is known to."""
    if config.min_time_s_per_iteration or config.evaluation_duration == "auto":
        return "how much it samples depends on the clock"
    if config.is_multi_agent and not os.environ.get("PYTHONHASHSEED", "").isdecimal():
        return (
            "RLlib takes agents and modules in the order of Python's sets. Set PYTHONHASHSEED to "
            "one number for the original and for its rerun"
        )
    return None


def varied_seeds(repeats: Sequence[Mapping[str, str]]) -> list[str]:
    """The params besides `seed` in which the repeats of a configuration differ."""
    names = {name for params in repeats for name in params if is_seed(name) and name != "seed"}
    return sorted(name for name in names if len({params.get(name) for params in repeats}) > 1)


def with_seeds(settings: Mapping[Any, Any], seeds: Mapping[str, Any], prefix: str = "") -> Any:
    """A config with other values for some params."""
    changed = dict(settings)
    for key, value in settings.items():
        path = prefix + key_text(key)
        name = safe_key(path.removeprefix("_"))
        if name in seeds:
            changed[key] = seeds[name]
        elif isinstance(value, dict) and any(each.startswith(f"{name}/") for each in seeds):
            changed[key] = with_seeds(value, seeds, f"{path}/")
    return changed
