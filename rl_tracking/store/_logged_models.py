"""MLflow 3's logged models. Their files belong to the experiment, so they outlive their run.

A version's source is its logged model's location: for `models:/m-...`, a SQL registry would ask the
process's global store.

On a server with a file store that does not serve its artifacts, logged models show no scores.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rl_tracking.store import _mlflow_internals as internals
from rl_tracking.store._client import Client, every_page
from rl_tracking.store._errors import CredentialsError, StoreError
from rl_tracking.store._hosts import Feature

MODEL_METRICS = "registered/"  # MLflow also puts a model's metrics on its run.
_PATH_TAG = "rl_tracking_path"
_SOURCE = re.compile(r"/(m-[0-9a-f]+)/artifacts/?$")
# A deleted run takes no metric, and its checkpoint is to be registered all the same.
_RUN_IS_GONE = ("INVALID_PARAMETER_VALUE", "INVALID_STATE", "RESOURCE_DOES_NOT_EXIST")


def logged_model_id(source: str) -> str | None:
    """The logged model that has a version's files. A SQL registry does not keep its id."""
    match = _SOURCE.search(source)
    return match[1] if match else None


def _name_for(path: str) -> str:
    return re.sub(r"[^\w-]", "_", path.removeprefix("checkpoints/"))


def find_logged_model(client: Client, experiment_id: str, run_id: str, path: str) -> Any:
    """The model that stands for a folder of a run, or None."""
    if client.supports(Feature.LOGGED_MODELS):
        with client.attempting(Feature.LOGGED_MODELS):
            query = f"name = '{_name_for(path)}' AND source_run_id = '{run_id}'"
            for model in every_page(client.search_logged_models, [experiment_id], query):
                if (model.source_run_id, model.tags.get(_PATH_TAG)) == (run_id, path):
                    return model
    return None


def upload_logged_model(
    client: Client,
    folder: Path,
    *,
    experiment_id: str,
    run_id: str,
    path: str,
    params: Mapping[str, str],
    tags: Mapping[str, str],
    step: int,
    check_upload: Callable[[], None],
) -> str | None:
    """Upload the model for a folder of a run, and return where its files are. Safe to repeat.

    None where the store has no logged models. `check_upload` may raise to keep it from being ready.
    """
    from mlflow.entities import LoggedModelOutput

    model = found = None
    # A gateway may admit only the routes that it knows.
    with suppress(CredentialsError), client.attempting(Feature.LOGGED_MODELS):
        model = found = find_logged_model(client, experiment_id, run_id, path)
        if model is None and client.supports(Feature.LOGGED_MODELS):
            model = client.create_logged_model(
                experiment_id, _name_for(path), run_id, {**tags, _PATH_TAG: path}, dict(params)
            )
    if model is None:
        return None
    if model.status != "READY":
        client.log_model_artifacts(model.model_id, str(folder))
        check_upload()
        with _unless_the_run_is_gone(), client.attempting(Feature.RUN_OUTPUTS):
            if not (found and _is_an_output(client, run_id, model.model_id)):
                client.log_outputs(run_id, [LoggedModelOutput(model.model_id, step)])
        client.finalize_logged_model(model.model_id, "READY")
    return str(model.artifact_location)


def _is_an_output(client: Client, run_id: str, model_id: str) -> bool:
    """Whether the run's page lists the model. A database refuses to be told so twice."""
    outputs = client.get_run(run_id).outputs
    return bool(outputs) and any(each.model_id == model_id for each in outputs.model_outputs)


def link_logged_model(client: Client, name: str, number: int, source: str) -> None:
    """Have the Models tab link to a version. A server that is told the model does so itself."""
    model_id = logged_model_id(source)
    if model_id and not client.wants_model_ids:
        listed = json.dumps([{"name": name, "version": str(number)}])
        client.set_logged_model_tags(model_id, {"mlflow.modelVersions": listed})


def _may_be_in_a_served_file_store(client: Client, model: Any) -> bool:
    """No server says what its store is. A database counts its experiments; files get random ids."""
    is_ambiguous = model.experiment_id == "0"  # Any store may have the default experiment.
    return client.tracking_uri.startswith("http") and (is_ambiguous or len(model.experiment_id) > 9)


def log_model_metrics(
    client: Client, source: str, run_id: str, points: Mapping[str, tuple[float, int, int]]
) -> None:
    """Give a version's logged model, if any, metrics: each a value with its time and step."""
    from mlflow.entities import Metric

    model_id = logged_model_id(source)
    if model_id is None:
        return
    with _unless_the_run_is_gone():
        model = client.get_logged_model(model_id)
        # Every server insists on the model's id for a local source; see `create_model_version`.
        if source.startswith(("/", "file:")) and _may_be_in_a_served_file_store(client, model):
            return
        # A file store would keep a repeated point twice.
        known = {(each.key, each.value, each.timestamp) for each in model.metrics or ()}
        metrics = [
            Metric(MODEL_METRICS + name, value, time_ms, step, model_id=model_id)
            for name, (value, time_ms, step) in points.items()
            if (MODEL_METRICS + name, value, time_ms) not in known
        ]
        if metrics:
            with internals.lending_experiment(model.experiment_id):
                client.log_batch(run_id, metrics=metrics, synchronous=True)


@contextmanager
def _unless_the_run_is_gone() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        if error.error_code not in _RUN_IS_GONE:
            raise
