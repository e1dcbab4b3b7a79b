"""The training config inside a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl_tracking.policy._layout import CONSTRUCTOR
from rl_tracking.policy._pickles import read_tolerantly


def read_settings(
    checkpoint: Path, read: Callable[[Path], Any] = read_tolerantly
) -> dict[str, Any]:
    """The config's attributes by name. Classes that cannot be imported here are `Absent`."""
    (config, *_), _ = read(checkpoint / CONSTRUCTOR)["ctor_args_and_kwargs"]
    return dict(config if isinstance(config, dict) else vars(config))


def read_config(checkpoint: Path) -> Any:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

    return AlgorithmConfig.from_state(read_settings(checkpoint))
