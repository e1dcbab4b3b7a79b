"""A trial's config as plain data without secrets, and the params that are worth a column."""

import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from inspect import signature
from itertools import islice
from types import FunctionType
from typing import Any

import numpy as np

from rl_tracking.results._flatten import MAX_DEPTH, MAX_KEYS
from rl_tracking.results._names import key_text, safe_key, without_addresses
from rl_tracking.utils.secrets import MaskedConfig, rank_of
from rl_tracking.utils.tensors import without_torch
from rl_tracking.utils.text import digest, storable

_MAX_PARAM_LENGTH = 6000
_LONGEST_ARRAY = 1000
LEFT_OUT = "<left out>"
# RLlib adds these to a config when it builds the algorithm, so only a loop has them.
SET_BY_RLLIB = (
    "class",
    "simple_optimizer",
    "replay_buffer_config/metrics_num_episodes_for_smoothing",
)


def object_text(value: Any) -> str:
    """An object's name or repr, the same in every process."""
    if isinstance(value, functools.partial):
        return f"partial({object_text(value.func)})"
    if isinstance(value, Enum):
        return str(value.value)
    try:
        if isinstance(name := getattr(value, "__qualname__", None), str):
            return f"{getattr(value, '__module__', '')}.{name}".removeprefix("__main__.")
        return without_addresses(repr(value))
    except Exception:
        return f"<{type(value).__qualname__}>"


def is_dataclass_instance(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _changed_fields(instance: Any) -> dict[str, Any]:
    values = {field: getattr(instance, field.name, None) for field in dataclasses.fields(instance)}

    def default(field: dataclasses.Field[Any]) -> Any:
        return field.default_factory() if callable(field.default_factory) else field.default

    return {
        f.name: value
        for f, value in values.items()
        if object_text(value) != object_text(default(f))
    }


def _contents(value: Any) -> Any:
    """What an object holds, where its name or its repr would leave that out."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__array__") and not isinstance(value, type):  # Also tensors and DataFrames
        array = np.asarray(without_torch(value))
        if array.size <= _LONGEST_ARRAY:
            return array.tolist() if array.ndim else str(array)
        data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
        return hashlib.sha256(data).hexdigest()
    if isinstance(value, functools.partial):
        return {"function": value.func, "arguments": value.args, **value.keywords}
    if isinstance(value, FunctionType) and value.__closure__:
        cells = (cell.cell_contents for cell in value.__closure__)
        closure = dict(zip(value.__code__.co_freevars, cells, strict=True))
        return {"function": object_text(value), **closure}
    if is_dataclass_instance(value):
        held = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    elif type(value).__repr__ is object.__repr__:  # type: ignore[comparison-overlap]
        held = getattr(value, "__dict__", {})
    else:
        return value
    return {"class": type(value).__qualname__, **held}


class PlainConfig(MaskedConfig):
    """A config as JSON values, in `data`, with the values in `secrets` masked.

    Objects become text for people to read. With `in_full` they become all that they hold, so that
    different ones give different data. A `searched` value is less readily taken for a secret.
    `keys` are more names that hold one, and the `known` secrets are masked wherever they stand.
    """

    def __init__(
        self,
        config: Mapping[Any, Any],
        searched: Iterable[str] = (),
        *,
        in_full: bool = False,
        keys: Collection[str] = (),
        known: Iterable[str] = (),
    ) -> None:
        self._in_full, self._budget = in_full, 5 * MAX_KEYS
        choices = {path.rpartition("/")[2] for path in searched}
        super().__init__(self._plain(config, ()), keys, known, choices)

    def _plain(self, value: Any, ancestors: tuple[int, ...]) -> Any:
        try:
            return self._convert(value, ancestors)
        except Exception:  # One odd object must not cost the trial its run.
            return f"<{type(value).__qualname__}>"

    def _convert(self, value: Any, ancestors: tuple[int, ...]) -> Any:
        self._budget -= 1
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or (isinstance(value, int | float) and not isinstance(value, Enum)):
            return value
        # Two tasks may differ behind a large table, or only at its end.
        is_table = isinstance(value, list | tuple) and (len(value) > MAX_KEYS or self._budget < 0)
        if self._in_full and is_table:
            return digest(storable(object_text(value)), 24)
        is_spent = self._budget < (-5 * MAX_KEYS if self._in_full else 0)
        if id(value) in ancestors or len(ancestors) > MAX_DEPTH or is_spent:
            return LEFT_OUT
        inside = (*ancestors, id(value))
        value = _contents(value) if self._in_full else value
        if any(kind.__name__ == "AlgorithmConfig" for kind in type(value).__mro__):
            value = value.to_dict()  # As `evaluation_config` may be.
        elif is_dataclass_instance(value):
            value = _changed_fields(value)
        elif isinstance(value, tuple) and "sure" in map(rank_of, getattr(value, "_fields", ())):
            value = value._asdict()  # type: ignore[attr-defined]
        if isinstance(value, Mapping):
            plain: dict[str, Any] = {}
            for key, item in islice(value.items(), MAX_KEYS):
                name = storable(key_text(key))
                if name in plain:
                    name = f"{name} ({type(key).__name__})"
                plain[name] = self._plain(item, inside)
            return plain
        if isinstance(value, set | frozenset):
            value = sorted(value, key=object_text)
        if isinstance(value, list | tuple):
            return [self._plain(item, inside) for item in value[:MAX_KEYS]]
        return storable(value if type(value) is str else object_text(value))


def leaves(data: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def is_seed(name: str) -> bool:
    """Whether a param only tells repeats of one configuration apart, as a `Repeater`'s index."""
    return bool(re.search(r"(?i)(?:^|[/_.])seed$|^_*trial_index_*$", name))


def is_searched(path: str, searched: Iterable[str]) -> bool:
    # A choice among dicts is a branch above the leaf; a choice in a list is below it.
    leaf = f"{path.lstrip('_')}/"
    branches = (f"{name.lstrip('_')}/" for name in searched)
    return any(leaf.startswith(branch) or branch.startswith(leaf) for branch in branches)


def select_params(
    config: Mapping[str, Any], defaults: Mapping[str, Any], searched: Iterable[str]
) -> dict[str, Any]:
    """The searched values first, then those that differ from the defaults, by MLflow name."""
    default_values = dict(leaves(defaults))
    searched = tuple(searched)
    params: dict[str, Any] = {}
    for path, value in sorted(leaves(config), key=lambda leaf: not is_searched(leaf[0], searched)):
        unset = value in (None, {}) and bool(defaults) and path not in default_values
        is_default = path in default_values and str(default_values[path]) == str(value)
        is_internal = path.startswith("__") or (bool(defaults) and path in SET_BY_RLLIB)
        if is_searched(path, searched) or not (unset or is_default or is_internal):
            # RLlib stores some settings under an underscore that the user never typed.
            name = safe_key(path.removeprefix("_") if defaults else path)
            while name in params:
                name = safe_key(f"{name}-{digest(name)}")
            params[name] = value
    return params


def training_keywords(config: Any) -> list[str]:
    """What an RLlib config's `training(...)` sets: the hyperparameters."""
    setters = [vars(cls)["training"] for cls in type(config).__mro__ if "training" in vars(cls)]
    return [name for setter in reversed(setters) for name in signature(setter).parameters]


def param_text(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    return text if len(text) <= _MAX_PARAM_LENGTH else f"{text[: _MAX_PARAM_LENGTH - 3]}..."
