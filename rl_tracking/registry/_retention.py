"""Which of a sweep's versions go, and deleting them with their files.

A deletion and a promotion may meet. Each first puts its tag on the version and then looks for the
other's, so at least one of them sees the other.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from rl_tracking.errors import NotFoundError
from rl_tracking.registry._history import MOVE_TAG
from rl_tracking.registry._registering import create_version
from rl_tracking.registry._versions import KEEP_TAG, Version, find_version
from rl_tracking.scores import Evidence, sweep_top_k
from rl_tracking.store import KEY_TAG, MissingError, StoreError, delete_files, versions_near

if TYPE_CHECKING:
    from mlflow import MlflowClient

_DELETING_TAG = "rl_tracking_deleting"  # Its value is the time, since a kill leaves it behind.
_LONGEST_DELETION_S = 300


def would_stay(tags: Mapping[str, str], versions: list[Version], keep: int) -> bool:
    """Whether a new version with these tags would be among the best `keep`."""
    every = [*(version.evidence for version in versions), Evidence.from_tags(tags)]
    return len(versions) in sweep_top_k(range(len(every)), keep, every.__getitem__)


def surplus(versions: list[Version], keep: int | None) -> list[Version]:
    """The versions beyond the best `keep`, and the twins that a late request made."""
    # Of twins, the one in use stays, else the older.
    by_key: dict[str, Version] = {}
    for version in sorted(versions, key=lambda version: (not _in_use(version), version.number)):
        by_key.setdefault(version.tags.get(KEY_TAG, str(version.number)), version)
    oldest_first = sorted(by_key.values(), key=lambda version: version.number)
    staying = {version.number for version in sweep_top_k(oldest_first, keep, lambda v: v.evidence)}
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
    with suppress(MissingError):
        pin(client, version)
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
            with suppress(StoreError):  # The tag expires anyway.
                client.set_model_version_tag(name, str(number), _DELETING_TAG, "no")
    return version is None


def delete_unshared_files(client: "MlflowClient", deleted: Version) -> None:
    """Delete a deleted version's logged model and files, unless another version has them."""
    if not files_are_shared(client, deleted):
        delete_files(client, deleted.source)


def files_are_shared(client: "MlflowClient", deleted: Version) -> bool:
    """Whether another version, of any model, has the files of this one."""
    inside_run = "/".join(deleted.source.split("/")[-2:])
    for other in versions_near(
        client, deleted.name, deleted.number, deleted.source, deleted.run_id
    ):
        if (other.name, int(other.version)) == (deleted.name, deleted.number):
            continue
        location = other.source
        if location.startswith("models:/"):
            location = client.get_model_version_download_uri(other.name, other.version)
        if f"/{inside_run}/" in f"{location}/":
            return True
    return False
