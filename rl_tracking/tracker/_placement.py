"""Which store and experiment a sweep goes to, worked out without importing MLflow."""

import os
import sys
from pathlib import Path
from typing import Any

from rl_tracking.delivery._destination import Destination
from rl_tracking.results._secrets import masked
from rl_tracking.tracker._options import Options


def _active_run(options: Options) -> Any:
    """The user's open run, if it is in the sweep's store. Only an imported MLflow has one."""
    mlflow = sys.modules.get("mlflow")
    if mlflow is None or (run := mlflow.active_run()) is None:
        return None
    return run if options.tracking_uri in (None, masked(mlflow.get_tracking_uri())) else None


def place(
    options: Options, fallback_name: str, saved: dict[str, Any] | None
) -> tuple[Destination, str | None]:
    """The destination, and the id of the user's run to nest under."""
    # `mlflow.set_tracking_uri`, `set_registry_uri` and `set_experiment` set these variables too.
    tracking_uri = options.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
    registry_uri = options.registry_uri or os.environ.get("MLFLOW_REGISTRY_URI")
    active = _active_run(options)
    name, experiment_id = options.experiment_name, None
    if name is None and active:
        experiment_id = active.info.experiment_id
    elif name is None and (name := os.environ.get("MLFLOW_EXPERIMENT_NAME")) is None:
        experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
    destination = Destination(
        tracking_uri=tracking_uri or None,
        registry_uri=registry_uri or None,
        folder=str(Path.cwd()),
        experiment_name=None if experiment_id else name or fallback_name[:500],
        experiment_id=experiment_id,
    )
    if saved and options.tracking_uri in (None, saved["tracking_uri"]):
        destination = Destination(**saved)  # A restore goes on where it was, from any folder.
    return destination.without_secrets(), active.info.run_id if active else None
