"""Where a journal goes. It holds no secret: those reach the sender in its environment."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from rl_tracking.store import Host, host_for
from rl_tracking.utils.secrets import MASK, masked, masked_uri


@dataclass(frozen=True)
class Destination:
    """The store and the experiment that a journal is sent to."""

    tracking_uri: str | None  # None: MLflow's environment variable, else its default store
    registry_uri: str | None
    folder: str  # The working folder of the training, which MLflow's default paths start from.
    experiment_name: str | None
    experiment_id: str | None = None
    workspace: str | None = None  # None: MLFLOW_WORKSPACE where it is sent from, else the default
    outer_run: str | None = None  # The run to nest under, if the store has it
    joins_outer_run: bool = False  # Whether that run's experiment comes before the one above

    @property
    def host(self) -> Host:
        tracking = self.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        return host_for(tracking, self.registry_uri or os.environ.get("MLFLOW_REGISTRY_URI"))

    @property
    def working_folder(self) -> Path:
        return Path(self.folder) if Path(self.folder).is_dir() else Path.cwd()

    @property
    def answers_at_once(self) -> bool:
        """Whether it should answer at once. A new local store is slow, as is a cloud's login."""
        uri = self.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or ""
        return uri.startswith(("http", "postgresql", "mysql", "mssql"))

    def without_secrets(self) -> "Destination":
        uris = self.tracking_uri, self.registry_uri
        tracking, registry = (uri and masked_uri(uri) for uri in uris)
        return replace(self, tracking_uri=tracking, registry_uri=registry)

    def __str__(self) -> str:
        uri = self.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        store = masked(uri) if uri else f"MLflow's default store in {self.working_folder}"
        return f"{store} (workspace {self.workspace})" if self.workspace else store


def with_password(uri: str | None, variable: str) -> str | None:
    """A masked URI made whole from an environment variable, else left without its password."""
    if uri is None or MASK not in uri:
        return uri
    if masked_uri(whole := os.environ.get(variable, "")) == uri:
        return whole
    if uri.startswith("http"):  # MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD then apply.
        uri = re.sub(r"//[^/]*\*\*\*@", "//", uri)
    uri = re.sub(r"(?<=[?&])\w+=\*\*\*&?", "", uri).rstrip("?&")
    return uri.replace(f":{MASK}@", "@")
