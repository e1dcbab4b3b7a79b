"""What a run records beside its config.json, so that it can be trained again.

This imports neither RLlib nor torch.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from rl_tracking.results import is_dataclass_instance, key_text
from rl_tracking.rllib._config import as_list
from rl_tracking.rllib._seeding import seed_replay

TYPES_TAG = "rl_tracking_types"  # What JSON does not tell of the config's values
OPTIONS_TAG = "rl_tracking_options"  # The callback's options that decide scores and versions
RERUN_TAG = "rerun_of"
# A config carries a model's code in this setting, under this key.
CARRYING_SETTING, CARRIER_KEY = "extra_python_environs_for_worker", "rl_tracking_code"
INIT_HOOKS = "callbacks_on_algorithm_init"

OBJECT, TUPLE, SET, LITERAL_KEYS = "object", "tuple", "set", "keys"
_MOST_VALUES = 20_000
_DEEPEST = 20


@dataclasses.dataclass(frozen=True)
class Original:
    """The trial that another repeats on a new seed."""

    run_id: str
    configuration: str
    params: Mapping[str, str]


class RepeatedConfig(dict[str, Any]):
    """A trial's config that names its original. No copy does, so no later run inherits that."""

    def __init__(self, settings: Mapping[str, Any], original: Original) -> None:
        super().__init__(settings)
        self.original = original

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def without_loans(config: Mapping[Any, Any]) -> dict[Any, Any]:
    """A config without the code and the seeding that loading gave it, which are no settings."""
    settings, carried = dict(config), config.get(CARRYING_SETTING)
    if isinstance(carried, Mapping) and CARRIER_KEY in carried:
        settings[CARRYING_SETTING] = {k: v for k, v in carried.items() if k != CARRIER_KEY}
    hooks = as_list(config.get(INIT_HOOKS))
    if any(hook is seed_replay for hook in hooks):
        settings[INIT_HOOKS] = [hook for hook in hooks if hook is not seed_replay] or None
    return settings


def types_in(config: Mapping[Any, Any]) -> dict[str, str] | None:
    """By path, each type that JSON lacks. A dataclass has its name. None if there are too many."""
    walk = (each for key, value in config.items() for each in _types(value, key_text(key), 0))
    found = list(islice(walk, _MOST_VALUES))
    return {path: kind for path, kind in found if kind} if len(found) < _MOST_VALUES else None


def changed_types(config: Mapping[Any, Any], defaults: Mapping[Any, Any]) -> dict[str, str] | None:
    """The types that are not those of the defaults, with "" for one that JSON has."""
    own, usual = (
        types_in(config),
        types_in({k: v for k, v in defaults.items() if k in config}) or {},
    )
    if own is None:
        return None
    return {path: own.get(path, "") for path in own | usual if own.get(path) != usual.get(path)}


def _types(value: Any, path: str, depth: int) -> Iterator[tuple[str, str]]:
    parts: Any = ()
    if value is None or type(value) in (bool, int, float, str) or isinstance(value, np.generic):
        kind = ""
    elif is_dataclass_instance(value):
        kind = f"{type(value).__module__}.{type(value).__qualname__}"
        parts = ((each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value))
    elif isinstance(value, dict):
        kind = "" if all(isinstance(key, str) for key in value) else LITERAL_KEYS
        parts = value.items()
    elif type(value) in (list, tuple):
        kind, parts = TUPLE if isinstance(value, tuple) else "", enumerate(value)
    elif type(value) is set and all(type(each) in (int, str) for each in value):
        kind = SET
    else:
        kind = OBJECT
    yield path, kind
    for key, part in parts if depth < _DEEPEST else ():
        yield from _types(part, f"{path}/{key_text(key)}", depth + 1)
