"""A policy's inputs and outputs as flat lists of arrays, whose first axis is the batch."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_tracking.runtime._numbers import Numbers
from rl_tracking.runtime._spaces import (
    Array,
    assemble,
    checked,
    checked_parts,
    follow,
    is_list_of_rows,
    leaves,
)

# A slower way then names the part.
_MISFITS = LookupError, TypeError, ValueError, OverflowError, RuntimeError


class Layout:
    """Goes between a space's values and one column for each of its leaves."""

    def __init__(self, space: Any) -> None:
        self.space = space
        self.routes = [route for route, _ in leaves(space)]
        self.arrays = [Array(tuple(leaf.shape), leaf.dtype) for _, leaf in leaves(space)]
        self._leaves = [(route, tuple(leaf.shape), Numbers(leaf)) for route, leaf in leaves(space)]
        self._is_array = self.routes == [()]
        self._places = assemble(space, iter(range(len(self.routes))))

    def names(self, prefix: str) -> list[str]:
        return ["/".join([prefix, *map(str, route)]) for route in self.routes]

    def read(self, given: Any) -> tuple[list[Any], bool]:
        """Checked copies of the columns of one observation or a batch, and whether it was one."""
        if isinstance(given, list) and not self._is_array and is_list_of_rows(self.space, given):
            return self._read_rows(given), True
        try:
            columns, rows = [], None
            for route, shape, numbers in self._leaves:
                column = numbers.of(follow(given, route) if route else given)
                if rows is None and column.shape == shape:
                    columns.append(column[None])
                elif column.shape[1:] == shape and rows == (len(column) if columns else None):
                    rows = len(column)
                    columns.append(column)
                else:
                    break
            else:
                return columns, rows is not None
        except _MISFITS:
            pass
        return checked_parts(self.space, given)[0], True

    def _read_rows(self, rows: list[Any]) -> list[Any]:
        with suppress(*_MISFITS):
            columns = [
                numbers.of([follow(row, r) for row in rows]) for r, _, numbers in self._leaves
            ]
            if [each.shape[1:] for each in columns] == [each.shape for each in self.arrays]:
                return columns
        return self.stack(
            [checked(self.space, row, "observation", n) for n, row in enumerate(rows)]
        )

    def stack(self, rows: Sequence[Any]) -> list[Any]:
        """The columns of values that are known to fit."""
        if self._is_array:
            return [np.array(rows)]
        return [np.array([follow(row, route) for row in rows]) for route in self.routes]

    def nest(self, values: Sequence[Any]) -> Any:
        """The first few of `values`, nested like the space."""
        return values[0] if self._is_array else _filled(self._places, values)

    def row(self, columns: Sequence[Any], index: int) -> Any:
        if self._is_array:
            return columns[0][index]
        return _filled(self._places, [column[index] for column in columns[: len(self.routes)]])

    def rows(self, columns: Sequence[Any]) -> list[Any]:
        if self._is_array:
            return list(columns[0])
        return [self.row(columns, index) for index in range(len(columns[0]))]


def _filled(places: Any, values: Sequence[Any]) -> Any:
    if type(places) is int:
        return values[places]
    if type(places) is dict:
        return {key: _filled(child, values) for key, child in places.items()}
    return tuple(_filled(child, values) for child in places)


@dataclass(frozen=True)
class Signature:
    """The arrays that a policy takes and gives.

    Inputs are the observation, the reward if it is read, and the state. Outputs are the action and
    the next state. A state of zeros begins an episode.
    """

    observation: Layout
    reward: Array | None
    state: list[Array]
    action: Layout

    @property
    def inputs(self) -> list[Array]:
        return [*self.observation.arrays, *filter(None, [self.reward]), *self.state]

    @property
    def input_names(self) -> list[str]:
        reward = ["reward"] if self.reward else []
        return self.observation.names("obs") + reward + self._state_names("state_in")

    @property
    def output_names(self) -> list[str]:
        return self.action.names("action") + self._state_names("state_out")

    def _state_names(self, prefix: str) -> list[str]:
        return [f"{prefix}/{index}" for index in range(len(self.state))]
