"""Values of nested spaces: checking them, and going between one, a batch and JSON data.

A space is Gymnasium's, or dicts and tuples of anything that has a shape and a dtype.

None and NaN are refused. So are a fraction where whole numbers belong, as in an image that was
scaled to 0..1, a value that is not one of the choices, and one that the dtype would wrap. Values
beyond a Box's bounds pass, since real envs give them. Evaluation casts instead, as RLlib does.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_tracking.errors import ArgumentError

Route = tuple[Any, ...]


@dataclass(frozen=True)
class Array:
    """The shape and dtype of one row of a batch."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def zeros(self, rows: int) -> Any:
        return np.zeros((rows, *self.shape), self.dtype)


def parts(space: Any) -> list[tuple[Any, Any]] | None:
    """The keys and subspaces of a Dict or Tuple; None for any other space."""
    if isinstance(space, Mapping):
        return list(space.items())
    return list(enumerate(space)) if isinstance(space, Sequence) else None


def is_array(leaf: Any) -> bool:
    """Text, graphs and the like are not."""
    return getattr(leaf, "shape", None) is not None and leaf.dtype is not None


def leaves(space: Any, route: Route = ()) -> Iterator[tuple[Route, Any]]:
    """Each innermost space, with the keys that lead to it."""
    children = parts(space)
    if children is None:
        yield route, space
    for key, child in children or ():
        yield from leaves(child, (*route, key))


def assemble(space: Any, values: Iterator[Any]) -> Any:
    """Nest `values`, which come in the order of `leaves`."""
    children = parts(space)
    if children is None:
        return next(values)
    nested = {key: assemble(child, values) for key, child in children}
    return nested if isinstance(space, Mapping) else tuple(nested.values())


def follow(value: Any, route: Route) -> Any:
    for key in route:
        value = value[key]
    return value


def split(space: Any, given: Any, name: str = "observation") -> tuple[list[Any], bool]:
    """Checked copies of the observations in `given`, and whether it was a batch."""
    if is_list_of_rows(space, given):
        return [checked(space, item, name, row) for row, item in enumerate(given)], True
    values, size = checked_parts(space, given, name)
    if size is None:
        return [assemble(space, iter(values))], False
    return [assemble(space, (value[row] for value in values)) for row in range(size)], True


def is_list_of_rows(space: Any, given: Any) -> bool:
    """Whether it is a list of whole observations. For a Tuple, it may also hold one's parts."""
    if not isinstance(given, list) or parts(space) is None:
        return False
    if isinstance(space, Mapping):
        return True
    with suppress(ArgumentError):
        if all(isinstance(row, tuple) and len(row) == len(space) for row in given):
            return not given or checked_parts(space, given[0], as_rllib=True)[1] is None
    return False


def checked_parts(
    space: Any, given: Any, name: str = "observation", where: str = "", as_rllib: bool = False
) -> tuple[list[Any], int | None]:
    """A copy of each leaf's value, and the size of the batch if it is one."""
    columns = []
    for route, leaf in leaves(space):
        part = name + "".join(f"[{key!r}]" for key in route) + where
        try:
            value = follow(given, route)
        except (LookupError, TypeError):
            raise ArgumentError(f"The policy needs {part}, which is missing.") from None
        columns.append(_column(leaf, value, part, as_rllib))
    sizes = {size for _, size in columns}
    if len(sizes) > 1:
        raise ArgumentError(f"The parts of the {name}{where} have different batch sizes.")
    return [value for value, _ in columns], sizes.pop() if sizes else None


def checked(
    space: Any, given: Any, name: str, row: int | None = None, as_rllib: bool = False
) -> Any:
    """A copy of one value in the space's dtypes. What the space cannot hold is refused by name."""
    where = "" if row is None else f" in row {row}"
    values, size = checked_parts(space, given, name, where, as_rllib)
    if size is not None:
        raise ArgumentError(f"Expected one {name}{where}, of {space}, and got a batch.")
    return assemble(space, iter(values))


def conform(space: Any, given: Any) -> Any:
    """A copy of what an env gave. As in RLlib, it is cast to the space's dtypes whatever it is."""
    if type(given) is np.ndarray and given.ndim and given.shape == getattr(space, "shape", None):
        return given.astype(space.dtype)
    if type(given) is dict and isinstance(space, Mapping):
        with suppress(ArgumentError, KeyError):  # The way below is slower, and names the part.
            children = getattr(space, "spaces", space)
            return {key: conform(child, given[key]) for key, child in children.items()}
    return checked(space, given, "observation", as_rllib=True)


def stack(space: Any, values: Sequence[Any]) -> Any:
    columns = (np.array([follow(value, route) for value in values]) for route, _ in leaves(space))
    return assemble(space, columns)


