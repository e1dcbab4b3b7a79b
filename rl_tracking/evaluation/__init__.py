"""Rollouts on Ray, their statistics, selection and gated promotion.

The names are imported on first use, so that an ungated `promote` needs neither Ray nor torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl_tracking.evaluation._jobs import evaluate_checkpoints, select_best
    from rl_tracking.evaluation._leaderboard import Leaderboard
    from rl_tracking.evaluation._promotion import promote

__all__ = ["Leaderboard", "evaluate_checkpoints", "promote", "select_best"]

_HOMES = {
    "Leaderboard": "_leaderboard",
    "evaluate_checkpoints": "_jobs",
    "promote": "_promotion",
    "select_best": "_jobs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
