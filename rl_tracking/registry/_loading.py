"""From a model URI, a path or a Checkpoint to local files, a Policy or a Tune Checkpoint."""

import atexit
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from rl_tracking import flavor
from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.flavor import local_folder
from rl_tracking.registry._holders import is_stage, required_holder
from rl_tracking.registry._ranking import leading_best
from rl_tracking.registry._versions import (
    Version,
    is_deleted,
    numbered,
    read_versions,
)
from rl_tracking.store import Client, MissingError, connect
from rl_tracking.utils.secrets import masked, variables_below

if TYPE_CHECKING:
    from ray.tune import Checkpoint

    from rl_tracking.policy import ModuleChoice, Policy


class _DeletedError(NotFoundError):
    """A version went while it was being downloaded."""


def _parts_of(uri: str) -> tuple[str, str]:
    match = re.fullmatch(r"models:/([^/]+)/([^/]+)/?|models:/([^/]+)@([^/@]+)", uri)
    if not match:
        raise ArgumentError(
            f"{uri!r} names no version. Write models:/NAME/3, models:/NAME/Staging or "
            "models:/NAME@staging."
        )
    name, which = (part for part in match.groups() if part)
    return name, which


def source_name(source: Any) -> str:
    """The URI or path of what `load_model` takes, without its secrets."""
    return masked(str(getattr(source, "path", source)))


def stage_named_in(uri: str) -> str | None:
    """The stage of `models:/NAME/Staging` or `@staging`. None for a number, or for `latest`."""
    which = _parts_of(uri)[1]
    return which if is_stage(which.lower()) else None


def resolve(client: Client, uri: str) -> Version:
    """The version behind `models:/NAME/3`, `/Staging`, `/latest` or `@staging`."""
    name, which = _parts_of(uri)
    if which.lower() == "latest" and (versions := read_versions(client, name)):
        return versions[-1]
    if which.isdigit():
        return numbered(client, name, which)
    return required_holder(client, name, which)


def download_version(client: Client, version: Version, folder: Path) -> Path:
    """Download a version's model folder into `folder`, whole or not at all."""
    from rl_tracking.store import download_folder, version_location  # These import MLflow.

    try:
        location = version_location(client, version.name, version.number)
        if (found := download_folder(client, location, folder)) is None:
            raise NotFoundError(
                f"The files of {version.uri} are missing from {masked(location)}. They were "
                "deleted, as `mlflow gc` does with a deleted run's, or are on another machine. "
                "Restore them, or choose another version: `rl-tracking list` shows them."
            )
    except Exception:
        if not is_deleted(client, version):
            raise
    else:
        # MLflow takes a folder that is gone for an empty one, so success proves nothing. A sweep
        # deletes a version before its files: one that is still there has come whole.
        if not is_deleted(client, version):
            return found
    raise _DeletedError(
        f"{version.uri} has been deleted; a running sweep prunes all but its best versions. "
        "`rl-tracking promote` gives a version a stage, which keeps it."
    )


@retry(retry=retry_if_exception_type(_DeletedError), stop=stop_after_attempt(5), reraise=True)
def _download_current(
    client: Client, choose: Callable[[], Version], folder: Path
) -> tuple[Path, Version]:
    """Download the chosen version, and choose again if a sweep prunes it meanwhile."""
    version = choose()
    return download_version(client, version, Path(tempfile.mkdtemp(dir=folder))), version


def _download_from_run(client: Client, uri: str, folder: Path) -> Path:
    from rl_tracking.store import download_folder

    run_id, _, path = uri.removeprefix("runs:/").strip("/").partition("/")
    try:
        run = client.get_run(run_id).info
    except MissingError:
        raise NotFoundError(f"There is no run {run_id!r} in this MLflow store.") from None
    if ".." not in path.split("/") and client.list_artifacts(run_id, path):
        found = download_folder(client, f"{run.artifact_uri}/{path}", folder)
        if found:
            return found
    on_the_run = [item.path for item in client.list_artifacts(run_id, "checkpoints")]
    others = f" It has {', '.join(on_the_run)}." if on_the_run else ""
    raise NotFoundError(
        f"Run {run_id} has no folder {path!r}.{others} Load a registered checkpoint by its "
        "version, as models:/NAME/3: `rl-tracking list` shows them."
    )


def fetch(source: Any, folder: Path, tracking_uri: str | None, registry_uri: str | None) -> Path:
    """The model or checkpoint folder behind `source`, downloaded into `folder` if not local."""
    return fetch_with_version(source, folder, tracking_uri, registry_uri)[0]


def fetch_with_version(
    source: Any, folder: Path, tracking_uri: str | None, registry_uri: str | None
) -> tuple[Path, Version | None]:
    """The same, with the version that it is if `source` names one."""
    if isinstance(source, str) and source.startswith("models:/"):
        client = connect(tracking_uri, registry_uri)
        folder.mkdir(parents=True, exist_ok=True)
        return _download_current(client, lambda: resolve(client, source), folder)
    if isinstance(source, str) and source.startswith("runs:/"):
        return _download_from_run(connect(tracking_uri, registry_uri), source, folder), None
    return local_folder(source, folder), None


def load_stored(
    uri: Any, module: "ModuleChoice", tracking_uri: str | None, registry_uri: str | None
) -> "Policy":
    """`load_model`, for all but an .onnx file."""
    with tempfile.TemporaryDirectory(prefix="rl-tracking-") as folder:
        found, version = fetch_with_version(uri, Path(folder), tracking_uri, registry_uri)
        if version:
            return flavor.load_model_folder(found, module, version.number, version.uri)
        is_download = found.is_relative_to(folder)
        origin = source_name(uri) if is_download else str(found)
        return flavor.load_model_folder(found, module, uri=origin)


def load_best_model(
    name: str,
    stage: str | None = None,
    *,
    module: "ModuleChoice" = None,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
) -> "Policy":
    """The policy that holds `stage`; without a stage, the one with the best score.

    If some scores cannot be compared, a warning lists their groups and says which was chosen.
    `module` is as for `load_model`.
    """
    client = connect(tracking_uri, registry_uri)
    with tempfile.TemporaryDirectory(prefix="rl-tracking-") as folder:
        found, version = _download_current(client, lambda: _best(client, name, stage), Path(folder))
        return flavor.load_model_folder(found, module, version.number, version.uri)


def _best(client: Client, name: str, stage: str | None) -> Version:
    if stage is not None:
        return required_holder(client, name, stage)
    return leading_best(read_versions(client, name), name)


def load_checkpoint(
    uri: "str | os.PathLike[str] | Checkpoint",
    *,
    env_config: Mapping[str, Any] | None = None,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
) -> "Checkpoint":
    """Any trainable's checkpoint, to read or to resume from.

    A download lasts until the process ends; `checkpoint.to_directory(path)` keeps a copy.
    Secrets that a version lacks come from `env_config`, or else from environment variables.
    """
    from ray.tune import Checkpoint

    folder = tempfile.mkdtemp(prefix="rl-tracking-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    found = fetch(uri, Path(folder), tracking_uri, registry_uri)
    checkpoint = flavor.checkpoint_in(flavor.with_secrets(found, Path(folder), env_config)[0])
    if (withheld := flavor.Withheld.of(checkpoint)).places:
        withheld.require(variables_below(checkpoint))
    return Checkpoint.from_directory(checkpoint)
