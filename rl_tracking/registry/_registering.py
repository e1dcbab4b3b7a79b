"""Registering a version. The sender, `log_model` and `register_best` all come through here."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rl_tracking.errors import NotFoundError
from rl_tracking.registry._cards import write_card
from rl_tracking.registry._versions import Version, registered_model, version_from
from rl_tracking.store import error_code

if TYPE_CHECKING:
    from mlflow import MlflowClient


@dataclass(frozen=True)
class ModelUpload:
    """A model folder on this machine, and the place in a run that it goes to."""

    folder: Path
    kind: str  # Of its checkpoint
    run_id: str
    artifact_uri: str
    path: str


def register_version(
    client: "MlflowClient",
    name: str,
    upload: ModelUpload,
    tags: Mapping[str, str],
    *,
    model_exists: bool = False,
    check_upload: Callable[[], None] = lambda: None,
    on_card_error: Callable[[Exception], None] | None = None,
) -> Version:
    """Upload a model, make it a version of `name`, and describe it.

    The files go first, since MLflow would register a missing path too. `check_upload` may then
    raise to keep them from becoming a version. A version stands without its description, so
    `on_card_error` may take that error instead of the caller.
    """
    if not model_exists:
        _ensure_model(client, name)
    client.log_artifacts(upload.run_id, str(upload.folder), upload.path)
    check_upload()
    source = f"{upload.artifact_uri}/{upload.path}"
    version = create_version(client, name, source, upload.run_id, tags)
    try:
        write_card(client, version, upload.kind)
    except Exception as error:
        if on_card_error is None:
            raise
        on_card_error(error)
    return version


def create_version(
    client: "MlflowClient", name: str, source: str, run_id: str | None, tags: Mapping[str, str]
) -> Version:
    """Make a version of files that MLflow already has."""
    created = version_from(client.create_model_version(name, source, run_id, dict(tags)), ())
    return replace(created, tags={**tags, **created.tags})  # Some hosts reply without them.


def _ensure_model(client: "MlflowClient", name: str) -> None:
    """Creating comes before looking, because a look reads every version."""
    try:
        client.create_registered_model(name)
    except Exception as error:
        if error_code(error) == "RESOURCE_ALREADY_EXISTS":
            return
        with suppress(NotFoundError):  # One may be allowed to add to a model, but not to make one.
            registered_model(client, name)
            return
        raise
