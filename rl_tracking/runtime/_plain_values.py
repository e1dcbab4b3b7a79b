"""Observations and a state's arrays as JSON data, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rl_tracking.errors import ArgumentError
from rl_tracking.runtime._spaces import Array, checked


def plain(value: Any) -> Any:
    """Lists, dicts and Python's numbers. A float32 comes back from them bit for bit."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


def arrays_from_plain(kinds: Sequence[Array], given: Any) -> list[Any]:
    """One row of each of a signature's state arrays."""
    if not isinstance(given, list) or len(given) != len(kinds):
        raise ArgumentError(f"The policy remembers the arrays {list(kinds)}.")
    return list(checked(tuple(kinds), given, "arrays"))
