"""The record of a stage's moves. Each is a tag on the version that received the stage."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from rl_tracking.registry._versions import Version

if TYPE_CHECKING:
    from mlflow import MlflowClient

MOVE_TAG = "stage_move_"
_AT_ONCE_MS = 60_000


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


def record(client: "MlflowClient", name: str, move: Move) -> None:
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
