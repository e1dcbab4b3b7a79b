"""A trial's config as plain data without secrets, and the params that are worth a column."""

import dataclasses
import functools
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from itertools import islice
from types import FunctionType
from typing import Any

import numpy as np

from rl_tracking.results._flatten import MAX_DEPTH, MAX_KEYS
from rl_tracking.results._names import key_text, safe_key, without_addresses
from rl_tracking.utils.secrets import (
    MASK,
    environment_secrets,
    find,
    is_among,
    is_secret,
    name_before,
    occurrences,
    rank_of,
    replaced,
)
from rl_tracking.utils.text import digest, storable

_MAX_PARAM_LENGTH = 6000
_LONGEST_ARRAY = 1000
_LEFT_OUT = "<left out>"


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
        array = np.asarray(value)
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
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        held = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    elif type(value).__repr__ is object.__repr__:  # type: ignore[comparison-overlap]
        held = getattr(value, "__dict__", {})
    else:
        return value
    return {"class": type(value).__qualname__, **held}


class PlainConfig:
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
        self._searched = {path.rpartition("/")[2] for path in searched}
        self._in_full, self._keys = in_full, keys
        self.secrets: set[str] = set()
        self.secret_keys: set[str] = set()  # Those that are masked as a whole
        self._budget = 5 * MAX_KEYS
        data = self._without_named_secrets(self._plain(config, ()), "", is_a_choice=False)
        self._known = {*self.secrets, *known, *environment_secrets(keys)}
        self.data: dict[str, Any] = self._without_repeats(data) if self._known else data

    def _without_named_secrets(self, value: Any, name: str, *, is_a_choice: bool) -> Any:
        is_a_choice |= name in self._searched or name.endswith("model_config")
        if rank_of(name) or is_among(name, self._keys):
            inside = list(_values_in(value))
            tested = inside if value in inside else (v for v in inside if isinstance(v, str))
            if any(is_secret(name, v, self._keys, may_be_a_choice=is_a_choice) for v in tested):
                texts = (str(v) for v in inside if isinstance(v, str) or v is value)
                self.secrets.update(re.sub(r"^b'(.*)'$", r"\1", text) for text in texts)
                self.secret_keys.add(name)
                return MASK
        masked = functools.partial(self._without_named_secrets, is_a_choice=is_a_choice)
        if isinstance(value, dict):  # A variable may stand as {"name": "API_KEY", "value": ...}.
            names = {"value": name_before(value.get("name"), value.get("value"), is_pair=True)}
            return {self._text(k): masked(item, names.get(k) or k) for k, item in value.items()}
        if isinstance(value, list):
            pairs = zip([None, *value], value, strict=False)
            return [masked(b, name_before(a, b, is_pair=len(value) == 2)) for a, b in pairs]
        return self._text(value) if isinstance(value, str) else value

    def _text(self, text: str) -> str:
        found = list(find(text, keys=self._keys)) if len(text) > 8 else []
        self.secrets.update(each.secret for each in found)
        return replaced(text, found, lambda _: MASK)

    def _without_repeats(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._without_repeats(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._without_repeats(item) for item in value]
        if not isinstance(value, str):
            return value
        found = list(occurrences(value, self._known))
        self.secrets.update(each.secret for each in found)
        return replaced(value, found, lambda _: MASK)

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
            return _LEFT_OUT
        inside = (*ancestors, id(value))
        value = _contents(value) if self._in_full else value
        if any(kind.__name__ == "AlgorithmConfig" for kind in type(value).__mro__):
            value = value.to_dict()  # As `evaluation_config` may be.
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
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


def _values_in(data: Any) -> Iterator[Any]:
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _values_in(item)
    else:
        yield data


def leaves(data: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def is_seed(name: str) -> bool:
    """Whether a param only tells repeats of one configuration apart."""
    return bool(re.search(r"(?i)(?:^|[/_.])seed$|^trial_index$", name))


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
        if is_searched(path, searched) or not (unset or is_default or path.startswith("__")):
            # RLlib stores some settings under an underscore that the user never typed.
            name = safe_key(path.removeprefix("_") if defaults else path)
            while name in params:
                name = safe_key(f"{name}-{digest(name)}")
            params[name] = value
    return params


def param_text(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    return text if len(text) <= _MAX_PARAM_LENGTH else f"{text[: _MAX_PARAM_LENGTH - 3]}..."
