"""Numbers that a module changes as it acts. A graph has them fixed, which may matter only late."""

from collections import deque
from itertools import count
from typing import Any

import numpy as np
import torch
import tree
from torch.overrides import TorchFunctionMode

from rl_tracking.errors import CheckpointError
from rl_tracking.policy import CompiledPolicy, check_state
from rl_tracking.utils.text import listed

_NUMBERS = int, float, np.number, np.ndarray, torch.Tensor, list, dict, deque, count
_TORCHS_OWN = vars(torch.nn.Module()).keys()


def require_no_counter(compiled: CompiledPolicy) -> None:
    """Refuse a module unless it can act without knowing the numbers that it changes."""
    before = {place: _listed(value) for place, value in _numbers(compiled).items()}
    check_state(compiled.runner)
    changed = {
        place: value
        for place, value in _numbers(compiled).items()
        if before.get(place) != _listed(value)
    }
    if not changed:
        return
    try:
        for (part, key), value in changed.items():
            setattr(part, key, torch.as_tensor(value).to("meta"))  # It has a shape but no value.
        with _StayUnknown():
            check_state(compiled.runner)
    except Exception as error:
        names = sorted({f"{type(part).__name__}.{key}" for part, key in changed})
        raise CheckpointError(
            f"{listed(names)} changes at each step and may affect the actions, but a graph would "
            "have it fixed. Move it into the module's state"
        ) from error
    finally:
        for (part, key), value in changed.items():
            setattr(part, key, value)


def _numbers(compiled: CompiledPolicy) -> dict[tuple[Any, str], Any]:
    return {
        (part, key): value
        for part in compiled.modules()
        for key, value in (vars(part) | dict(part.named_buffers(recurse=False))).items()
        if isinstance(value, _NUMBERS) and key not in _TORCHS_OWN
    }


def _listed(value: Any) -> str:
    return repr(value.tolist() if hasattr(value, "tolist") else value)


class _StayUnknown(TorchFunctionMode):
    """Fails where a tensor without a value meets a known one. torch ignores some of those."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [each for each in tree.flatten([args, kwargs]) if isinstance(each, torch.Tensor)]
        changed = args[0] if getattr(func, "__name__", "") == "__setitem__" else result
        is_known = isinstance(changed, torch.Tensor) and not changed.is_meta
        if is_known and any(each.is_meta for each in given):
            raise ValueError(f"{func} reads a number that changes.")
        return result
