"""A nested result becomes a flat dict of floats under names that MLflow accepts."""

import math
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from fnmatch import translate
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

from rl_tracking.results._media import is_media
from rl_tracking.results._names import key_text, safe_part
from rl_tracking.utils.tensors import without_torch
from rl_tracking.utils.text import digest, shortened

MAX_KEYS = 20_000
MAX_DEPTH = 32
MAX_LIST_LENGTH = 1_000_000
_MAX_REMEMBERED_KEYS = 10 * MAX_KEYS

# Never metrics: the config's echo, and the payload that our RLlib callback sends to the driver.
_NOT_METRICS = frozenset({"config", "rl_tracking"})
_NOISE = (
    "checkpoint_dir_name",
    "date",
    "done",
    "experiment_tag",
    "hostname",
    "iterations_since_restore",
    "node_ip",
    "pid",
    "should_checkpoint",
    "time_since_restore",
    "timestamp",
    "trial_id",
    "*/timers/connectors/*",
    "*/connector_metrics/*",
    "*actor_manager_num_outstanding_async_reqs",
    "*/throughput_since_last_restore",
)
_LARGEST_WHOLE = 2**63
_STATISTICS = ("mean", "std", "min", "max", "count")
_SCALARS = frozenset({float, int, bool, np.float32, np.float64, np.int32, np.int64})


def as_number(value: Any) -> float | None:
    """A Python, numpy or torch scalar as a float; None for anything else."""
    try:
        if type(value) in _SCALARS or isinstance(value, Real | np.bool_):
            return float(value)
        if getattr(value, "shape", None) == ():
            item = value.item()
            return float(item) if isinstance(item, Real) else None
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    return None


def _count(values: Any, depth: int = 0) -> int:
    """The numbers in a list of lists or arrays, none of them copied. It stops past the limit."""
    if hasattr(values, "shape"):
        return math.prod(values.shape)
    if not isinstance(values, list | tuple | deque):
        return 1
    if not values or type(values[0]) in _SCALARS:
        return len(values)
    if depth >= MAX_DEPTH:  # Or it holds itself.
        return MAX_LIST_LENGTH + 1
    count = 0
    for row in values:
        if (count := count + _count(row, depth + 1)) > MAX_LIST_LENGTH:
            break
    return count


def _matcher(patterns: Sequence[str]) -> Callable[[str], object]:
    return re.compile("|".join(map(translate, patterns)) or "(?!)").match


class _Key:
    """One path through results. Kept between results, so its name is worked out once."""

    __slots__ = ("children", "is_dead_end", "name", "path", "raw", "wanted")

    def __init__(self, raw: str, path: str, wanted: bool) -> None:
        self.raw = raw
        self.path = path
        self.name = shortened(path)
        self.wanted = wanted
        self.is_dead_end = False  # Whether nothing below it is wanted
        self.children: dict[Any, _Key] = {}


