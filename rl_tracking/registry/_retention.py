"""Which versions go, by a sweep's top k or on request, and deleting them with their files.

A deletion and a promotion may meet. Each first puts its tag on the version and then looks for the
other's, so at least one of them sees the other.

An alias that another tool sets at the instant of a deletion is lost. A stage's moves are recorded
on the version that received it, so a sweep's own moves leave the history with their versions.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from rl_tracking.errors import NotFoundError
from rl_tracking.registry._descriptions import describe_or_warn
from rl_tracking.registry._holders import MOVE_TAG, moves_of
from rl_tracking.registry._ranking import best_first, groups_of
from rl_tracking.registry._registering import create_version
from rl_tracking.registry._versions import KEEP_TAG, Version, find_version, read_versions
from rl_tracking.scores import Evidence, Tag, sweep_top_k
from rl_tracking.store import KEY_TAG, Client, MissingError, StoreError, delete_files, versions_near

_DELETING_TAG = "rl_tracking_deleting"  # Its value is the time, since a kill leaves it behind.
_LONGEST_DELETION_S = 300
OUTGROWN = " until its sweep did better"
_DAY_MS = 86_400_000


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


def pin(client: Client, version: Version) -> None:
    """Keep a version from being pruned."""
    if KEEP_TAG not in version.tags:
        client.set_model_version_tag(version.name, str(version.number), KEEP_TAG, "true")


def pinned(client: Client, version: Version) -> Version:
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


def delete_version(client: Client, name: str, number: int) -> bool:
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


def delete_unshared_files(client: Client, deleted: Version) -> None:
    """Delete a deleted version's logged model and files, unless another version has them."""
    if not files_are_shared(client, deleted):
        delete_files(client, deleted.source)


def files_are_shared(client: Client, deleted: Version) -> bool:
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


@dataclass(frozen=True)
class PruningStep:
    """What pruning does with a version."""

    version: Version
    why_it_stays: str | None


def plan_pruning(
    client: Client, name: str, keep: int, older_than_days: float, *, outgrown: bool = False
) -> list[PruningStep]:
    """What happens to each version, oldest first. This changes nothing."""
    versions = read_versions(client, name)
    unscored = [version for version in reversed(versions) if version.evidence.headline is None]
    leading = {v.number: "among the best" for group in groups_of(versions) for v in group[:keep]}
    leading |= {version.number: "among the newest without a score" for version in unscored[:keep]}
    held = {n: move.stage for move in moves_of(versions) for n in (move.previous, move.version)}
    passing = _passing_holders(versions)
    newest_ms = time.time() * 1000 - older_than_days * _DAY_MS

    def why_it_stays(version: Version) -> str | None:
        if version.aliases or version.stage not in (None, "Archived"):
            return f"holds {', '.join(version.aliases) or version.stage}"
        had_stage = version.number in held or version.stage
        if had_stage and not (outgrown and version.number in passing):
            until = OUTGROWN if version.number in passing else ""
            return f"held {held.get(version.number, 'a stage')}{until}"
        if KEEP_TAG in version.tags:
            return f"has the tag {KEEP_TAG}"
        if version.number in leading:
            return leading[version.number]
        if older_than_days and version.created_ms > newest_ms:
            return "too new"
        if version.is_copy:
            return "is a copy"
        if KEY_TAG not in version.tags and "rl_tracking.load_" not in version.description:
            return "not made by rl_tracking"
        return "was copied" if files_are_shared(client, version) else None

    return [PruningStep(version, why_it_stays(version)) for version in versions]


def _passing_holders(versions: Sequence[Version]) -> set[int]:
    """The versions that only their own sweep has staged, and then replaced."""
    sweeps = {version.number: version.tags.get(Tag.RANKING) for version in versions}
    winners = {sweeps[version.number]: version.number for version in reversed(best_first(versions))}
    lasting: set[int | None] = set(winners.values())
    for move in moves_of(versions):
        if move.action != "sweep":
            lasting |= {move.previous, move.version}
        elif move.previous and sweeps.get(move.previous) != sweeps.get(move.version):
            lasting.add(move.previous)
    return {number for number, sweep in sweeps.items() if sweep and number not in lasting}


def prune(client: Client, doomed: Sequence[Version]) -> Iterator[tuple[Version, str | None]]:
    """Delete one model's versions with their files. Yields each, with what stays of it, if any."""
    gone: list[Version] = []
    try:
        for version in doomed:
            # The plan may have waited for an answer.
            now = find_version(client, version.name, version.number)
            is_used = now and (
                moves_of([now]) != moves_of([version]) or files_are_shared(client, now)
            )
            if is_used or not delete_version(client, version.name, version.number):
                yield version, "it stays, since it has just been staged or copied"
            else:
                gone.append(version)
                yield version, _delete_files(client, version)
    finally:
        if gone:
            describe_or_warn(client, gone[0].name, gone)


def _delete_files(client: Client, version: Version) -> str | None:
    try:
        delete_unshared_files(client, version)
    except Exception as error:
        return f"it is deleted, but its files stay at {version.source}: {error}"
    return None
