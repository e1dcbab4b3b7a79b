"""Which of a sweep's versions go, and deleting them with their files.

A deletion and a promotion may meet. Each first puts its tag on the version and then looks for the
other's, so at least one of them sees the other.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from rl_tracking.errors import NotFoundError
from rl_tracking.registry._history import MOVE_TAG
from rl_tracking.registry._logging import create_version
from rl_tracking.registry._versions import KEEP_TAG, Version, find_version, merit
from rl_tracking.store import KEY_TAG, error_code, every_page, is_unsupported

if TYPE_CHECKING:
    from mlflow import MlflowClient

_DELETING_TAG = "rl_tracking_deleting"  # Its value is the time, since a kill leaves it behind.
_LONGEST_DELETION_S = 300


def would_stay(tags: Mapping[str, str], versions: list[Version], keep: int) -> bool:
    """Whether a new version with these tags would be among the best `keep`."""
    rivals = (version for version in versions if version.score is not None)
    return sum(merit(version.tags) >= merit(tags) for version in rivals) < keep


def surplus(versions: list[Version], keep: int | None) -> list[Version]:
    """Those beyond the best `keep`, and the twins that a late request made.

    Of equal scores the older stays; without scores, the newer.
    """

    def rank(version: Version) -> tuple[float, int]:
        return -merit(version.tags), -version.number if version.score is None else version.number

    # Of twins, the one in use stays, else the older.
    by_key: dict[str, Version] = {}
    for version in sorted(versions, key=lambda version: (not _in_use(version), version.number)):
        by_key.setdefault(version.tags.get(KEY_TAG, str(version.number)), version)
    staying = {version.number for version in sorted(by_key.values(), key=rank)[:keep]}
    return [v for v in versions if v.number not in staying and not _in_use(v)]


def _in_use(version: Version) -> bool:
    return bool(version.aliases or version.stage or KEEP_TAG in version.tags)


def pin(client: "MlflowClient", version: Version) -> None:
    """Keep a version from being pruned."""
    if KEEP_TAG not in version.tags:
        client.set_model_version_tag(version.name, str(version.number), KEEP_TAG, "true")


def pinned(client: "MlflowClient", version: Version) -> Version:
    """Pin the version. If its deletion is under way, a new version of the same files stands in."""
    name = version.name
    try:
        pin(client, version)
    except Exception as error:
        if error_code(error) != "RESOURCE_DOES_NOT_EXIST":
            raise
    now = find_version(client, name, version.number)
    if now and not _is_being_deleted(now):
        return now
    if now:
        tags = {tag: text for tag, text in now.tags.items() if not tag.startswith(MOVE_TAG)}
        del tags[_DELETING_TAG]
        twin = create_version(client, name, now.source, now.run_id, tags)
        # Files go after their version, unless another has them. So the twin came in time.
        if find_version(client, name, version.number):
            return twin
        client.delete_model_version(name, str(twin.number))
    raise NotFoundError(
        f"{version.uri} has just been deleted, so nothing moved. A running sweep prunes all but "
        "its best versions; `rl-tracking list` shows those that are left."
    )


def _is_being_deleted(version: Version) -> bool:
    since = version.tags.get(_DELETING_TAG, "")
    return since.isdecimal() and time.time() - int(since) < _LONGEST_DELETION_S


def delete_version(client: "MlflowClient", name: str, number: int) -> bool:
    """Delete a version, but not its files. False if it has come into use, and stays."""
    if (version := find_version(client, name, number)) is None or _in_use(version):
        return version is None
    client.set_model_version_tag(name, str(number), _DELETING_TAG, str(int(time.time())))
    try:
        if (version := find_version(client, name, number)) and not _in_use(version):
            client.delete_model_version(name, str(number))
            version = None
    finally:
        if version:
            with suppress(Exception):  # The tag expires anyway.
                client.set_model_version_tag(name, str(number), _DELETING_TAG, "no")
    return version is None


def files_are_shared(client: "MlflowClient", deleted: Version) -> bool:
    """Whether another version, of any model, has the files of this one."""
    inside_run = "/".join(deleted.source.split("/")[-2:])
    by_run = f"run_id = '{deleted.run_id}'"
    # Each narrow query, and the wider ones for a registry that does not know LIKE.
    queries = {
        f"source_path LIKE '%{inside_run}%'": [f"source_path = '{deleted.source}'"],
        f"{by_run} AND source_path LIKE 'models:/%'": [by_run],
        f"source_path = '{deleted.uri}'": [],
    }
    for narrow, wider in queries.items():
        for other in _first_supported(client, [narrow, *wider]):
            location = other.source
            if location.startswith("models:/"):
                location = client.get_model_version_download_uri(other.name, other.version)
            if f"/{inside_run}/" in f"{location}/":
                return True
    return False


def _first_supported(client: "MlflowClient", queries: list[str]) -> list[Any]:
    for query in queries:
        try:
            return list(every_page(client.search_model_versions, query, max_results=1000))
        except Exception as error:
            if error_code(error) == "BAD_REQUEST" or not is_unsupported(error):
                raise
    return []


def delete_files(client: "MlflowClient", source: str) -> None:
    from rl_tracking.store import repository

    parent, _, folder = source.rpartition("/")
    try:
        repository(client, parent).delete_artifacts(folder)
    except FileNotFoundError:
        pass
    except Exception as error:
        if error_code(error) != "RESOURCE_DOES_NOT_EXIST":
            raise
