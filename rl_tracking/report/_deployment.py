"""Which version to deploy, what it will score, and why the winning configuration may lack it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rl_tracking.registry import Version, best_first, read_versions
from rl_tracking.report.data._studies import Study
from rl_tracking.report.data._trials import Trial
from rl_tracking.scores import MATCH_SCORE, MET, PLAYOFF, RATING, Measurement, direction
from rl_tracking.store import Client, models_of_runs
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.student import what_is_unseen
from rl_tracking.utils.text import counted, cut_in_the_middle, number_text, shell_command

_LONGEST_CAUSE = 200
_MOST_OTHER_STAGES = 3


@dataclass(frozen=True)
class Model:
    """A registered model that some trials have versions in."""

    name: str
    versions: list[Version]  # All of them, best first
    ours: list[Version]  # Those of the trials


@dataclass(frozen=True)
class Deployment:
    """The answer for one model."""

    version: Version | None  # None if none is fit
    answer: str
    details: str


def read_models(client: Client, trials: Sequence[Trial]) -> list[Model]:
    run_ids = {trial.run_id for trial in trials}
    models = []
    for name in sorted(models_of_runs(client, sorted(run_ids))):
        versions = read_versions(client, name)
        ours = best_first(version for version in versions if version.run_id in run_ids)
        models.append(Model(name, best_first(versions), ours))
    return [model for model in models if model.ours]


def stages_of(version: Version) -> str:
    held = version.aliases or [version.stage or "Archived"]
    names = (name.capitalize() if name in ("staging", "production") else name for name in held)
    return ", ".join(name for name in names if name.lower() != "archived")


def loading_line(version: Version, uris: Mapping[str, str]) -> str:
    """It names the version, since a stage moves on. Its card knows whether it can act."""
    store = "".join(f", {name}={uri!r}" for name, uri in uris.items())
    if "rl_tracking.load_checkpoint(" in version.description:
        return f"checkpoint = rl_tracking.load_checkpoint({version.uri!r}{store})"
    return f"policy = rl_tracking.load_model({version.uri!r}{store})"


def deployment(model: Model, trials: Sequence[Trial], studies: Sequence[Study]) -> Deployment:
    """The best version that holds a stage on the trials' task, or else the best of the trials."""
    ours = model.ours[0]
    objective = ours.evidence.objective
    rivals = [
        each
        for each in model.versions
        if each in model.ours or not objective.why_incomparable(each.evidence.objective)
    ]
    holders = [each for each in rivals if stages_of(each)]
    allowed = [each for each in (*holders, *model.ours) if _meets_its_limits(each)]
    if not allowed:
        fitness = ours.evidence.under_limits
        unmet = f": {fitness.unmet_text}" if fitness and fitness.verdict != MET else "."
        answer = f"Deploy nothing of {model.name}: no version is shown to meet the limits."
        return Deployment(None, answer, f"The closest is version {ours.number}{unmet}")
    version = allowed[0]
    stages = f"which holds {stages_of(version)}" if stages_of(version) else "which has no stage yet"
    answer = f"Deploy version {version.number} of {model.name}, {stages}."
    trial = next((each for each in trials if each.run_id == version.run_id), None)
    details = [
        *_how_sure(version),
        *(_origin(version, trial, studies) if trial else [_from_elsewhere(ours)]),
        *_other_versions(version, rivals),
    ]
    return Deployment(version, f"{answer} {_expected(version)}", " ".join(details))


def _meets_its_limits(version: Version) -> bool:
    fitness = version.evidence.under_limits
    return fitness.verdict == MET if fitness else version.evidence.meets_its_limits


def _expected(version: Version) -> str:
    score = version.evidence.headline
    if score is None:
        return "It has no score."
    if not version.evidence.placed:
        return f"It scored {number_text(score.value, ',')} in training."
    if score.objective.metric in (MATCH_SCORE, RATING):
        return f"Its {score.objective.metric} among its rivals is {score.mean}."
    low, high = (number_text(end, ",") for end in (score.mean.ci_low, score.mean.ci_high))
    interval = f" (95% interval: {low} to {high})" if score.mean.interval_text else ""
    return f"Expect a score of {number_text(score.value, ',')}{interval}."


