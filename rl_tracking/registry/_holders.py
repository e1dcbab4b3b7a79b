"""Who holds a stage, and who has held it.

The lower-case alias is the truth, and the legacy stage follows it. Each move is recorded in a tag
on the version that received the stage.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from tenacity import Retrying, retry_if_result, stop_after_attempt

from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.registry._versions import (
    Version,
    find_version,
    numbered,
    registered_model,
    version_from,
)
from rl_tracking.store import (
    LEGACY_STAGES,
    Client,
    Feature,
    aliased_version,
    stages_of_model,
    transition,
)

MOVE_TAG = "stage_move_"
_AT_ONCE_MS = 60_000


def is_stage(alias: str) -> bool:
    return bool(re.fullmatch(r"(?!(?:latest|none|v?\d+)$)[a-z0-9_-]{1,200}", alias))


def alias_for(stage: str) -> str:
    """The alias that stands for a stage. It is an error if the name cannot be one."""
    alias = stage.lower() if isinstance(stage, str) else ""
    if not is_stage(alias):
        raise ArgumentError(
            f"{stage!r} cannot be a stage. Use 'Staging', 'Production' or another name of letters, "
            "digits, '_' and '-'; 'latest', 'none' and version numbers are reserved."
        )
    return alias


def holder_of(client: Client, name: str, stage: str) -> Version | None:
    """The alias's holder; failing that, the version that other tools put in the legacy stage."""
    if found := aliased_version(client, name, stage):
        return version_from(found)
    model = registered_model(client, name)  # This reads every version, so it comes last.
    aliases = dict.fromkeys((stage, stage.lower()))
    numbers = [model.aliases[alias] for alias in aliases if alias in model.aliases]
    staged = (v for v in model.latest_versions or () if v.current_stage != "None")
    numbers += [v.version for v in staged if v.current_stage.lower() == stage.lower()]
    return find_version(client, name, numbers[0]) if numbers else None


def required_holder(client: Client, name: str, stage: str) -> Version:
    if holder := holder_of(client, name, stage):
        return holder
    held = stages_of_model(client, registered_model(client, name))
    raise NotFoundError(
        f"No version of {name!r} is in stage {stage!r}. Stages in use: "
        f"{', '.join(held) or 'none'}. `rl-tracking promote` moves a version "
        "to a stage."
    )


def named_version(client: Client, name: str, which: int | str) -> Version:
    """The version with this number, or the one that holds this stage."""
    names_a_stage = isinstance(which, str) and is_stage(which.lower())
    return (names_a_stage and holder_of(client, name, str(which))) or numbered(client, name, which)


def follow_alias(client: Client, name: str, alias: str, moved: set[int], vacated: str) -> None:
    """Give the alias's holder its legacy stage, and `vacated` to those of `moved` that lost it."""
    has_both = client.supports(Feature.ALIASES) and client.supports(Feature.STAGES)
    if alias not in LEGACY_STAGES or not has_both:
        return
    # Look again after each change: another process may be moving the same stage.
    until_settled = Retrying(
        retry=retry_if_result(bool), stop=stop_after_attempt(5), retry_error_callback=lambda _: None
    )
    with client.attempting(Feature.STAGES):
        until_settled(_correct_legacy_stages, client, name, alias, set(moved), vacated)


def _correct_legacy_stages(
    client: Client, name: str, alias: str, moved: set[int], vacated: str
) -> bool:
    """Correct the legacy stages, and say whether the holder's had to change.

    `moved` keeps the versions to look at again.
    """
    legacy, holder = LEGACY_STAGES[alias], holder_of(client, name, alias)
    if holder is None:
        return False
    for number in moved - {holder.number}:
        version = find_version(client, name, number)
        if version and version.stage == legacy != "Archived":
            transition(client, name, number, _stage_of(version) or vacated)
    moved.clear()
    moved.add(holder.number)
    wanted = _stage_of(holder) or legacy
    # A Production set by other tools has no alias, and moves only when asked.
    if holder.stage == wanted or (holder.stage == "Production" and alias != "production"):
        return False
    is_exclusive = wanted == legacy != "Archived"
    transition(client, name, holder.number, wanted, is_exclusive=is_exclusive)
    return True


def _stage_of(version: Version) -> str | None:
    return next((stage for key, stage in LEGACY_STAGES.items() if key in version.aliases), None)


@dataclass(frozen=True)
class Move:
    """One move of a stage."""

    stage: str
    version: int
    previous: int | None
    action: str  # "promote", "rollback", or "sweep" for a sweep's own best
    time_ms: int
    user: str
    evidence: Mapping[str, Any] | None = None


def offer_tag(alias: str) -> str:
    """The tag for a sweep's move. It is fixed, so a move that is sent again is recorded once."""
    return f"{MOVE_TAG}sweep_{alias.replace('-', '_')}"


def record(client: Client, name: str, move: Move) -> None:
    tag = offer_tag(move.stage) if move.action == "sweep" else f"{MOVE_TAG}{move.time_ms}"
    client.set_model_version_tag(name, str(move.version), tag, json.dumps(asdict(move)))


def _recorded_on(version: Version) -> Iterable[Move]:
    for tag, text in version.tags.items():
        if tag.startswith(MOVE_TAG):
            with suppress(ValueError, TypeError, AttributeError):  # Anyone can edit a tag.
                stored = json.loads(text)
                move = Move(**{field.name: stored.get(field.name) for field in fields(Move)})
                # A copy inherits the tags of its original, whose moves are not its own.
                is_inherited = version.is_copy and move.time_ms < version.created_ms
                if move.version == version.number and not is_inherited:
                    yield replace(move, time_ms=int(move.time_ms or 0))


def moves_of(versions: Iterable[Version], stage: str | None = None) -> list[Move]:
    """The recorded moves, oldest first."""
    recorded = (move for version in versions for move in _recorded_on(version))
    wanted = (move for move in recorded if stage is None or move.stage == stage.lower())
    moves: list[Move] = []
    latest: dict[str, Move] = {}
    for move in sorted(wanted, key=lambda move: move.time_ms):
        rival, latest[move.stage] = latest.get(move.stage), move
        # Two moves at once both saw the same holder, but the later took the stage from the other.
        raced = (
            rival
            and move.action != "sweep"
            and rival.previous == move.previous
            and rival.version != move.version
            and move.time_ms - rival.time_ms < _AT_ONCE_MS
        )
        moves.append(replace(move, previous=rival.version) if rival and raced else move)
    return moves
