"""The sender's part in a playoff: fetching the holder for it, and recording its verdict."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rl_tracking.delivery._faults import Fault, classify, explain
from rl_tracking.delivery.journal._events import Confirm, Register
from rl_tracking.delivery.journal._journal import ranking_key
from rl_tracking.delivery.sender._lane import Delivery
from rl_tracking.errors import NotFoundError
from rl_tracking.registry import (
    Version,
    add_remeasurement,
    displaced_by,
    download_version,
    end_provisional,
    find_version,
    holder_of,
)
from rl_tracking.scores import Remeasurement, Score, Tag
from rl_tracking.store import KEY_TAG, CannotRegisterError
from rl_tracking.utils.text import digest


@dataclass(frozen=True)
class RivalRequest:
    """The driver asks for the version that its shortlist must beat, if there is one."""

    other_env: str | None
    tags: dict[str, str]  # Of the sweep's best score
    shortlist: list[str]  # The keys of its checkpoints
    folder: str  # Where the files go


@dataclass(frozen=True)
class Rival:
    """The sender's answer. Without a `number`, there is no rival."""

    model: str | None  # None if MLflow did not answer
    number: int | None = None
    key: str = ""
    folder: str | None = None
    error: str | None = None  # Why there is no folder


@dataclass(frozen=True)
class Holding:
    """Who holds one model's stage once all is sent; without a stage, the sweep's best."""

    other_env: str | None
    model: str
    number: int
    tags: dict[str, str] = field(default_factory=dict)
    displaced: str | None = None  # Words for a confirmed holder that lost to it without playing


def no_playoff_cause(ranking: str) -> str:
    """Driver and sender may both find that training scores decide, and one of them says so."""
    return f"training scores decide {ranking}"


def rival_key(version: Version) -> str:
    """Names a version in a way that no other store's version of that number shares."""
    return digest(f"{version.number} {version.source} {version.created_ms}", 24)


def fetch_rival(delivery: Delivery, request: RivalRequest) -> Rival:
    client, sweep = delivery.store.client, delivery.sweep
    name = sweep.model_for(delivery.store.experiment_title, request.other_env)
    ranking = ranking_key(sweep.key or "", request.other_env)
    best = Score.from_tags(request.tags | {Tag.RANKING: ranking})
    try:
        rival = holder_of(client, name, sweep.stage) if sweep.stage else None
    except (NotFoundError, CannotRegisterError):
        return Rival(name)
    if not (rival and best and (held := rival.evidence.score)) or held.why_incomparable(best):
        return Rival(name)
    if held.ranking == ranking:
        # The sweep's own holder is missing from a shortlist that a restore has not found.
        is_missing = rival.tags.get(KEY_TAG) not in request.shortlist and (
            rival.evidence.measurements or not best.beats(held)
        )
        if (rival := rival if is_missing else displaced_by(client, name, ranking)) is None:
            return Rival(name)
    found = Rival(name, rival.number, rival_key(rival))
    try:
        return replace(found, folder=str(download_version(client, rival, Path(request.folder))))
    except Exception as error:
        return replace(found, error=explain(error))


def with_standing(event: Register, verdict: Confirm) -> Register:
    """A checkpoint that still waits, as it is to be registered now that there is a verdict."""
    tags = {tag: text for tag, text in event.tags.items() if tag != Tag.PROVISIONAL}
    return replace(event, tags=tags | verdict.standings.get(event.key, {}))


def record_verdict(
    delivery: Delivery, verdict: Confirm, ours: list[Version]
) -> tuple[list[Version], Version | None]:
    """Tag all that played. Returns the sweep's versions as they are now, and a rival that won."""
    client, winner = delivery.store.client, None
    rival = find_version(client, ours[0].name, verdict.rival) if verdict.rival else None
    if rival and (tags := verdict.standings.get(rival_key(rival))):
        again = Remeasurement.from_tags(tags)
        has_won = bool(again and again.placing and again.placing.place == 1)
        # A few episodes of a lost round say less about it than those that confirmed it.
        rival = _record(delivery, rival, tags, is_shown=has_won or not rival.evidence.measurements)
        ours = [rival if version.number == rival.number else version for version in ours]
        winner = rival if has_won else None
    standings = (verdict.standings.get(version.tags.get(KEY_TAG, ""), {}) for version in ours)
    return [_record(delivery, *pair) for pair in zip(ours, standings, strict=True)], winner


def _record(
    delivery: Delivery, version: Version, tags: dict[str, str], is_shown: bool = True
) -> Version:
    client, again = delivery.store.client, Remeasurement.from_tags(tags)
    now: dict[str, Any] = {**version.tags, **(again.placing_tags(version.tags) if again else {})}
    now.pop(Tag.PROVISIONAL, None)
    try:
        if again and now != version.tags:
            add_remeasurement(client, version, again, is_shown=is_shown)
        elif now != version.tags:
            end_provisional(client, version)
    except Exception as error:
        if classify(error) is not Fault.REJECTED:
            raise
        delivery.notices.warn(
            f"{version.uri} does not show all of the playoff's result: {explain(error)}", "standing"
        )
    return replace(version, tags=now)