def _how_sure(version: Version) -> Iterator[str]:
    evidence, score = version.evidence, version.evidence.headline
    if score is None:
        return
    objective = score.objective
    where = f" on {evidence.other_env}" if evidence.other_env else ""
    against = f" against {objective.opponents}" if objective.opponents else ""
    better = "" if direction(objective.mode) == "higher" else " Lower is better."
    what = f"{objective.metric or 'its metric'}{where}{against}"
    yield f"It was scored by {what}, over {score.sample}.{better}"
    if not evidence.placed:
        command = shell_command("evaluate", version.uri)
        yield f"It has not played since, so luck may have a part in that. `{command}` measures it."
        return
    if score.is_constant:
        yield f"All scored the same, which {what_is_unseen(score.episodes or 0)}."
    yield from _about_its_playoff(score)
    if evidence.trained and objective.metric not in (MATCH_SCORE, RATING):
        trained = evidence.trained
        yield f"In training it had {number_text(trained.value, ',')}, over {trained.sample}."
    if evidence.judged and evidence.judged.fitness:
        if evidence.judged is not score:
            yield f"In its latest check it scored {evidence.judged}."
        yield from evidence.judged.fitness.sentences()


def _about_its_playoff(score: Measurement) -> Iterator[str]:
    contest = score.contest
    if not (contest and score.source == PLAYOFF and contest.place == 1):
        return
    won = "It won the playoff of the best checkpoints"
    if contest.ties:
        yield f"{won}, which could not rule out {counted(contest.ties, 'other')}."
    else:
        yield f"{won}."
    if contest.is_fresh is False:
        yield "No time was left to measure it on unused seeds, so its score may be partly luck."


def _from_elsewhere(ours: Version) -> str:
    score = ours.evidence.headline_text
    return f"It is not from these trials, whose best is version {ours.number}, with {score}."


def _origin(version: Version, trial: Trial, studies: Sequence[Study]) -> Iterator[str]:
    iteration = version.tags.get("training_iteration")
    yield f"It is from the run {trial.name}" + (
        f", at iteration {iteration}." if iteration else "."
    )
    if trial.status == "FAILED":
        cause = cut_in_the_middle(masked(trial.cause), _LONGEST_CAUSE).rstrip(".")
        yield "That run crashed later" + (f" ({cause})." if cause else ".")
    study = next((each for each in studies if trial in each.scored), None)
    if study is None or trial in study.ranked[0].trials:
        return
    step = study.step_text(study.step)
    own = next(each for each in study.configurations if trial in each.trials)
    if own.label == study.ranked[0].label:
        yield f"It did not reach {step}, so it has no part in its configuration's score."
    elif any(own is each for each in study.ranked):
        yield (
            f"Its configuration is not the winner, {study.ranked[0].label}: a version is one "
            f"checkpoint of one seed, while configurations count by their seeds' mean at {step}."
        )
    else:
        yield (
            f"It did not reach {step}, where the configurations are compared, so the winner "
            f"is another: {study.ranked[0].label}."
        )


def _other_versions(version: Version, rivals: Sequence[Version]) -> Iterator[str]:
    holders = [each for each in rivals if stages_of(each) and each != version]
    for each in holders[:_MOST_OTHER_STAGES]:
        how = "with" if _meets_its_limits(each) else "not shown to meet its limits, with"
        yield f"{stages_of(each)} is version {each.number}, {how} {each.evidence.headline_text}."
    best = next(filter(_meets_its_limits, rivals))
    if best != version and not stages_of(best):
        score = best.evidence.headline_text
        yield f"Version {best.number} ranks higher, with {score}, but holds no stage."
