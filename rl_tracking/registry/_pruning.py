"""Removing a model's old versions on request. A sweep prunes only its own; see `_retention.py`."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rl_tracking.registry._descriptions import describe_or_warn
from rl_tracking.registry._history import moves_of
from rl_tracking.registry._ranking import best_first, groups_of
from rl_tracking.registry._retention import delete_unshared_files, delete_version, files_are_shared
from rl_tracking.registry._versions import KEEP_TAG, Version, find_version, read_versions
from rl_tracking.scores import Tag
from rl_tracking.store import KEY_TAG

if TYPE_CHECKING:
    from mlflow import MlflowClient

OUTGROWN = " until its sweep did better"
_DAY_MS = 86_400_000


@dataclass(frozen=True)
class PruningStep:
    """What pruning does with a version."""

    version: Version
    why_it_stays: str | None


def plan_pruning(
    client: "MlflowClient", name: str, keep: int, older_than_days: float, *, outgrown: bool = False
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


def prune(
    client: "MlflowClient", doomed: Sequence[Version]
) -> Iterator[tuple[Version, str | None]]:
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


def _delete_files(client: "MlflowClient", version: Version) -> str | None:
    try:
        delete_unshared_files(client, version)
    except Exception as error:
        return f"it is deleted, but its files stay at {version.source}: {error}"
    return None
