"""Whether a checkpoint's weights are numbers."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rl_tracking.errors import CheckpointError
from rl_tracking.policy._layout import MODULE_STATE, MODULES
from rl_tracking.policy._pickles import read_arrays, read_spaces_only


def weights_not_finite(checkpoint: Path) -> str | None:
    """The name of a weight that is NaN or infinite. None also if the weights cannot be read."""
    with suppress(CheckpointError, LookupError, TypeError, AttributeError):
        for module, weights in _weights_in(checkpoint):
            for name, array in weights.items():
                if isinstance(array, np.ndarray) and array.dtype.kind == "f" and _is_broken(array):
                    return f"{module}/{name}"
    return None


def require_finite_weights(checkpoint: Path) -> None:
    if name := weights_not_finite(checkpoint):
        raise CheckpointError(
            f"The checkpoint's weights are not finite, as in {name}, so training had diverged. "
            "Use an earlier checkpoint."
        )


def _weights_in(checkpoint: Path) -> Iterator[tuple[str, Any]]:
    for file in sorted(checkpoint.glob(f"{MODULES}/*/{MODULE_STATE}.*")):
        yield file.parent.name, read_arrays(file)
    for file in sorted(checkpoint.glob("policies/*/policy_state.pkl")):  # The old API stack
        yield file.parent.name, read_spaces_only(file)["weights"]


def _is_broken(array: Any) -> bool:
    if np.isfinite(array).all():
        return False
    is_mask = (array == 0).any() and ((array == 0) | (array == -np.inf)).all()  # Of attention
    return not is_mask
