"""Offering a sweep's best its stage, and telling the user how that was decided."""

from dataclasses import replace

from rl_tracking.delivery.sender._lane import Delivery
from rl_tracking.errors import RLTrackingError
from rl_tracking.registry import Offer, Version, offer_stage
from rl_tracking.scores import Basis, Tag, unchecked_limits, why_not_alike
from rl_tracking.store import RejectedError, UnavailableError
from rl_tracking.utils.text import listed, shell_command


def offer(
    delivery: Delivery,
    stage: str,
    best: Version,
    *,
    may_challenge: bool = False,
    sweeps_best: float | None = None,
) -> bool:
    """Offer the stage as `offer_stage` does, and say whether it moved."""
    try:
        outcome = offer_stage(
            delivery.store.client, stage, best, may_challenge=may_challenge, sweeps_best=sweeps_best
        )
    except (RejectedError, UnavailableError) as error:
        raise RLTrackingError(
            f"it is registered as {best.uri}, but {stage} could not be moved to it: {error}"
        ) from error
    if line := _explanation(outcome, stage, best, sweeps_best):
        delivery.notices.warn(line, f"challenge {best.name}")
    return outcome.moved


def _explanation(
    outcome: Offer, stage: str, best: Version, sweeps_best: float | None
) -> str | None:
    """A line for a challenge that the two did not play out, unless the outcome is no surprise."""
    holder, ours = outcome.rival, best.evidence
    if holder is None or outcome.basis is Basis.CONTEST:
        return None
    stays = f"{stage} of {holder.name!r} stays with version {holder.number}"
    if outcome.basis is None and (limits := unchecked_limits(ours, holder.evidence)):
        move = shell_command("promote", holder.name, stage, "--version", str(best.number))
        return (
            f"{stays}, which meets limits that this sweep was not held to: {listed(limits)}. Train "
            f"with require=, or move the stage with `{move}`, and add --terms to check them."
        )
    if outcome.basis is None:
        return f"{stays}: {_why_incomparable(stage, holder, best)}"
    flags = "--episodes", "100", "--publish", "--promote", stage
    fix = f"To have them play, run: {shell_command('evaluate', holder.uri, best.uri, *flags)}"
    fix += " (and add your scenarios and limits with --terms FILE)" if ours.judged else ""
    if outcome.basis is Basis.MEASUREMENTS:
        if outcome.moved:
            return None
        theirs = f"is confirmed at {holder.evidence.headline_text}"
        own = f"has {ours.headline_text}" if ours.placed else "has only a score from training"
        reason = why_not_alike(ours, holder.evidence)
        because = f", since {reason}" if reason else ""
        return (
            f"{stays}, which {theirs}. This sweep's best, version {best.number}, {own}, which "
            f"does not show it to be better{because}. {fix}"
        )
    if not (ours.placed or ours.is_provisional):  # No playoff was asked for.
        beaten = f"{stays}, whose score of {holder.score:g} this sweep has not beaten."
        return None if outcome.moved else beaten
    own_score = best.score if sweeps_best is None else sweeps_best
    own = "which has none" if own_score is None else f"{own_score:g}"
    return (
        f"Version {holder.number} of {holder.name!r} held {stage}, and met this sweep's "
        f"checkpoints in no playoff, so training scores decide (its {holder.score:g} against the "
        f"sweep's best, {own}): the stage is with version "
        f"{(best if outcome.moved else holder).number}. {fix}"
    )


def _why_incomparable(stage: str, holder: Version, best: Version) -> str:
    held, offered = holder.evidence.objective, best.evidence.objective
    move = shell_command("promote", holder.name, stage, "--version", str(best.number))
    fix = f"Use another model_name, or move the stage with `{move}`."
    envs = holder.tags.get(Tag.ENV), best.tags.get(Tag.ENV)
    if all(envs) and envs[0] != envs[1]:  # Whoever loads the stage expects the holder's env.
        fix = "Give each env its own model_name."
    if unscored := [each for each in (holder, best) if each.evidence.headline is None]:
        reason: str | None = f"version {unscored[0].number} has no score"
    else:
        reason = held.why_incomparable(offered)
        if held.task and not replace(held, task=None).why_incomparable(offered):
            fix += f" If both are the same problem, train with task={held.task.name!r}."
    return f"its score cannot be compared with this sweep's, because {reason}. {fix}"
