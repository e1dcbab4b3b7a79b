"""Uploading, downloading and deleting files, also where a store replaces none or has no folders."""

import filecmp
import hashlib
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from rl_tracking.store._client import Client, files_in
from rl_tracking.store._errors import ExistsError, MissingError, StoreError, UnsupportedError
from rl_tracking.store._hosts import Feature
from rl_tracking.store._logged_models import logged_model_id

_MOST_PLACES = 50


def upload_model(client: Client, run_id: str, folder: Path, path: str) -> str:
    """Upload a model to a folder of a run, and return that folder.

    Where no file can be replaced, an earlier try may have left half of one. The model then goes
    to the next free folder: `path-2`, `path-3` and so on.
    """
    *earlier, last = [path, *(f"{path}-{number}" for number in range(2, _MOST_PLACES))]
    for place in earlier:
        with suppress(ExistsError):
            client.log_artifacts(run_id, str(folder), place)
            return place
    client.log_artifacts(run_id, str(folder), last)
    return last


def upload_files(client: Client, run_id: str, folder: Path) -> None:
    """Add a folder's files to a run's. One that cannot have its name gets a similar one."""
    if client.supports(Feature.FOLDERS):
        with suppress(ExistsError):
            client.log_artifacts(run_id, str(folder))
            return
    for file, path in files_in(folder):
        if not client.supports(Feature.FOLDERS):
            path = PurePosixPath("_".join(path.parts))
        if not _upload_as(client, run_id, file, path) and not _is_there(client, run_id, file, path):
            version = hashlib.sha256(file.read_bytes()).hexdigest()[:6]
            other = path.with_stem(f"{path.stem}-{version}")
            _upload_as(client, run_id, file, other)
            client.notices.warn(
                f"This store cannot replace a file, so a run's later {path} is called {other}, and "
                "likewise for other files.",
                "no overwriting",
            )


def _upload_as(client: Client, run_id: str, file: Path, path: PurePosixPath) -> bool:
    """Upload a file, and say whether its path was free."""
    with tempfile.TemporaryDirectory(prefix="rl-tracking-") as scratch:
        named = file if file.name == path.name else shutil.copy(file, Path(scratch, path.name))
        try:
            client.log_artifact(run_id, str(named), str(path.parent) if path.parent.parts else None)
        except ExistsError:
            return False
    return True


def _is_there(client: Client, run_id: str, file: Path, path: PurePosixPath) -> bool:
    with tempfile.TemporaryDirectory(prefix="rl-tracking-") as scratch:
        try:
            return filecmp.cmp(file, client.download_artifacts(run_id, str(path), scratch), False)
        except (StoreError, OSError):  # Its name may have been taken by an upload that then failed.
            return False


def read_artifact(client: Client, run_id: str, path: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="rl-tracking-") as scratch:
        return Path(client.download_artifacts(run_id, path, scratch)).read_bytes()


def download_folder(client: Client, uri: str, folder: Path) -> Path | None:
    """Download the folder at an artifact URI into `folder`. None if it has no files."""
    files = client.files_at(uri)
    # Some servers answer a missing file with 500, which MLflow retries for minutes.
    if not files.list_artifacts(""):
        return None
    folder.mkdir(parents=True, exist_ok=True)
    found = Path(files.download_artifacts("", str(folder)))
    return found if any(path.is_file() for path in found.rglob("*")) else None


def version_location(client: Client, name: str, number: int) -> str:
    """The artifact URI of a version's files."""
    if not client.supports(Feature.FILES_IN_PLACE):  # Only this gets credentials for the copy.
        return f"models:/{name}/{number}"
    # Given a models:/ URI, MLflow would ignore our registry and make a stray database.
    return str(client.get_model_version_download_uri(name, str(number)))


def delete_files(client: Client, source: str) -> None:
    """Delete the folder at an artifact URI, if it is still there and the store can do that.

    A logged model whose files these are goes first.
    """
    model_id = logged_model_id(source)
    if model_id:
        with client.attempting(Feature.LOGGED_MODELS):
            client.delete_logged_model(model_id)
    if not client.supports(Feature.DELETION):
        return
    try:
        if model_id:  # It has a folder of its own, and all ids are equally long.
            parent, _, folder = source.removesuffix("/artifacts").rpartition("/")
            client.files_at(parent).delete_artifacts(folder)
        else:
            parent, _, folder = source.rstrip("/").rpartition("/")
            _delete_only(client.files_at(parent), folder)
    except (FileNotFoundError, MissingError):
        pass
    except UnsupportedError as error:
        client.note_refusal(Feature.DELETION, error)


def _delete_only(files: Any, folder: str) -> None:
    """Delete a folder, and spare those whose names begin with its name.

    In a bucket, MLflow 3.1 deletes by prefix, as a client and as a server.
    """
    for entry in files.list_artifacts(folder):
        files.delete_artifacts(f"{folder}/{PurePosixPath(entry.path).name}")
    beside = [PurePosixPath(entry.path).name for entry in files.list_artifacts()]
    if [name for name in beside if name.startswith(folder)] == [folder]:  # A disk keeps it, empty.
        files.delete_artifacts(folder)
