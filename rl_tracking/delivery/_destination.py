"""Where a journal goes. It holds no secret: those reach the sender in its environment."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from rl_tracking._secrets import MASK, masked


@dataclass(frozen=True)
class Destination:
    """The store and the experiment that a journal is sent to."""

    tracking_uri: str | None  # None: MLflow's environment variable, else its default store
    registry_uri: str | None
    folder: str  # The working folder of the training, which MLflow's default paths start from.
    experiment_name: str | None
    experiment_id: str | None = None

    @property
    def working_folder(self) -> Path:
        return Path(self.folder) if Path(self.folder).is_dir() else Path.cwd()

    @property
    def is_remote(self) -> bool:
        """Whether it is a server or a database on the network. A local store is slow to create."""
        uri = self.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or ""
        return uri.startswith(("http", "postgresql", "mysql", "mssql"))

    def without_secrets(self) -> "Destination":
        tracking, registry = (uri and masked(uri) for uri in (self.tracking_uri, self.registry_uri))
        return replace(self, tracking_uri=tracking, registry_uri=registry)

    def __str__(self) -> str:
        uri = self.tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        return masked(uri) if uri else f"MLflow's default store in {self.working_folder}"


def with_password(uri: str | None, variable: str) -> str | None:
    """A masked URI made whole from an environment variable, else left without its password."""
    if uri is None or MASK not in uri:
        return uri
    if masked(whole := os.environ.get(variable, "")) == uri:
        return whole
    if uri.startswith("http"):  # MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD then apply.
        uri = re.sub(r"//[^/]*\*\*\*@", "//", uri)
    uri = re.sub(r"(?<=[?&])\w+=\*\*\*&?", "", uri).rstrip("?&")
    return uri.replace(f":{MASK}@", "@")
