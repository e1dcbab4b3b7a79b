"""Moving stages. The lower-case alias is the truth, and the legacy stage follows it."""

import getpass
import json
import re
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.registry._client import connect, error_code
from rl_tracking.registry._versions import (
    KEEP_TAG,
    Version,
    merit,
    numbered,
    read_versions,
    why_incomparable,
)

if TYPE_CHECKING:
    from mlflow import MlflowClient

# A version has many aliases but one legacy stage, so the first of these that it holds wins.
_LEGACY_STAGES = {"production": "Production", "staging": "Staging", "archived": "Archived"}
_NO_STAGES = (
    "BAD_REQUEST",
    "ENDPOINT_NOT_FOUND",
    "FEATURE_DISABLED",
    "INVALID_PARAMETER_VALUE",
    "NOT_FOUND",
    "NOT_IMPLEMENTED",
    "RESOURCE_DOES_NOT_EXIST",
)
_MOVE_TAG = "stage_move_"


@dataclass(frozen=True)
class Move:
    """One move of a stage. It is stored as a tag on the version that received the stage."""

    stage: str
    version: int
    previous: int | None
    action: str  # "promote", "rollback", or "sweep" for a sweep's own best
    time_ms: int
    user: str
    evidence: Mapping[str, Any] | None = None


def alias_for(stage: str) -> str:
    alias = stage.lower() if isinstance(stage, str) else ""
    if not re.fullmatch(r"[a-z0-9_-]{1,200}", alias) or re.fullmatch(r"latest|none|v?\d+", alias):
        raise ArgumentError(
            f"{stage!r} cannot be a stage. Use 'Staging', 'Production' or another name of letters, "
            "digits, '_' and '-'; 'latest', 'none' and version numbers are reserved."
        )
    return alias


def holder_of(versions: list[Version], stage: str) -> Version | None:
    """The alias's holder; failing that, the version that other tools put in the legacy stage."""
    for alias in (stage, stage.lower()):
        for version in versions:
            if alias in version.aliases:
                return version
    staged = (version for version in versions if (version.stage or "").lower() == stage.lower())
    return max(staged, key=lambda version: version.number, default=None)


def required_holder(versions: list[Version], name: str, stage: str) -> Version:
    if holder := holder_of(versions, stage):
        return holder
    held = {alias for version in versions for alias in version.aliases}
    held |= {version.stage.lower() for version in versions if version.stage}
    raise NotFoundError(
        f"No version of {name!r} is in stage {stage!r}. Stages in use: "
        f"{', '.join(sorted(held)) or 'none'}. `rl-tracking promote` moves a version to a stage."
    )


def moves_of(versions: list[Version], stage: str | None = None) -> list[Move]:
    """The recorded moves, oldest first."""
    moves = []
    for version in versions:
        for tag, text in version.tags.items():
            if tag.startswith(_MOVE_TAG):
                with suppress(ValueError, TypeError, AttributeError):  # Anyone can edit a tag.
                    record = json.loads(text)
                    moves.append(Move(**{f.name: record.get(f.name) for f in fields(Move)}))
    wanted = (move for move in moves if stage is None or move.stage == stage.lower())
    return sorted(wanted, key=lambda move: move.time_ms or 0)


def move_stage(
    client: "MlflowClient",
    name: str,
    stage: str,
    number: int,
    action: str = "promote",
    evidence: Mapping[str, Any] | None = None,
) -> Move:
    """Record the move, then make it. Moving a stage to its holder only repairs the legacy stage."""
    alias = alias_for(stage)
    versions = read_versions(client, name)
    target = numbered(versions, name, number)
    holder = holder_of(versions, alias)
    earlier = moves_of(versions)
    move = Move(
        stage=alias,
        version=target.number,
        previous=holder.number if holder else None,
        action=action,
        time_ms=max([int(time.time() * 1000), *(move.time_ms + 1 for move in earlier)]),
        user=_user(),
        evidence=evidence,
    )
    if action != "sweep":  # What a person moved stays, so that a rollback finds it.
        for kept in {target.number, move.previous} - {None}:
            client.set_model_version_tag(name, str(kept), KEEP_TAG, "true")
    # A sweep's record has a fixed name, so a move that is sent again is still recorded once.
    suffix = f"sweep_{alias.replace('-', '_')}" if action == "sweep" else move.time_ms
    if move.previous != move.version:
        record = json.dumps(asdict(move))
        client.set_model_version_tag(name, str(target.number), f"{_MOVE_TAG}{suffix}", record)
    client.set_registered_model_alias(name, alias, str(target.number))
    _follow_aliases(client, name, alias, "None" if action == "sweep" else "Archived")
    return move


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "unknown"


