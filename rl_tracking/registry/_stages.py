"""Moving stages, while others may move them too. MLflow has no compare-and-set."""

import getpass
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rl_tracking.errors import NotFoundError, RLTrackingError
from rl_tracking.registry._cards import EXPORTED_FROM
from rl_tracking.registry._holders import (
    Move,
    alias_for,
    follow_alias,
    holder_of,
    moves_of,
    offer_tag,
    record,
    required_holder,
)
from rl_tracking.registry._names import model_of_exports
from rl_tracking.registry._retention import pin, pinned
from rl_tracking.registry._versions import (
    Version,
    numbered,
    read_versions,
)
from rl_tracking.store import Client, StoreError, connect, set_alias
from rl_tracking.utils.clock import now_ms
from rl_tracking.utils.notices import warn
from rl_tracking.utils.text import shell_command


def move_stage(
    client: Client,
    name: str,
    stage: str,
    number: int,
    action: str = "promote",
    evidence: Mapping[str, Any] | None = None,
) -> Move:
    """Make the move and record it. Moving a stage to its holder only repairs the legacy stage."""
    alias = alias_for(stage)
    target, holder = numbered(client, name, number), holder_of(client, name, alias)
    if action != "sweep":  # What a person moved stays, so that a rollback finds it.
        target = pinned(client, target)
        if holder and holder.number != target.number:
            pin(client, holder)
    move = move_alias(client, alias, target, holder, action, evidence)
    moved = {move.version, move.previous or move.version}
    follow_alias(client, name, alias, moved, _vacated_by(action))
    return move


def _vacated_by(action: str) -> str:
    """The legacy stage for a version that a move displaces. A sweep may go on to prune it."""
    return "None" if action == "sweep" else "Archived"


def move_alias(
    client: Client,
    alias: str,
    target: Version,
    holder: Version | None,
    action: str,
    evidence: Mapping[str, Any] | None = None,
) -> Move:
    name, previous = target.name, holder.number if holder else None
    earlier = moves_of([target, holder] if holder else [target])
    began = max([now_ms(), *(move.time_ms + 1 for move in earlier)])
    move = Move(alias, target.number, previous, action, began, _user(), evidence)
    is_offer = action == "sweep" and previous != target.number
    if is_offer:  # A sweep that overwrites this move finds the record, and undoes its own.
        record(client, name, move)
    try:
        set_alias(client, name, alias, target.number, _vacated_by(action))
    except StoreError:
        with suppress(StoreError):  # The error above is the one to report.
            if is_offer and not _holds(client, target, alias):
                client.delete_model_version_tag(name, str(target.number), offer_tag(alias))
        raise
    if previous != target.number:
        # Of moves at once, the one that lands last must be the last on record. So a move bears
        # the time after it only if it still stands then, and else the time before it.
        ended = max(began, now_ms())
        move = replace(move, time_ms=ended) if _holds(client, target, alias) else move
        record(client, name, move)
    return move


def _holds(client: Client, version: Version, alias: str) -> bool:
    holder = holder_of(client, version.name, alias)
    return holder is not None and holder.number == version.number


def _user() -> str:
    try:
        return getpass.getuser()
    except (ImportError, KeyError, OSError):
        return "unknown"


def rollback(
    name: str, stage: str, *, tracking_uri: str | None = None, registry_uri: str | None = None
) -> Move:
    """Give `stage` back to the version that held it before. Each call goes one further back."""
    alias_for(stage)
    client = connect(tracking_uri, registry_uri)
    holder = required_holder(client, name, stage)
    versions = read_versions(client, name)
    trail: list[int] = []
    for move in moves_of(versions, stage):
        if move.action == "rollback":
            while trail and trail[-1] != move.version:
                trail.pop()
        else:
            trail += [move.previous, move.version] if move.previous else [move.version]
    existing = {version.number for version in versions} - {holder.number}
    earlier = [number for number in trail if number in existing]
    if not earlier:
        raise NotFoundError(
            f"No version of {name!r} that still exists held {stage} before version "
            f"{holder.number}. Choose one with `rl-tracking promote --version`."
        )
    move = move_stage(client, name, stage, earlier[-1], "rollback")
    _warn_of_its_export(client, holder, stage)
    return move


def _warn_of_its_export(client: Client, former: Version, stage: str) -> None:
    """Whoever follows the exports goes on with the version that was just taken back."""
    name = model_of_exports(former.name)
    with suppress(RLTrackingError):  # Most models have no exports.
        export = holder_of(client, name, stage)
        if export and export.tags.get(EXPORTED_FROM) == former.uri:
            warn(
                f"{export.uri} was exported from version {former.number}, and still holds {stage}. "
                f"To take it back too, run: {shell_command('rollback', name, stage)}"
            )