class Flattener:
    """Flattens results. `include` keeps only what matches; `exclude` then drops what matches."""

    def __init__(
        self,
        include: Sequence[str] | None = None,
        exclude: Sequence[str] | None = None,
        warn: Callable[[str, str], None] = lambda message, cause: None,
    ) -> None:
        self._included = None if include is None else _matcher(include)
        self._excluded = _matcher(exclude or ())
        self._is_noise = _matcher(_NOISE)
        self._is_noisy_branch = _matcher([pattern for pattern in _NOISE if pattern.endswith("/*")])
        self._warn = warn
        self._media: list[tuple[str, Any]] = []
        self._forget_keys()

    def take_media(self) -> list[tuple[str, Any]]:
        """The images, tables and text of the last result, by name."""
        media, self._media = self._media, []
        return media

    def excludes(self, name: str) -> bool:
        return bool(self._excluded(name))

    def wants(self, name: str) -> bool:
        wanted = self._included(name) if self._included else not self._is_noise(name)
        return bool(wanted) and not self._excluded(name)

    def _forget_keys(self) -> None:
        self._root = _Key("", "", False)
        self._known = 0

    def __call__(self, result: Mapping[Any, Any]) -> dict[str, float]:
        if self._known > _MAX_REMEMBERED_KEYS:
            self._forget_keys()
        metrics = {key: value for key, value in result.items() if key not in _NOT_METRICS}
        self._walk(metrics, result)
        flat = {key.name: value for key, value in self._leaves}
        return flat if len(flat) == len(self._leaves) else self._without_collisions()

    def _walk(self, metrics: Mapping[Any, Any], result: Mapping[Any, Any]) -> None:
        self._leaves: list[tuple[_Key, float]] = []
        self._media = []
        budget = MAX_KEYS
        # Breadth first, so that one huge branch cannot use up the limit before its neighbours.
        queue: deque[tuple[Mapping[Any, Any], _Key, tuple[int, ...]]]
        queue = deque([(metrics, self._root, (id(result),))])
        huge: list[tuple[Mapping[Any, Any], _Key, tuple[int, ...]]] = []
        leaves = self._leaves
        while queue or huge:
            if queue:
                branch, parent, ancestors = entry = queue.popleft()
                if len(branch) > MAX_KEYS // 10:
                    huge.append(entry)
                    continue
            else:
                huge.sort(key=lambda waiting: -len(waiting[0]))
                branch, parent, ancestors = huge.pop()
            if len(branch) > budget:
                self._limit(f"more than {MAX_KEYS:,} keys", parent, "keys")
            children = parent.children
            for raw_key, value in islice(branch.items(), budget):
                # 1, 1.0 and True are one dict key but three names, so the type is part of the key.
                lookup = raw_key if type(raw_key) is str else (type(raw_key), raw_key)
                key = children.get(lookup) or self._new_key(parent, lookup, raw_key)
                if type(value) is float:
                    if key.wanted:
                        leaves.append((key, value))
                elif type(value) is int and abs(value) < _LARGEST_WHOLE:
                    if key.wanted:
                        leaves.append((key, float(value)))
                elif type(value) is dict or (
                    type(value) not in _SCALARS and isinstance(value, Mapping)
                ):
                    if key.is_dead_end:
                        continue
                    if id(value) in ancestors:
                        self._limit("a cycle", key, "cycle")
                    elif len(ancestors) >= MAX_DEPTH:
                        self._limit(f"more than {MAX_DEPTH} levels", key, "depth")
                    else:
                        queue.append((value, key, (*ancestors, id(value))))
                elif key.wanted or type(value) not in (str, bool):
                    self._add_value(key, value)
            budget = max(0, budget - len(branch))

    def _new_key(self, parent: _Key, lookup: Any, raw_key: Any) -> _Key:
        text = key_text(raw_key)
        path = f"{parent.path}/{safe_part(text)}" if parent.path else safe_part(text)
        raw = f"{parent.raw}[{text!r}]" if isinstance(raw_key, str) else f"{parent.raw}[{text}]"
        key = parent.children[lookup] = _Key(raw, path, self.wants(shortened(path)))
        key.is_dead_end = not self._included and bool(self._is_noisy_branch(f"{path}/"))
        self._known += 1
        return key

    def _add_value(self, key: _Key, value: Any) -> None:
        try:
            if (number := as_number(value)) is not None:
                if key.wanted:
                    self._leaves.append((key, number))
            elif isinstance(value, str) or is_media(value):
                if key.wanted and not self._is_noise(key.name):
                    self._media.append((key.name, value))
            elif isinstance(value, list | tuple | deque) or hasattr(value, "shape"):
                self._add_statistics(key, value)
        except Exception as error:
            self._warn(f"The value at {key.path!r} is left out: {error}", "unreadable value")

    def _add_statistics(self, key: _Key, values: Any) -> None:
        children = [
            key.children.get(name) or self._new_key(key, name, name) for name in _STATISTICS
        ]
        if not any(child.wanted for child in children):
            return
        if _count(values) > MAX_LIST_LENGTH:
            self._limit(f"a list of more than {MAX_LIST_LENGTH:,} items", key, "list")
            return
        values = without_torch(values)
        if not hasattr(values, "shape") and values and as_number(values[0]) is None:
            first = values[0]
            is_row = isinstance(first, list | tuple) and first and as_number(first[0]) is not None
            if not (is_row or hasattr(first, "shape")):
                return
            values = np.concatenate([np.ravel(without_torch(row)) for row in values])
        elif not hasattr(values, "shape"):
            values = [number for item in values if (number := as_number(item)) is not None]
        array = np.asarray(values)
        if array.dtype.kind not in "biuf" or array.size == 0:
            return
        array = array.astype(float)
        with np.errstate(all="ignore"):
            numbers = (array.mean(), array.std(), array.min(), array.max(), array.size)
        for child, number in zip(children, numbers, strict=True):
            if child.wanted:
                self._leaves.append((child, float(number)))

    def _without_collisions(self) -> dict[str, float]:
        """The metrics, where two keys gave one name, as `0` and `"0"` do. A fixed rule picks."""
        flat: dict[str, float] = {}
        for key, value in sorted(self._leaves, key=lambda leaf: leaf[0].raw):
            while key.name in flat:
                key.name = shortened(f"{key.name}-{digest(key.raw)}")
            flat[key.name] = value
        return flat

    def _limit(self, what: str, key: _Key, cause: str) -> None:
        self._warn(
            f"A result has {what} (at {key.path or 'its top'!r}). That part is left out, and the "
            "rest is logged. Report a summary there instead.",
            f"limit:{cause}",
        )


def flatten(result: Mapping[Any, Any]) -> dict[str, float]:
    """Every number in a result, noise included."""
    return Flattener(include=["*"])(result)
