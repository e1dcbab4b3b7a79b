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
from rl_tracking.runtime._numbers import NotHeld, Numbers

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
        is_alike = all(isinstance(row, tuple) and len(row) == len(space) for row in given)
        return is_alike and all(_has_no_batch(space, row) for row in given[:1])
    return False


def _has_no_batch(space: Any, given: Any) -> bool:
    return checked_parts(space, given, as_rllib=True)[1] is None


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
    if space.shape is None or space.dtype is None:  # Text, graphs and the like have no array.
        return deepcopy(value), None
    try:
        array = np.array(value, space.dtype, order="C") if as_rllib else Numbers(space).of(value)
    except NotHeld as wrong:
        where = f" in row {wrong.index[0]}" if len(wrong.shape) > len(space.shape) else ""
        raise ArgumentError(
            f"The {name}{where} has the value {wrong.value}, which {space} cannot hold."
        ) from None
    except (TypeError, ValueError, OverflowError):
        hint = " env.reset() returns (observation, info)." if _is_reset_result(value) else ""
        raise ArgumentError(f"The {name} is not an array that fits {space}.{hint}") from None
    except RuntimeError as error:  # Torch's names the fix, for a tensor that requires grad.
        raise ArgumentError(f"The {name} cannot be read as an array. {error}") from None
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
