"""Which of a sweep's versions go, and deleting them with their files."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from rl_tracking.registry._client import error_code
from rl_tracking.registry._versions import KEEP_TAG, KEY_TAG, Version, merit, read_versions

if TYPE_CHECKING:
    from mlflow import MlflowClient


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


def delete_version(client: "MlflowClient", name: str, number: int, source: str) -> None:
    """Safe to repeat. The version goes first, so that none is ever left without its files."""
    versions = read_versions(client, name)
    if version := next((version for version in versions if version.number == number), None):
        if _in_use(version):
            return
        client.delete_model_version(name, str(number))
    if not any(other.source == source and other.number != number for other in versions):
        delete_files(client, source)


def delete_files(client: "MlflowClient", source: str) -> None:
    from rl_tracking.registry._artifacts import repository

    parent, _, folder = source.rpartition("/")
    try:
        repository(client, parent).delete_artifacts(folder)
    except FileNotFoundError:
        pass
    except Exception as error:
        if error_code(error) != "RESOURCE_DOES_NOT_EXIST":
            raise
