"""`promote`: moving a stage, on the caller's word or on evidence. Only the latter imports Ray."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import StrictBool

from rl_tracking.errors import ArgumentError, RLTrackingError
from rl_tracking.evaluation._options import FITNESS, EvaluationOptions, GateTerms
from rl_tracking.registry import (
    Version,
    add_measurements,
    alias_for,
    holder_of,
    move_stage,
    named_version,
    read_versions,
    sole_best,
    update_card,
)
from rl_tracking.scores import MET, Fitness, Mean, Measurement, actions_word, direction
from rl_tracking.store import Client, StoreError, connect
from rl_tracking.utils.notices import warn
from rl_tracking.utils.student import what_is_unseen
from rl_tracking.utils.text import printable, printable_line
from rl_tracking.utils.validation import checked

_Matches = Annotated[StrictBool | None, "give True, False, or None to decide by the game"]
_RELATIONS = {"worse": "worse than", "not distinguishable": "not distinguishable from"}
_SHORTFALLS = {
    "limit broken": "it breaks a limit",
    "limit undecided": "these episodes do not show that it meets a limit",
    "baseline not beaten": "it is not shown to beat a baseline",
}
_TABLES = ("scenarios", "scenario_configs", "limits", "baselines")
_LONGEST_EVIDENCE = 4000  # A move is one tag.


@dataclass(frozen=True)
class Promotion:
    """What `promote` did. It is true if `version` now holds the stage, or in a dry run would."""

    name: str
    stage: str
    version: int
    previous: int | None
    # "promoted", "unchanged", "not distinguishable", "worse", "limit broken", "limit undecided"
    # or "baseline not beaten"
    verdict: str
    evidence: Mapping[str, Any] | None = None
    dry_run: bool = False

    def __bool__(self) -> bool:
        return self.verdict in ("promoted", "unchanged")

    def __str__(self) -> str:
        evidence, lines = self.evidence or {}, [self._outcome()]
        if "advantage" in evidence:
            is_match = "wins" in evidence
            lines.append(
                _about_the_match(evidence, self.previous)
                if is_match
                else _about_the_scores(evidence)
            )
        if "holder_breaks" in evidence:
            lines.append(f"Version {self.previous} breaks a limit: {evidence['holder_breaks']}")
        if fitness := Fitness.from_record(evidence):
            lines += _about_fitness(fitness, evidence, self.version)
        return printable("\n".join(lines))

    def _outcome(self) -> str:
        version = f"Version {self.version} of {printable_line(self.name)}"
        if self.verdict == "unchanged":
            return f"{version} already holds {self.stage}."
        if self and self.dry_run:
            holder = f" from version {self.previous}" if self.previous else ""
            return f"{version} would take {self.stage}{holder}. This dry run moved nothing."
        if self:
            before = f" (it was version {self.previous})" if self.previous else ""
            return f"{version} now holds {self.stage}{before}."
        relation = _RELATIONS.get(self.verdict)
        if relation:
            return f"{version} is {relation} version {self.previous}, which keeps {self.stage}."
        holds = "It still holds" if self.previous == self.version else "It does not get"
        reason = _SHORTFALLS.get(self.verdict, self.verdict)
        return f"{version} does not pass the gate: {reason}. {holds} {self.stage}."


def _about_fitness(fitness: Fitness, evidence: Mapping[str, Any], version: int) -> list[str]:
    from rl_tracking.evaluation.tables._table import as_text

    score = Mean(*(evidence[f"challenger_{name}"] for name in ("mean", "low", "high")))
    header, rows = fitness.table(evidence["metric"], score)
    table = as_text((header, rows, list(fitness.sentences())))
    return [f"\nVersion {version}, on {evidence['episodes']} seeds:", table]


def _about_the_scores(evidence: Mapping[str, Any]) -> str:
    against = f" against {evidence['opponent']}" if "opponent" in evidence else ""
    where = f", by the {evidence['aggregate']} of the scenarios" if "aggregate" in evidence else ""
    numbers = (
        "On {episodes} {sample}, with {actions} actions: {challenger_mean:.4g} against "
        "{holder_mean:.4g}, in {metric}{against}{where} ({better} is better). "
        "Advantage {advantage:.4g}, {percent:g}% interval [{advantage_low:.4g}, "
        "{advantage_high:.4g}]; the margin to clear is {margin:g}."
    ).format(
        **evidence,
        actions=actions_word(sampled=not evidence["deterministic"]),
        against=against,
        where=where,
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
        limit = (
            f"This {unseen}, however costly. To allow for that, give an episode's lowest and "
            "highest possible score as bounds=(low, high) (--bounds)."
        )
    else:
        limit = "The interval allows for any score from {:g} to {:g}, however rare.".format(
            *evidence["bounds"]
        )
        if evidence["advantage_low"] <= evidence["margin"] <= evidence["advantage_high"]:
            limit += " More episodes may decide."
    return f"{numbers}\n{limit}"


def _about_the_match(evidence: Mapping[str, Any], holder: int | None) -> str:
    text = (
        "In {episodes} games against version {rival}, from both seats and with {actions} actions, "
        "it won {wins}, drew {draws} and lost {losses}; {distinct_games} games were distinct. "
        "Advantage {advantage:.3g} in wins less losses per game, {percent:g}% interval "
        "[{advantage_low:.3g}, {advantage_high:.3g}]; the margin to clear is {margin:g}."
    ).format(
        **evidence,
        rival=holder,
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
    dry_run: bool = False,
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
    moves only if the whole interval of the version's advantage lies above `margin`. It must
    also meet any limits in `require`, and beat all `baselines`. A holder that breaks a limit need
    not be beaten.

    Args:
        name: The registered model.
        stage: Such as "Staging" or "Production".
        version: A number, or the stage that it holds, such as "Staging".
        gate: Whether the move needs evidence.
        dry_run: Hold the gate and give its verdict, but write nothing.
        margin: By how much the challenger must be better. Default: 0.
        episodes: How many each of the two plays. Default: 100; with `require`, at least 200.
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
    checked("dry_run", dry_run, Annotated[StrictBool, "give True or False"])

    client = connect(tracking_uri, registry_uri)
    if version is None:
        challenger = sole_best(read_versions(client, name), name)
    else:
        challenger = named_version(client, name, version)
    holder = holder_of(client, name, alias)
    previous = holder.number if holder else None
    is_held = previous == challenger.number
    players = [challenger, holder] if holder and not is_held else [challenger]
    verdict, evidence, kept = "unchanged" if is_held else "promoted", None, list[Measurement]()
    # A holder has nobody to beat, but may no longer be fit.
    has_a_gate = any(map(options.get, FITNESS)) if is_held else gate or asked
    if has_a_gate or (dry_run and gate is None and not is_held):
        from rl_tracking.evaluation._gate import hold_gate

        store = {"tracking_uri": tracking_uri, "registry_uri": registry_uri}  # For a baseline's URI
        result = hold_gate(client, players, env, options | store, matches, terms)
        verdict = verdict if result.verdict == "promoted" else result.verdict
        evidence, kept, now = result.evidence, list(result.kept), holder_of(client, name, alias)
        if (now.number if now else None) != previous:
            raise RLTrackingError(
                f"{stage} of {name!r} changed hands while the episodes were played, so version "
                f"{challenger.number} did not get it. Promote again to play against the version "
                "that has it now."
            )
    known = challenger.evidence.under_limits
    if known and known.verdict != MET and not options.get("require"):
        warn(f"{challenger.uri} was not shown to meet its limits: {known.unmet_text}")
    promotion = Promotion(name, alias, challenger.number, previous, verdict, evidence, dry_run)
    if dry_run:
        return promotion
    _keep(client, players, kept)
    if promotion:
        move = move_stage(client, name, alias, challenger.number, evidence=_for_a_move(evidence))
        return replace(promotion, version=move.version)
    return promotion


def _keep(client: Client, versions: Sequence[Version], measured: Sequence[Measurement]) -> None:
    """Have each version keep how fit it was, whatever the verdict. That ranks none of them."""
    for version, played in zip(versions, measured, strict=False):
        assert played.contest
        own = played.placed(played.contest, version.evidence.objective.task)
        try:
            update_card(client, add_measurements(client, version, [own], ends_wait=False))
        except StoreError as error:
            warn(f"{version.uri} does not show the gate's result: {error}")


def _for_a_move(evidence: dict[str, Any] | None) -> dict[str, Any] | None:
    """The evidence without tables that have no room. The version keeps those anyway."""
    if evidence is None or len(json.dumps(evidence)) <= _LONGEST_EVIDENCE:
        return evidence
    return {name: value for name, value in evidence.items() if name not in _TABLES}
