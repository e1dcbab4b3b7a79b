"""The training config inside a checkpoint."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_tracking.errors import CheckpointError
from rl_tracking.policy._layout import ALGORITHM_STATE, CONSTRUCTOR, MODULES
from rl_tracking.policy._pickles import read_spaces_only, read_tolerantly


def read_settings(
    checkpoint: Path, read: Callable[[Path], Any] = read_tolerantly
) -> dict[str, Any]:
    """The config's attributes by name. Classes that cannot be imported here are `Absent`."""
    (config, *_), _ = read(checkpoint / CONSTRUCTOR)["ctor_args_and_kwargs"]
    return dict(config if isinstance(config, dict) else vars(config))


def has_independent_modules(checkpoint: Path) -> bool:
    """Whether each module acts without the others, as it does unless they share an encoder."""
    kind = read_spaces_only(checkpoint / MODULES / CONSTRUCTOR)["class"]
    return bool(kind.__name__ == "MultiRLModule")


def read_iteration(checkpoint: Path) -> int | None:
    """How many iterations had been trained, if the checkpoint's files say so."""
    with suppress(CheckpointError, LookupError, TypeError):
        return int(read_spaces_only(checkpoint / ALGORITHM_STATE)["training_iteration"])
    return None


def read_config(checkpoint: Path) -> Any:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

    return AlgorithmConfig.from_state(read_settings(checkpoint))
