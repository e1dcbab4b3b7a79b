"""MLflow tracking and a model registry for Ray RLlib and Tune.

The names in `__all__` are the public API. Every submodule is internal and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rl_tracking.callback import MLflowRLCallback as MLflowRLCallback
    from rl_tracking.errors import ArgumentError as ArgumentError
    from rl_tracking.errors import CheckpointError as CheckpointError
    from rl_tracking.errors import FormatError as FormatError
    from rl_tracking.errors import NotFoundError as NotFoundError
    from rl_tracking.errors import RLTrackingError as RLTrackingError
    from rl_tracking.evaluation._jobs import evaluate_checkpoints as evaluate_checkpoints
    from rl_tracking.evaluation._jobs import select_best as select_best
    from rl_tracking.evaluation._leaderboard import Leaderboard as Leaderboard
    from rl_tracking.evaluation._promotion import promote as promote
    from rl_tracking.flavor import save_model as save_model
    from rl_tracking.loop import start_run as start_run
    from rl_tracking.policy import Policy as Policy
    from rl_tracking.registry._loading import load_best_model as load_best_model
    from rl_tracking.registry._loading import load_checkpoint as load_checkpoint
    from rl_tracking.registry._loading import load_model as load_model
    from rl_tracking.registry._logging import log_model as log_model
    from rl_tracking.registry._stages import rollback as rollback
    from rl_tracking.registry._tables import list_models as list_models
    from rl_tracking.registry._tables import stage_history as stage_history
    from rl_tracking.report._curves import learning_curves as learning_curves
    from rl_tracking.rllib._callback import RLlibMetricsCallback as RLlibMetricsCallback
    from rl_tracking.rllib._instrument import instrument as instrument
    from rl_tracking.rllib._shaping import shape_rewards as shape_rewards

__version__ = "0.1.0"

# Imported on first use: Ray, torch and MLflow each take seconds, and most programs need only some.
_HOMES = {
    "ArgumentError": "errors",
    "CheckpointError": "errors",
    "FormatError": "errors",
    "Leaderboard": "evaluation._leaderboard",
    "MLflowRLCallback": "callback",
    "NotFoundError": "errors",
    "Policy": "policy",
    "RLTrackingError": "errors",
    "RLlibMetricsCallback": "rllib._callback",
    "evaluate_checkpoints": "evaluation._jobs",
    "instrument": "rllib._instrument",
    "learning_curves": "report._curves",
    "list_models": "registry._tables",
    "load_best_model": "registry._loading",
    "load_checkpoint": "registry._loading",
    "load_model": "registry._loading",
    "log_model": "registry._logging",
    "promote": "evaluation._promotion",
    "rollback": "registry._stages",
    "save_model": "flavor",
    "select_best": "evaluation._jobs",
    "shape_rewards": "rllib._shaping",
    "stage_history": "registry._tables",
    "start_run": "loop",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