def _follow_aliases(client: "MlflowClient", name: str, alias: str, vacated: str) -> None:
    if alias not in _LEGACY_STAGES:
        return
    # Read again after each change: another process may be moving the same stage.
    for _ in range(5):
        changes = {}
        for version in read_versions(client, name):
            held = [stage for key, stage in _LEGACY_STAGES.items() if key in version.aliases]
            if alias in version.aliases or version.stage == _LEGACY_STAGES[alias] != "Archived":
                wanted = held[0] if held else vacated
                # A Production set by other tools has no alias, and moves only when asked.
                if version.stage != wanted and (
                    version.stage != "Production" or alias == "production"
                ):
                    changes[version.number] = wanted
        if not changes:
            return
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)  # Stages are deprecated, but work.
                for number, stage in changes.items():
                    client.transition_model_version_stage(name, str(number), stage)
        except Exception as error:
            if error_code(error) in _NO_STAGES or "Unity Catalog" in str(error):
                return
            raise


def offer_stage(client: "MlflowClient", name: str, stage: str, number: int) -> str | None:
    """Give the stage to a sweep's best unless the holder should keep it; if so, say why."""
    versions = read_versions(client, name)
    challenger = numbered(versions, name, number)
    holder = holder_of(versions, stage)
    if holder and holder.number != number:
        stays = f"{stage} of {name!r} stays with version {holder.number}"
        if reason := why_incomparable(holder, challenger):
            return (
                f"{stays}: its score cannot be compared with this sweep's, because {reason}. "
                "Use another model_name, or move the stage with `rl-tracking promote`."
            )
        if merit(holder.tags) >= merit(challenger.tags):
            return f"{stays}, whose score of {holder.score:g} this sweep has not beaten so far."
    while True:
        move_stage(client, name, stage, challenger.number, "sweep")
        # MLflow has no compare-and-set, so we may have overwritten another sweep's better move.
        # That sweep recorded its move before making it, so it shows here.
        rival = _better_offer(read_versions(client, name), stage, challenger)
        if rival is None:
            return None
        challenger = rival


def _better_offer(versions: list[Version], stage: str, ours: Version) -> Version | None:
    moves = moves_of(versions, stage)
    our_move = next((move for move in reversed(moves) if move.version == ours.number), None)
    offered: set[int] = set()
    for move in moves:
        offered = offered | {move.version} if move.action == "sweep" else set()
    # An old offer is not a race: someone may have moved the alias off it with other tools.
    recent = {m.version for m in moves if our_move and m.time_ms > our_move.time_ms - 600_000}
    rivals = [
        version
        for version in versions
        if version.number in offered & recent
        and not why_incomparable(ours, version)
        and merit(version.tags) > merit(ours.tags)
    ]
    return max(rivals, key=lambda version: merit(version.tags), default=None)


def rollback(
    name: str, stage: str, *, tracking_uri: str | None = None, registry_uri: str | None = None
) -> Move:
    """Give `stage` back to the version that held it before. Each call goes one further back."""
    alias_for(stage)
    client = connect(tracking_uri, registry_uri)
    versions = read_versions(client, name)
    holder = required_holder(versions, name, stage)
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
    return move_stage(client, name, stage, earlier[-1], "rollback")
