"""Values of nested spaces: checking them, and going between one and a batch.

A space is Gymnasium's, or dicts and tuples of anything that has a shape and a dtype.
"""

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


def split(space: Any, given: Any) -> tuple[list[Any], bool]:
    """Copies of the observations in `given`, in the space's dtypes, and whether it was a batch."""
    if is_list_of_rows(space, given):
        return [conform(space, item) for item in given], True
    values, size = checked_parts(space, given)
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
        is_alike = all(isinstance(row, tuple) and len(row) == len(space) for row in given)
        return is_alike and all(checked_parts(space, row)[1] is None for row in given[:1])
    return False


def checked_parts(space: Any, given: Any) -> tuple[list[Any], int | None]:
    """A copy of each leaf's value, and the size of the batch if it is one."""
    columns = [_column(leaf, given, route) for route, leaf in leaves(space)]
    sizes = {size for _, size in columns}
    if len(sizes) > 1:
        raise ArgumentError("The parts of the observation have different batch sizes.")
    return [value for value, _ in columns], sizes.pop()


def conform(space: Any, given: Any) -> Any:
    """A copy of one observation, in the space's dtypes."""
    if type(given) is np.ndarray and given.ndim and given.shape == getattr(space, "shape", None):
        return given.astype(space.dtype)
    if type(given) is dict and isinstance(space, Mapping):
        with suppress(ArgumentError, KeyError):  # The way below is slower, and names the part.
            children = getattr(space, "spaces", space)
            return {key: conform(child, given[key]) for key, child in children.items()}
    observations, batched = split(space, given)
    if batched:
        raise ArgumentError(f"Expected one observation of {space}, and got a batch.")
    return observations[0]


def stack(space: Any, values: Sequence[Any]) -> Any:
    columns = (np.array([follow(value, route) for value in values]) for route, _ in leaves(space))
    return assemble(space, columns)


def part_name(route: Route) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in route)


def _column(space: Any, given: Any, route: Route) -> tuple[Any, int | None]:
    name = part_name(route)
    try:
        value = follow(given, route)
    except (LookupError, TypeError):
        raise ArgumentError(f"The policy needs {name}, which is missing.") from None
    if space.shape is None or space.dtype is None:  # Text, graphs and the like have no array.
        return deepcopy(value), None
    try:
        array = np.array(value, dtype=space.dtype, order="C")
    except (TypeError, ValueError, OverflowError):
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
