"""Values of nested Gymnasium spaces: checking them, and going between one and a batch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_tracking.errors import ArgumentError

Route = tuple[Any, ...]


def parts(space: Any) -> list[tuple[Any, Any]] | None:
    """The keys and subspaces of a Dict or Tuple; None for any other space."""
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return list(enumerate(space.spaces))
    return None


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
    return nested if isinstance(space, spaces.Dict) else tuple(nested.values())


def follow(value: Any, route: Route) -> Any:
    for key in route:
        value = value[key]
    return value


def split(space: Any, given: Any) -> tuple[list[Any], bool]:
    """Copies of the observations in `given`, in the space's dtypes, and whether it was a batch."""
    if isinstance(space, spaces.Dict) and isinstance(given, list):
        return [conform(space, item) for item in given], True
    columns = [_column(leaf, given, route) for route, leaf in leaves(space)]
    sizes = {size for _, size in columns}
    if len(sizes) > 1:
        raise ArgumentError("The parts of the observation have different batch sizes.")
    size = sizes.pop()
    if size is None:
        return [assemble(space, (value for value, _ in columns))], False
    return [assemble(space, (value[row] for value, _ in columns)) for row in range(size)], True


def conform(space: Any, given: Any) -> Any:
    """A copy of one observation, in the space's dtypes."""
    if type(given) is np.ndarray and type(space) is spaces.Box and given.shape == space.shape:
        return given.astype(space.dtype)
    if type(given) is dict and type(space) is spaces.Dict:
        with suppress(ArgumentError, KeyError):  # The way below is slower, and names the part.
            return {key: conform(child, given[key]) for key, child in space.spaces.items()}
    observations, batched = split(space, given)
    if batched:
        raise ArgumentError(f"Expected one observation of {space}, and got a batch.")
    return observations[0]


def stack(space: Any, values: Sequence[Any]) -> Any:
    columns = (np.array([follow(value, route) for value in values]) for route, _ in leaves(space))
    return assemble(space, columns)


def _column(space: Any, given: Any, route: Route) -> tuple[Any, int | None]:
    name = "observation" + "".join(f"[{key!r}]" for key in route)
    try:
        value = follow(given, route)
    except (LookupError, TypeError):
        raise ArgumentError(f"The policy needs {name}, which is missing.") from None
    if space.shape is None or space.dtype is None:  # Text, graphs and the like have no array.
        return deepcopy(value), None
    try:
        array = np.array(value, dtype=space.dtype)
    except (TypeError, ValueError):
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
