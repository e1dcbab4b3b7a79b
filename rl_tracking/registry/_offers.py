"""A sweep offers its best version a stage, and the better evidence decides who gets it."""

import shlex
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rl_tracking.registry._history import moves_of, offer_tag
from rl_tracking.registry._holders import alias_for, follow_alias, holder_of
from rl_tracking.registry._stages import move_alias
from rl_tracking.registry._versions import Version, newest_with_tag, search_versions
from rl_tracking.scores import Score, Tag, top_k

if TYPE_CHECKING:
    from mlflow import MlflowClient

# An older offer is no race: someone may have moved the alias off it with other tools.
_RACE_MS = 600_000
# On a holder that lost its stage to a provisional score. It names the playoff's sweep.
_DISPLACED_TAG = "rl_tracking_displaced_by"


@dataclass(frozen=True)
class Offer:
    """What came of an offer."""

    why_it_stays: str | None = None  # None if the stage moved, or its staying is no news
    # The other sweep's holder, if the two compare and their scores from training decided
    judged_by_training: Version | None = None
    scores: str = ""  # Words for those two


def offer_stage(
    client: "MlflowClient",
    stage: str,
    challenger: Version,
    *,
    awaits_playoff: bool = False,
    sweeps_best: float | None = None,
) -> Offer:
    """Give the stage to a sweep's best, unless the holder should keep it.

    Versions that were measured together go by that. Otherwise scores from training decide, and a
    playoff's winner stands for its sweep with `sweeps_best`. While the sweep `awaits_playoff`, a
    holder that was measured again stays.
    """
    holder, offered = holder_of(client, challenger.name, stage), challenger.evidence.score
    if offered and sweeps_best is not None:
        offered = replace(offered, value=sweeps_best)
    outcome = Offer()
    # A sweep's weights that nothing has measured only keep the stage warm.
    is_stopgap = holder and offered and Tag.RANKING in holder.tags and not holder.evidence.score
    if holder and holder.number != challenger.number and not is_stopgap:
        held = holder.evidence.score
        if (moves := challenger.evidence.is_ahead_of(holder.evidence)) is None:
            if not (held and offered) or held.why_incomparable(offered):
                return Offer(_why_incomparable(stage, holder, challenger))
            if awaits_playoff and holder.evidence.measurements:
                return outcome
            moves = offered.beats(held)
            if held.ranking != offered.ranking:
                beaten = f"{_stays(stage, holder)}, whose score of {held.value:g} this sweep has "
                scores = f"its {held.value:g} against the sweep's best, {offered.value:g}"
                outcome = Offer(None if moves else f"{beaten}not beaten so far.", holder, scores)
                if moves and awaits_playoff:
                    number = str(holder.number)
                    client.set_model_version_tag(
                        holder.name, number, _DISPLACED_TAG, offered.ranking
                    )
        if not moves:
            return outcome
    _take(client, alias_for(stage), challenger, offered, holder)
    return outcome


def displaced_by(client: "MlflowClient", name: str, ranking: str) -> Version | None:
    """The other sweep's version that lost its stage to one of this sweep's provisional scores."""
    return next(reversed(search_versions(client, name, (_DISPLACED_TAG, ranking))), None)


def _take(
    client: "MlflowClient", alias: str, best: Version, score: Score | None, holder: Version | None
) -> None:
    # A person's move overrules the offers before it, and so does one on better evidence.
    is_measured = best.evidence.measurements or (holder and holder.evidence.measurements)
    last = moves_of([holder] if holder else [], alias)[-1:]
    overruling = [move.time_ms for move in last if move.action != "sweep" or is_measured]
    since = max([int(1000 * time.time()) - _RACE_MS, *overruling])
    moved = {holder.number} if holder else set()
    while True:
        move_alias(client, alias, best, holder, "sweep")
        moved.add(best.number)
        # We may have overwritten another sweep's better move, which then gets it back.
        if not (score and (better := _better_offer(client, alias, best, score, since))):
            break
        holder, best, score = best, better, better.tagged_score
    follow_alias(client, best.name, alias, moved, "None")


def _better_offer(
    client: "MlflowClient", alias: str, ours: Version, score: Score, since: int
) -> Version | None:
    offers = newest_with_tag(client, ours.name, offer_tag(alias))
    scores = [each.tagged_score for each in offers if each.tagged_score]
    # A sweep's scores against earlier opponents are out. Counting them could go round in a circle.
    eras = {each.ranking: each.era for each in sorted([*scores, score], key=lambda s: s.era)}
    rivals = [
        (version, version.tagged_score.merit)
        for version in offers
        if version.tagged_score
        and version.tagged_score.era == eras[version.tagged_score.ranking]
        and version.tagged_score.beats(score)
        and not ours.evidence.is_ahead_of(version.evidence)
        and any(m.action == "sweep" and m.time_ms > since for m in moves_of([version], alias))
    ]
    return next((version for version, _ in top_k(rivals, 1, lambda pair: pair[1])), None)


def _stays(stage: str, holder: Version) -> str:
    return f"{stage} of {holder.name!r} stays with version {holder.number}"


def _why_incomparable(stage: str, holder: Version, challenger: Version) -> str:
    held, offered = holder.evidence.score, challenger.evidence.score
    move = f"rl-tracking promote {shlex.quote(holder.name)} {stage} --version {challenger.number}"
    fix = f"Use another model_name, or move the stage with `{move}`."
    if held is None or offered is None:
        reason: str | None = f"version {(challenger if held else holder).number} has no score"
    else:
        reason = held.why_incomparable(offered)
        task, otherwise = held.objective.task, replace(held.objective, task=None)
        if task and not otherwise.why_incomparable(offered.objective):
            fix += f" If both are the same problem, train with task={task.name!r}."
    return (
        f"{_stays(stage, holder)}: its score cannot be compared with this sweep's, because "
        f"{reason}. {fix}"
    )
