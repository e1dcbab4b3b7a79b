"""A sweep offers its best version a stage, and the ranking decides who gets it."""

from dataclasses import replace
from typing import NamedTuple

from rl_tracking.registry._holders import alias_for, follow_alias, holder_of, moves_of, offer_tag
from rl_tracking.registry._ranking import best_first
from rl_tracking.registry._stages import move_alias
from rl_tracking.registry._versions import Version, newest_with_tag
from rl_tracking.scores import Basis, Evidence, Measurement, challenge, unchecked_limits
from rl_tracking.store import Client
from rl_tracking.utils.clock import now_ms

# An older offer is no race: someone may have moved the alias off it with other tools.
_RACE_MS = 600_000


class Offer(NamedTuple):
    """What came of an offer."""

    moved: bool
    rival: Version | None = None  # Another sweep's holder, if it was challenged
    basis: Basis | None = None  # What decided between the two. None if they do not compare.


def offer_stage(
    client: Client,
    stage: str,
    best: Version,
    *,
    may_challenge: bool,
    sweeps_best: float | None = None,
) -> Offer:
    """Give a sweep's best the stage if that is empty or the sweep's own, or else wins a challenge.

    Against a holder that has not played, a playoff's winner stands for its sweep, with the score
    from training `sweeps_best`.
    """
    if not best.evidence.meets_its_limits:
        return Offer(moved=False)
    holder, ours = holder_of(client, best.name, stage), best.evidence
    if sweeps_best is not None:
        ours = replace(ours, trained=Measurement(sweeps_best, ours.objective, ranking=ours.ranking))
    offer = Offer(moved=True)
    if holder and not _belongs_to(holder, ours.ranking):
        offer = _challenge(ours, holder) if may_challenge else Offer(moved=False)
    if offer.moved:
        _take(client, alias_for(stage), best, ours, holder)
    return offer


def _belongs_to(holder: Version, ranking: str) -> bool:
    """Whether a sweep may replace it. Another's weights that nothing measured only keep it warm."""
    held = holder.evidence
    return bool(held.ranking) and (held.ranking == ranking or held.headline is None)


def _challenge(ours: Evidence, holder: Version) -> Offer:
    held = holder.evidence
    if not (held.headline and ours.headline) or held.objective.why_incomparable(ours.objective):
        return Offer(moved=False, rival=holder)
    moved, basis = challenge(ours, held)
    if moved and unchecked_limits(ours, held):
        return Offer(moved=False, rival=holder)
    return Offer(moved, holder, basis)


def _take(
    client: Client, alias: str, best: Version, evidence: Evidence, holder: Version | None
) -> None:
    # A person's move overrules the offers before it, and so does one on played evidence.
    is_measured = evidence.placed or (holder and holder.evidence.placed)
    last = moves_of([holder] if holder else [], alias)[-1:]
    overruling = [move.time_ms for move in last if move.action != "sweep" or is_measured]
    since = max([now_ms() - _RACE_MS, *overruling])
    moved = {holder.number} if holder else set()
    offered: set[int] = set()
    while True:
        move_alias(client, alias, best, holder, "sweep")
        offered.add(best.number)
        # We may have overwritten another sweep's better move, which then gets it back.
        rivals = _better_offers(client, alias, best.name, evidence, since)
        better = next((each for each in rivals if each.number not in offered), None)
        if better is None:
            break
        holder, best, evidence = best, better, better.evidence
    follow_alias(client, best.name, alias, moved | offered, "None")


def _better_offers(
    client: Client, alias: str, name: str, ours: Evidence, since: int
) -> list[Version]:
    """Of each other sweep's latest offer, those that are recent and beat ours, best first."""
    moves = [
        (move.time_ms, version)
        for version in newest_with_tag(client, name, offer_tag(alias))
        for move in moves_of([version], alias)
        if move.action == "sweep" and move.time_ms > since
    ]
    moves.sort(key=lambda pair: pair[0])
    latest = {version.evidence.ranking: version for _, version in moves}
    latest.pop(ours.ranking, None)
    return best_first(
        version
        for version in latest.values()
        if version.evidence.headline
        and not version.evidence.objective.why_incomparable(ours.objective)
        and challenge(version.evidence, ours)[0]
    )
