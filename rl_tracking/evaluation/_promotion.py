"""`promote`: moving a stage, on the caller's word or on evidence. Only the latter imports Ray."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import StrictBool

from rl_tracking.errors import ArgumentError, RLTrackingError
from rl_tracking.evaluation._options import EvaluationOptions, GateTerms
from rl_tracking.registry import (
    alias_for,
    holder_of,
    move_stage,
    named_version,
    read_versions,
    sole_best,
)
from rl_tracking.scores import actions_word, direction
from rl_tracking.store import connect
from rl_tracking.utils.student import what_is_unseen
from rl_tracking.utils.text import printable, printable_line
from rl_tracking.utils.validation import checked

_Matches = Annotated[StrictBool | None, "give True, False, or None to decide by the game"]


@dataclass(frozen=True)
class Promotion:
    """What `promote` did. It is true if `version` now holds the stage."""

    name: str
    stage: str
    version: int
    previous: int | None
    verdict: str  # "promoted", "unchanged", "not distinguishable" or "worse"
    evidence: Mapping[str, Any] | None = None

    def __bool__(self) -> bool:
        return self.verdict in ("promoted", "unchanged")

    def __str__(self) -> str:
        return printable(self._text())

    def _text(self) -> str:
        version = f"Version {self.version} of {printable_line(self.name)}"
        if self.verdict == "unchanged":
            return f"{version} already holds {self.stage}."
        if self.verdict == "promoted":
            before = f" (it was version {self.previous})" if self.previous else ""
            outcome = f"{version} now holds {self.stage}{before}."
        else:
            relation = "worse than" if self.verdict == "worse" else "not distinguishable from"
            outcome = f"{version} is {relation} version {self.previous}, which keeps {self.stage}."
        if not self.evidence or "advantage" not in self.evidence:
            return outcome
        evidence = self.evidence
        if "wins" in evidence:
            return f"{outcome}\n{_about_the_match(evidence)}"
        against = f" against {evidence['opponent']}" if "opponent" in evidence else ""
        numbers = (
            "On {episodes} {sample}, with {actions} actions: {challenger_mean:.4g} against "
            "{holder_mean:.4g}, in {metric}{against} ({better} is better). "
            "Advantage {advantage:.4g}, {percent:g}% interval [{advantage_low:.4g}, "
            "{advantage_high:.4g}]; the margin to clear is {margin:g}."
        ).format(
            **evidence,
            actions=actions_word(sampled=not evidence["deterministic"]),
            against=against,
            sample="fresh seeds" if evidence.get("paired", True) else "unpaired episodes",
            percent=100 * evidence["confidence"],
            better=direction(evidence["mode"]),
        )
        if evidence.get("seeds_had_no_effect"):
            limit = (
                "The seeds had no effect: each version played one and the same episode every "
                "time, so their number adds no certainty."
            )
        elif "bounds" not in evidence:
            unseen = what_is_unseen(evidence["episodes"], evidence["confidence"])
            limit = f"This {unseen}, however costly. bounds=(low, high) (--bounds) allows for that."
        else:
            limit = "The interval allows for any score from {:g} to {:g}, however rare.".format(
                *evidence["bounds"]
            )
            if evidence["advantage_low"] <= evidence["margin"] <= evidence["advantage_high"]:
                limit += " More episodes may decide."
        return f"{outcome}\n{numbers}\n{limit}"


def _about_the_match(evidence: Mapping[str, Any]) -> str:
    text = (
        "In {episodes} games against the holder, from both seats and with {actions} actions, it "
        "won {wins}, drew {draws} and lost {losses}; {distinct_games} games were distinct. "
        "Advantage {advantage:.3g} in wins less losses per game, {percent:g}% interval "
        "[{advantage_low:.3g}, {advantage_high:.3g}]; the margin to clear is {margin:g}."
    ).format(
        **evidence,
        actions=actions_word(sampled=not evidence["deterministic"]),
        percent=100 * evidence["confidence"],
    )
    moves = evidence["opening_moves"]
    return f"{text}\nEach pair of games began with {moves} random move(s)." if moves else text


def promote(
    name: str,
    stage: str,
    *,
    version: int | str | None = None,
    gate: bool | None = None,
    margin: float | None = None,
    episodes: int | None = None,
    confidence: float | None = None,
    seed: int | None = None,
    bounds: tuple[float, float] | None = None,
    matches: bool | None = None,
    env: Any = None,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
    **options: Any,
) -> Promotion:
    """Move `stage` to `version`, by default the one with the best score, and record the move.

    If some scores cannot be compared, none is the best: an error lists their groups.

    With `gate=True`, or any of the keywords after it, the version and the stage's holder first
    play the same fresh seeds, and are measured by the version's own metric and mode. The stage
    moves only if the whole interval of the version's advantage lies above `margin`.

    Args:
        name: The registered model.
        stage: Such as "Staging" or "Production".
        version: A number, or the stage that it holds, such as "Staging".
        gate: Whether the move needs evidence.
        margin: By how much the challenger must be better. Default: 0.
        episodes: How many each of the two plays. Default: 100.
        confidence: Of the two-sided interval. Default: 0.95, which lets through about 2.5% of
            challengers that are no better.
        seed: Repeats the seeds of an earlier gate. Default: new ones.
        bounds: The lowest and the highest score that an episode can have. The gate then uses a
            betting test, which holds under rare, costly failures, and stops once it has a verdict.
        matches: Whether the two play each other. Default: yes in a competitive game of two
            sides. `episodes` then counts games, and the advantage is wins less losses per game.
        env: As for `evaluate_checkpoints`.
        tracking_uri: The MLflow store.
        registry_uri: The registry, if it is elsewhere.
        **options: The other keywords of `evaluate_checkpoints`.
    """
    alias = alias_for(stage)
    EvaluationOptions.of(**options | {"metric": None})  # The version may bring that metric.
    given = {
        "margin": margin,
        "episodes": episodes,
        "confidence": confidence,
        "seed": seed,
        "bounds": bounds,
    }
    how = {"env": env, "matches": checked("matches", matches, _Matches)}
    asked = [key for key, value in {**given, **how, **options}.items() if value is not None]
    if gate is False and asked:
        raise ArgumentError(f"{asked[0]} belongs to the gate; leave it out, or pass gate=True.")
    terms = GateTerms.of(**given)

    client = connect(tracking_uri, registry_uri)
    if version is None:
        challenger = sole_best(read_versions(client, name), name)
    else:
        challenger = named_version(client, name, version)
    holder = holder_of(client, name, alias)
    previous = holder.number if holder else None
    verdict, evidence = "unchanged" if previous == challenger.number else "promoted", None
    if (gate or asked) and verdict != "unchanged":
        from rl_tracking.evaluation._gate import hold_gate

        players = [challenger, holder] if holder else [challenger]
        verdict, evidence = hold_gate(client, players, env, options, matches, terms)
        now = holder_of(client, name, alias)
        if (now.number if now else None) != previous:
            raise RLTrackingError(
                f"{stage} of {name!r} changed hands while the episodes were played, so nothing "
                "moved. Promote again to play against its new holder."
            )
    promotion = Promotion(name, alias, challenger.number, previous, verdict, evidence)
    if promotion:
        move = move_stage(client, name, alias, challenger.number, evidence=evidence)
        return replace(promotion, version=move.version)
    return promotion
