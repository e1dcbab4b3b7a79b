"""What the user says about the store: its URI, and what they have told MLflow itself.

None of this imports MLflow, except in a Databricks notebook: only an imported one has such state.
"""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse

from rl_tracking.errors import ArgumentError
from rl_tracking.store import _mlflow_internals as internals
from rl_tracking.utils.secrets import masked

# Mistyped URIs. MLflow takes most for a folder, and then complains about something else.
_CORRECTIONS = (
    (r"\s+(\S.*?)\s*", r"\1"),
    (r"(\S+)\s+", r"\1"),
    (r"((?:[\w.-]{2,}|\[[\da-f:]+\]):\d{2,5}(?:/.*)?)", r"http://\1"),
    (r"(localhost|\d+(?:\.\d+){3})/?", r"http://\1:5000"),
    (r"(https?)(?::/?|//|:///+)([^/].*)", r"\1://\2"),
    (r"(https?://[^#]+)/#/.*", r"\1"),
    (r"sqlite:/{0,2}([^/].*)", r"sqlite:///\1"),
    (r"([^:]+\.(?:db|sqlite3?))", r"sqlite:///\1"),
)


def check_uri(uri: str | None) -> None:
    for pattern, correction in _CORRECTIONS:
        if uri and (match := re.fullmatch(pattern, uri)):
            raise ArgumentError(
                masked(f"{uri!r} is not the URI of an MLflow store. ")
                + masked(f"Write {match.expand(correction)!r}.")
            )


def is_file_store(uri: str) -> bool:
    return uri.startswith("file:") or not re.match(r"[\w+.-]{2,}:|databricks", uri)


def store_folder(uri: str) -> Path | None:
    from urllib.request import url2pathname

    if not uri or not is_file_store(uri):
        return None
    return Path(url2pathname(urlparse(uri).path) if uri.startswith("file:") else uri)


def sqlite_file(uri: str) -> Path | None:
    if not uri.startswith("sqlite:///") or "?" in uri or ":memory:" in uri:
        return None
    return Path(unquote(uri.removeprefix("sqlite:///")))


def absolute_uri(uri: str) -> str:
    """A URI that means the same from any working folder."""
    file = sqlite_file(uri)
    return f"sqlite:///{file.absolute()}" if file and not file.is_absolute() else uri


def _is_mlflows_store(tracking_uri: str | None) -> bool:
    """Whether a store is the one that an imported MLflow's own functions use."""
    own = str(sys.modules["mlflow"].get_tracking_uri())
    return len({masked(absolute_uri(uri)).rstrip("/") for uri in (tracking_uri or own, own)}) == 1


def active_run(tracking_uri: str | None) -> Any:
    """The user's open run, if it is in this store."""
    run = sys.modules["mlflow"].active_run() if "mlflow" in sys.modules else None
    return run if run and _is_mlflows_store(tracking_uri) else None


def chosen_experiment(tracking_uri: str | None) -> tuple[str | None, str | None]:
    """The name or the id of the experiment that a new run of MLflow's own would go to."""
    name, number = (os.environ.get(f"MLFLOW_EXPERIMENT_{part}") or None for part in ("NAME", "ID"))
    # `set_experiment` sets the variable too, but only this tells the two apart.
    if chosen := internals.active_experiment_id():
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
        variables |= internals.databricks_login(tracking_uri)
    return variables
