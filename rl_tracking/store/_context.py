"""What the user has told MLflow itself, in this process or its environment.

None of this imports MLflow, except in a Databricks notebook: only an imported one has such state.
"""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from rl_tracking.store._uris import absolute_uri
from rl_tracking.utils.secrets import masked


def _is_mlflows_store(tracking_uri: str | None) -> bool:
    """Whether a store is the one that an imported MLflow's own functions use."""
    own = str(sys.modules["mlflow"].get_tracking_uri())
    return len({masked(absolute_uri(uri)).rstrip("/") for uri in (tracking_uri or own, own)}) == 1


def active_run(tracking_uri: str | None) -> Any:
    """The user's open run, if it is in this store."""
    run = (mlflow := sys.modules.get("mlflow")) and mlflow.active_run()
    return run if run and _is_mlflows_store(tracking_uri) else None


def chosen_experiment(tracking_uri: str | None) -> tuple[str | None, str | None]:
    """The name or the id of the experiment that a new run of MLflow's own would go to."""
    name, number = (os.environ.get(f"MLFLOW_EXPERIMENT_{part}") or None for part in ("NAME", "ID"))
    # `set_experiment` sets the variable too, but only this tells the two apart.
    if chosen := getattr(sys.modules.get("mlflow.tracking.fluent"), "_active_experiment_id", None):
        if _is_mlflows_store(tracking_uri):
            return None, str(chosen)
        number = None if number == str(chosen) else number  # It means another one in this store.
    return name, None if name else number


def variables_for_a_child(tracking_uri: str | None, secrets: Mapping[str, str]) -> dict[str, str]:
    """The `secrets`, and whatever else a new process needs to reach the store as this one does."""
    variables = dict(secrets)
    # In a job, Azure ML's plugin logs in by this variable, which `mlflow.start_run` takes away.
    if (tracking_uri or "").startswith("azureml:") and "AZUREML_RUN_ID" in os.environ:
        variables["MLFLOW_RUN_ID"] = os.environ["AZUREML_RUN_ID"]
    if tracking_uri != "databricks":
        return variables
    if token := secrets.get("MLFLOW_TRACKING_TOKEN"):
        variables["DATABRICKS_TOKEN"] = token
    has_login = any(
        f"DATABRICKS_{name}" in os.environ | variables for name in ("TOKEN", "CLIENT_ID")
    )
    # A notebook's credentials are in its process alone.
    if not has_login and ("DATABRICKS_RUNTIME_VERSION" in os.environ or "mlflow" in sys.modules):
        with suppress(Exception):  # A login of the command line's kind needs no help.
            from mlflow.utils.databricks_utils import get_databricks_env_vars

            variables |= get_databricks_env_vars(tracking_uri)
    return variables
