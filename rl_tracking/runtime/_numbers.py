"""Which numbers an array's space can hold. It is asked at every step, so the usual case is fast."""

import math
from typing import Any

import numpy as np


class NotHeld(ValueError):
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

    A Box's bounds do not count, since real envs go beyond them.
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
                raise NotHeld(array, np.isnan(array))
        elif self._choices:
            first, end = self._choices
            if array.ndim or type(end) is not int or not first <= array.item() < end:
                is_outside = (array < first) | (array >= end)
                if is_outside.any():
                    raise NotHeld(array, is_outside)
        return array

    def _converted(self, given: Any) -> Any:
        if given.dtype.kind == "O":
            is_none = np.equal(given, np.array(None))
            if is_none.any():
                raise NotHeld(given, is_none)
            given = np.array(given.tolist())
        if given.dtype.kind not in "biuf":
            raise TypeError("These are no numbers.")
        if self._is_float:
            return given.astype(self._dtype)
        with np.errstate(invalid="ignore"):
            array = given.astype(self._dtype)
        is_changed = array != given
        if is_changed.any():
            raise NotHeld(given, is_changed)
        return array
