"""`log_model`: putting a checkpoint on a run, and into the registry."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rl_tracking import flavor
from rl_tracking.errors import ArgumentError
from rl_tracking.policy import require_finite_weights
from rl_tracking.registry._descriptions import describe_or_warn
from rl_tracking.registry._names import check_model_name
from rl_tracking.registry._registering import MOST_MODEL_PARAMS, ModelUpload, register_version
from rl_tracking.results import safe_part
from rl_tracking.store import (
    active_run,
    connect,
    end_run,
    experiment_for_a_new_run,
    find_logged_model,
)
from rl_tracking.utils.secrets import MASK, is_secret, masked, secrets_below
from rl_tracking.utils.validation import checked_secret_keys

if TYPE_CHECKING:
    from ray.tune import Checkpoint


@dataclass(frozen=True)
class LoggedModel:
    """Where `log_model` put a model."""

    model_uri: str
    run_id: str
    registered_model_version: int | None


def _without_secrets(tags: Mapping[str, Any], checkpoint: Path, keys: Any) -> dict[str, str]:
    keys = checked_secret_keys(keys)
    known = secrets_below(checkpoint, keys) if tags else ()
    return {t: MASK if is_secret(t, v, keys) else masked(str(v), known) for t, v in tags.items()}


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
    """Log a checkpoint as an MLflow model of a run, and optionally register it.

    The run is `run_id`, else the active run, else a new one: in the experiment that you have set
    for MLflow, else in one that is named like the registered model. `name` tells the run's models
    apart. `tags` go on the version, and `save_options` to `save_model`.

    The result's `model_uri` is that of the version, or else of the run's folder `name`.
    """
    if not isinstance(name, str) or safe_part(name) != name:
        raise ArgumentError(f"name={name!r} is no folder inside a run. Use one such as 'model'.")
    if registered_model_name is not None:
        check_model_name(registered_model_name)
    with tempfile.TemporaryDirectory(prefix="rl-tracking-") as scratch:
        source = flavor.local_folder(checkpoint, Path(scratch, "source"))
        folder = Path(scratch, "model")
        flavor.save_model(source, folder, **save_options)
        saved = folder / flavor.CHECKPOINT_FOLDER
        if registered_model_name is not None:
            require_finite_weights(saved)
        client = connect(tracking_uri, registry_uri, create=True)
        if registered_model_name and (problem := client.why_no_model(registered_model_name)):
            raise problem
        run = client.get_run(run_id) if run_id else active_run(client.tracking_uri)
        if run is None:
            default = registered_model_name or "Default"
            run = client.create_run(experiment_for_a_new_run(client, default))
            end_run(client, run)
        run_id, experiment = run.info.run_id, run.info.experiment_id
        is_on_the_run = client.list_artifacts(run_id, name)
        if is_on_the_run or find_logged_model(client, experiment, run_id, name):
            raise ArgumentError(f"Run {run_id} has a model {name!r} already. Pass another name.")
        if registered_model_name is None:
            client.log_artifacts(run_id, str(folder), name)
            return LoggedModel(f"runs:/{run_id}/{name}", run_id, None)

        description = flavor.describe_checkpoint(saved)
        texts = flavor.tags_of(description)
        texts |= _without_secrets(tags or {}, source, save_options.get("secrets"))
        texts |= flavor.Withheld.of(saved).tags
        upload = ModelUpload(
            folder,
            description["kind"],
            experiment_id=experiment,
            run_id=run_id,
            artifact_uri=run.info.artifact_uri,
            path=name,
            params=dict(islice(client.get_run(run_id).data.params.items(), MOST_MODEL_PARAMS)),
        )
        version = register_version(client, registered_model_name, upload, texts)
    describe_or_warn(client, registered_model_name, [version])
    return LoggedModel(version.uri, run_id, version.number)
