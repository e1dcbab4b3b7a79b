"""The checkpoint that a warm start names: pinned, downloaded and read, in the driver."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rl_tracking import flavor
from rl_tracking.errors import NotFoundError
from rl_tracking.packing import Code
from rl_tracking.registry import fetch, pinned, resolve, source_name
from rl_tracking.store import absolute_uri, connect
from rl_tracking.utils.notices import warn
from rl_tracking.utils.secrets import masked_uri

_IN_MLFLOW = ("models:/", "runs:/")


@dataclass(frozen=True)
class Source:
    """Where a parent is. `location` is whatever `load_model` takes."""

    location: Any
    tracking_uri: str | None
    registry_uri: str | None

    @property
    def name(self) -> str:
        return source_name(self.location)

    def settled(self) -> "Source":
        """A source that stays the same at any time and in any folder. A version gets pinned."""
        location = self.location
        if isinstance(location, Path) or (isinstance(location, str) and not _is_uri(location)):
            return replace(self, location=str(Path(location).expanduser().absolute()))
        if not (isinstance(location, str) and location.startswith(_IN_MLFLOW)):
            return self
        import mlflow

        client = connect(self.tracking_uri, self.registry_uri)
        if location.startswith("models:/"):
            location = _pinned_uri(client, location)
        registry = self.registry_uri or (None if self.tracking_uri else mlflow.get_registry_uri())
        registry = registry and absolute_uri(str(registry))
        return Source(location, absolute_uri(client.tracking_uri), registry)

    def without_secrets(self) -> "Source":
        """A copy to pickle. A URI with a password is then read from MLflow's variables."""
        uris = (
            uri if uri and masked_uri(uri) == uri else None
            for uri in (self.tracking_uri, self.registry_uri)
        )
        location = masked_uri(self.location) if isinstance(self.location, str) else self.location
        return Source(location, *uris)

    @contextmanager
    def opened(self, env_config: Mapping[Any, Any] | None = None) -> Iterator[tuple[Path, Code]]:
        """The checkpoint's folder, and the code of its model, which can then be imported."""
        with tempfile.TemporaryDirectory(prefix="rl-tracking-") as folder:
            found = fetch(self.location, Path(folder), self.tracking_uri, self.registry_uri)
            yield flavor.prepare(flavor.with_secrets(found, Path(folder), env_config)[0])


def _is_uri(text: str) -> bool:
    return text.startswith(_IN_MLFLOW) or "://" in text


def _pinned_uri(client: Any, uri: str) -> str:
    version = resolve(client, uri)
    try:
        return pinned(client, version).uri
    except NotFoundError:
        raise
    except Exception as error:  # One who may only read can still train on.
        warn(f"{version.uri} cannot be tagged, so a running sweep may prune it: {error}")
        return version.uri
