"""The sender's part in a playoff: fetching the holder for it, and recording its verdict."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from rl_tracking.delivery._faults import explain
from rl_tracking.delivery.journal._events import Confirm, Register
from rl_tracking.delivery.journal._journal import ranking_key
from rl_tracking.delivery.sender._lane import Delivery
from rl_tracking.delivery.sender._model_choice import choose_model
from rl_tracking.errors import NotFoundError, RLTrackingError
from rl_tracking.registry import (
    Version,
    add_measurements,
    download_version,
    find_version,
    holder_of,
    show_scores,
    update_card,
)
from rl_tracking.scores import Evidence, Measurement, Tag, beats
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


def rival_key(version: Version) -> str:
    """Names a version in a way that no other store's version of that number shares."""
    return digest(f"{version.number} {version.source} {version.created_ms}", 24)


def fetch_rival(delivery: Delivery, request: RivalRequest) -> Rival:
    client, sweep = delivery.store.client, delivery.sweep
    name = choose_model(delivery.store, sweep, request.other_env, request.tags)
    ranking = ranking_key(sweep.key or "", request.other_env)
    best = Measurement.from_tags(request.tags | {Tag.RANKING: ranking})
    try:
        rival = holder_of(client, name, sweep.stage) if sweep.stage else None
    except (NotFoundError, CannotRegisterError):
        return Rival(name)
    if not (rival and best and _must_play(rival, best, request.shortlist)):
        return Rival(name)
    found = Rival(name, rival.number, rival_key(rival))
    try:
        return replace(found, folder=str(download_version(client, rival, Path(request.folder))))
    except (RLTrackingError, OSError) as error:
        return replace(found, error=explain(error))


def _must_play(holder: Version, best: Measurement, shortlist: list[str]) -> bool:
    held = holder.evidence
    if held.ranking != best.ranking:
        return bool(held.headline) and not held.objective.why_incomparable(best.objective)
    # The sweep's own holder is missing from a shortlist that a restore has not found.
    is_missing = holder.tags.get(KEY_TAG) not in shortlist
    return is_missing and bool(held.placed or not beats(best, held.trained))


def with_standing(event: Register, verdict: Confirm) -> Register:
    """A checkpoint that still waits, as it is to be registered now that there is a verdict."""
    tags = {tag: text for tag, text in event.tags.items() if tag != Tag.PROVISIONAL}
    return replace(event, tags=tags | verdict.standings.get(event.key, {}))


def record_verdict(delivery: Delivery, verdict: Confirm, ours: list[Version]) -> list[Version]:
    """Tag all that played, and return the sweep's versions as they are now."""
    standings = {
        each.number: verdict.standings.get(each.tags.get(KEY_TAG, ""), {}) for each in ours
    }
    client = delivery.store.client
    rival = find_version(client, ours[0].name, verdict.rival) if verdict.rival else None
    if rival and (tags := verdict.standings.get(rival_key(rival))):
        if rival.number in standings:
            standings[rival.number] = tags
        else:
            rival = _record(delivery, rival, tags)
            with delivery.or_warn(f"The Models tab lacks the new score of {rival.uri}", "standing"):
                show_scores(client, rival)
    return [
        _record(delivery, each, standings[each.number])
        if standings[each.number] or each.evidence.awaits_playoff
        else each
        for each in ours
    ]


def _record(delivery: Delivery, version: Version, standing: dict[str, str]) -> Version:
    client = delivery.store.client
    played = Evidence.from_tags(version.evidence.objective.to_tags() | standing).played
    version = replace(
        version, tags={**version.tags, **version.evidence.with_more(played).played_tags()}
    )
    with delivery.or_warn(f"{version.uri} does not show all of the playoff's result", "standing"):
        version = add_measurements(client, version, played, ends_wait=True)
        update_card(client, version)
    return version
