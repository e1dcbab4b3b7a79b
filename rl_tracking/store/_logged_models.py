"""MLflow 3's logged models. Their files belong to the experiment, so they outlive their run."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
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


def logged_paths(client: Client, experiment_id: str, run_id: str) -> list[str]:
    """The folders of a run that logged models stand for."""
    if not client.supports(Feature.LOGGED_MODELS):
        return []
    with client.attempting(Feature.LOGGED_MODELS):
        query = f"source_run_id = '{run_id}'"
        models = every_page(client.search_logged_models, [experiment_id], query)
        ours = (each for each in models if each.source_run_id == run_id and _PATH_TAG in each.tags)
        return sorted(each.tags[_PATH_TAG] for each in ours)
    return []


def open_logged_model(
    client: Client,
    experiment_id: str,
    run_id: str,
    path: str,
    params: Mapping[str, str],
    tags: Mapping[str, str],
) -> Any:
    """Find or create the model for a folder of a run. None where the files must go on the run."""
    with suppress(CredentialsError):  # A gateway may admit only the routes that it knows.
        if model := find_logged_model(client, experiment_id, run_id, path):
            return model
        if client.supports(Feature.LOGGED_MODELS):
            with client.attempting(Feature.LOGGED_MODELS):
                tags = {**tags, _PATH_TAG: path}
                return client.create_logged_model(
                    experiment_id, _name_for(path), run_id, tags, dict(params)
                )
    return None


def finish_logged_model(client: Client, model: Any, step: int) -> None:
    """Mark a model's files as whole, and list it on its run's page."""
    from mlflow.entities import LoggedModelOutput

    with _unless_the_run_is_gone(), client.attempting(Feature.RUN_OUTPUTS):
        client.log_outputs(model.source_run_id, [LoggedModelOutput(model.model_id, step)])
    client.finalize_logged_model(model.model_id, "READY")


def link_logged_model(client: Client, name: str, number: int, source: str) -> None:
    """Have the Models tab link to a version. A server that is told the model does so itself."""
    model_id = logged_model_id(source)
    if model_id and not client.wants_model_ids:
        listed = json.dumps([{"name": name, "version": str(number)}])
        client.set_logged_model_tags(model_id, {"mlflow.modelVersions": listed})


def is_in_served_file_store(client: Client, model_id: str) -> bool:
    """No server says what its store is. A database counts its experiments; files get random ids."""
    if not client.tracking_uri.startswith("http"):
        return False
    experiment = client.get_logged_model(model_id).experiment_id
    return bool(experiment == "0" or len(experiment) > 9)  # Any store may have the default one.


def log_model_metrics(
    client: Client,
    model_id: str,
    run_id: str,
    points: Mapping[str, tuple[float, int]],
    step: int,
) -> None:
    """Give a model metrics, each a value with its time."""
    from mlflow.entities import Metric

    with _unless_the_run_is_gone():
        # A file store would keep a repeated point twice.
        model = client.get_logged_model(model_id)
        known = {(each.key, each.value, each.timestamp) for each in model.metrics or ()}
        metrics = [
            Metric(MODEL_METRICS + name, *point, step, model_id=model_id)
            for name, point in points.items()
            if (MODEL_METRICS + name, *point) not in known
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
