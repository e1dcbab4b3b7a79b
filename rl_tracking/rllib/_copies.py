"""Copies of what an env gives or takes, since it may reuse or change those in place."""

from collections import deque
from copy import copy
from typing import Any

import numpy as np

_PLAIN = (int, float, bool, str, type(None))


def copied(value: Any) -> Any:
    """A copy of the arrays and containers in a value. Other objects may be a whole simulator."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.ndarray | set | bytearray | deque):
        return value.copy()
    if isinstance(value, dict):
        twin = copy(value)
        twin.update((key, copied(item)) for key, item in value.items())
        return twin
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(copied, value))
    return value