def _column(space: Any, value: Any, name: str, as_rllib: bool) -> tuple[Any, int | None]:
    if value is None and not as_rllib:
        raise ArgumentError(f"The {name} is None, which {space} cannot hold.")
    if not is_array(space):
        return deepcopy(value), None
    try:
        array = np.array(value, space.dtype, order="C") if as_rllib else Numbers(space).of(value)
    except _NotHeld as wrong:
        where = f" in row {wrong.index[0]}" if len(wrong.shape) > len(space.shape) else ""
        raise ArgumentError(
            f"The {name}{where} has the value {wrong.value}, which {space} cannot hold."
        ) from None
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        # Torch's names the fix, for a tensor that is on a GPU or requires grad.
        if isinstance(error, RuntimeError) or "Tensor.cpu()" in str(error):
            raise ArgumentError(f"The {name} cannot be read as an array. {error}") from None
        hint = " env.reset() returns (observation, info)." if _is_reset_result(value) else ""
        raise ArgumentError(f"The {name} is not an array that fits {space}.{hint}") from None
    if array.shape == space.shape:
        return array[()], None
    if array.ndim and array.shape[1:] == space.shape:
        return array, len(array)
    raise ArgumentError(
        f"The {name} has shape {array.shape}; the policy takes {space.shape}, "
        "or a batch of those along a first axis."
    )


def _is_reset_result(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], Mapping)


class _NotHeld(ValueError):
    """The space cannot hold `value`, which is at `index` of the array."""

    def __init__(self, given: Any, is_wrong: Any) -> None:
        self.shape, self.index = given.shape, tuple(np.argwhere(is_wrong)[0])
        self.value = given.item(self.index)


def has_nan(array: Any) -> bool:
    if array.dtype.kind != "f" or not array.size:
        return False
    return math.isnan(array.item(array.argmax()))  # It stops at a NaN, and is faster than isnan.


def choices(space: Any) -> tuple[Any, Any] | None:
    """A discrete space's first choice, and the one after its last."""
    if hasattr(space, "start"):
        counts = space.nvec if hasattr(space, "nvec") else space.n
        ends = np.add(space.start, counts, dtype=np.int64)
        return np.asarray(space.start).tolist(), ends.tolist()
    return (0, 2) if hasattr(space, "n") else None  # MultiBinary, or a Box


class Numbers:
    """Converts values to a space's dtype, without changing any but by a float's rounding.

    A Box's bounds do not count, since real envs go beyond them. It is asked at every step, so the
    usual case is fast.
    """

    def __init__(self, space: Any) -> None:
        self._dtype, self._is_float = space.dtype, space.dtype.kind == "f"
        self._choices = choices(space)

    def of(self, value: Any) -> Any:
        """A copy of one value or of a batch, as an array."""
        array = np.array(value, order="C")
        if array.dtype != self._dtype:
            array = self._converted(array)
        if self._is_float:
            if has_nan(array):
                raise _NotHeld(array, np.isnan(array))
        elif self._choices:
            first, end = self._choices
            if array.ndim or type(end) is not int or not first <= array.item() < end:
                is_outside = (array < first) | (array >= end)
                if is_outside.any():
                    raise _NotHeld(array, is_outside)
        return array

    def _converted(self, given: Any) -> Any:
        if given.dtype.kind == "O":
            is_none = np.equal(given, np.array(None))
            if is_none.any():
                raise _NotHeld(given, is_none)
            given = np.array(given.tolist())
        if given.dtype.kind not in "biuf":
            raise TypeError("These are no numbers.")
        if self._is_float:
            return given.astype(self._dtype)
        with np.errstate(invalid="ignore"):
            array = given.astype(self._dtype)
        is_changed = array != given
        if is_changed.any():
            raise _NotHeld(given, is_changed)
        return array


def from_json(space: Any, given: Any) -> Any:
    """An observation, or a list of them, with the keys and tuples that JSON has taken away."""
    if not isinstance(given, list) or parts(space) is None:
        return _nested(space, given)
    if isinstance(space, Mapping):
        return [_nested(space, row) for row in given]
    try:
        return checked(space, _nested(space, given), "observation")
    except ArgumentError:  # A list is one Tuple if it can be, and else a list of them.
        with suppress(ArgumentError):
            return [checked(space, _nested(space, row), "observation") for row in given]
        raise


def _nested(space: Any, given: Any) -> Any:
    if isinstance(space, Mapping) and isinstance(given, Mapping):
        known = {str(key): (key, child) for key, child in space.items()}
        found = ((*known.get(name, (name, None)), value) for name, value in given.items())
        return {key: _nested(child, value) for key, child, value in found}
    if isinstance(space, Sequence) and isinstance(given, list):
        if len(given) != len(space):
            raise ArgumentError(f"The observation has {len(given)} part(s) for {space}.")
        return tuple(map(_nested, space, given))
    return given


def examples_of(space: Any) -> list[Any]:
    """Observations that hardly a module minds: all ones, which mask no action, and uneven ones."""
    chance = np.random.default_rng(0)

    def value_of(leaf: Any, least: float) -> Any:
        if not is_array(leaf):
            return deepcopy(leaf).sample()
        bounds = choices(leaf)
        if bounds:
            return np.full(leaf.shape, np.subtract(bounds[1], 1), leaf.dtype)
        values = chance.uniform(least, 1, leaf.shape) if leaf.dtype.kind == "f" else 1
        within = np.clip(values, getattr(leaf, "low", 0), getattr(leaf, "high", 1))
        return np.full(leaf.shape, within, leaf.dtype)

    return [
        assemble(space, (value_of(leaf, least) for _, leaf in leaves(space))) for least in (1, 0.5)
    ]


def plain(value: Any) -> Any:
    """Lists, dicts and Python's numbers. A float32 comes back from them bit for bit."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value
