"""Putting a model on a run and into the registry."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_tracking import flavor
from rl_tracking.errors import ArgumentError
from rl_tracking.policy import kind_of
from rl_tracking.registry._cards import model_card
from rl_tracking.registry._names import check_model_name
from rl_tracking.registry._versions import Version, version_from
from rl_tracking.results import safe_part
from rl_tracking.store import connect, error_code, experiment_id

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from ray.tune import Checkpoint


@dataclass(frozen=True)
class LoggedModel:
    model_uri: str
    run_id: str
    registered_model_version: int | None


def ensure_model(client: "MlflowClient", name: str) -> None:
    try:
        client.create_registered_model(name)
    except Exception as error:
        if error_code(error) != "RESOURCE_ALREADY_EXISTS":
            raise


def create_version(
    client: "MlflowClient", name: str, source: str, run_id: str | None, tags: Mapping[str, str]
) -> Version:
    """Register files that are uploaded already: MLflow would register a missing path too."""
    return version_from(client.create_model_version(name, source, run_id, dict(tags)), ())


def write_card(
    client: "MlflowClient", name: str, number: int, tags: Mapping[str, str], kind: str
) -> None:
    card = model_card(name, number, tags, acts=kind == "new-stack")
    client.update_model_version(name, str(number), card)


def log_model(
    checkpoint: "str | os.PathLike[str] | Checkpoint",
    name: str = "model",
    *,
    run_id: str | None = None,
    registered_model_name: str | None = None,
    tags: Mapping[str, Any] | None = None,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
    **save_options: Any,
) -> LoggedModel:
    """Log a checkpoint as an MLflow model in the run's folder `name`, and optionally register it.

    The run is `run_id`, else the active run, else a new one in the experiment that is named like
    the registered model. `tags` go on the version, and `save_options` to `save_model`.
    """
    import mlflow

    if not isinstance(name, str) or safe_part(name) != name:
        raise ArgumentError(f"name={name!r} is no folder inside a run. Use one such as 'model'.")
    if registered_model_name is not None:
        check_model_name(registered_model_name)
    with tempfile.TemporaryDirectory(prefix="rl-tracking-") as folder:
        flavor.save_model(checkpoint, folder, **save_options)
        kind = kind_of(Path(folder, flavor.CHECKPOINT_FOLDER))
        client = connect(tracking_uri, registry_uri, create=True)
        active = mlflow.active_run() if client.tracking_uri == mlflow.get_tracking_uri() else None
        run = client.get_run(run_id) if run_id else active
        if run is None:
            run = client.create_run(experiment_id(client, registered_model_name or "Default"))
            client.set_terminated(run.info.run_id)
        run_id = run.info.run_id
        if client.list_artifacts(run_id, name):
            raise ArgumentError(f"Run {run_id} has a folder {name!r} already. Pass another name.")
        client.log_artifacts(run_id, folder, name)
    number = None
    if registered_model_name is not None:
        texts = {tag: str(value) for tag, value in (tags or {}).items()}
        source = f"{run.info.artifact_uri}/{name}"
        ensure_model(client, registered_model_name)
        number = create_version(client, registered_model_name, source, run_id, texts).number
        write_card(client, registered_model_name, number, texts, kind)
    return LoggedModel(f"runs:/{run_id}/{name}", run_id, number)
