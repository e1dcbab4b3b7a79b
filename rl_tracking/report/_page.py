"""An experiment as one HTML page that needs no other file, no script and no network."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import Any

import jinja2

from rl_tracking import __version__
from rl_tracking.health import findings_from
from rl_tracking.registry import Version
from rl_tracking.report import _tables as tables
from rl_tracking.report._deployment import Model, deployment, loading_line, read_models
from rl_tracking.report._verdict import caveats, opening, rerun_command, verdict
from rl_tracking.report.data._artifacts import published_ratings, read_distributions
from rl_tracking.report.data._findings import read_findings
from rl_tracking.report.data._settings import numbered
from rl_tracking.report.data._studies import Study, read_studies
from rl_tracking.report.data._suites import Suite, suite_of
from rl_tracking.report.data._trials import Trial, find_experiment, read_with_reruns
from rl_tracking.report.plots import _details as details
from rl_tracking.report.plots import _pictures
from rl_tracking.report.plots._canvas import Chart, chart
from rl_tracking.scores import Measurement, direction
from rl_tracking.store import Client, StoreError
from rl_tracking.utils.text import counted

# An experiment over a whole suite of envs gets curves and a ranking for each, and no more.
_MOST_DETAILED_STUDIES = 6
_MOST_RESULTS_EXAMINED = 2000
_UNREADABLE = (OSError, ImportError, StoreError)
_ReadModels = Callable[[], list[Model]]


@dataclass
class Answer:
    """What the page opens with."""

    sentence: str
    details: str = ""
    code: str = ""


@dataclass
class Section:
    """One part of the page."""

    title: str
    note: str
    charts: list[Chart] = field(default_factory=list)
    table: tables.Table | None = None


@dataclass
class Part:
    """The sections of one study, or those about all trials. Only several studies get headings."""

    heading: str
    sections: list[Section]
    verdict: str = ""
    caveats: str = ""


def render_page(
    client: Client,
    experiment_name: str,
    *,
    sweep: str | None = None,
    metric: str | None = None,
    mode: str | None = None,
    uris: Mapping[str, str] | None = None,
) -> str:
    """The HTML report of an experiment, or of one `sweep` in it. A loading line names `uris`."""
    experiment = find_experiment(client, experiment_name)
    trials = read_with_reruns(client, experiment, sweep)
    studies = [study for study in read_studies(client, trials, metric, mode) if study.ranked]
    detailed = len(studies) <= _MOST_DETAILED_STUDIES
    parts = [
        Part(
            heading, list(_study_sections(client, study, detailed)), verdict(study), caveats(study)
        )
        for heading, study in zip(_headings(studies), studies, strict=True)
    ]
    # Read inside the sections, so that each can say if the registry cannot be read.
    models = cache(lambda: read_models(client, trials))
    if suite := suite_of(studies):
        parts.insert(0, Part("All envs", [_suite_section(suite)]))
    winner = Answer(*opening(trials, studies, suite))
    if command := rerun_command(studies, sweep or experiment.name):
        winner.details += " To settle that on new seeds, run:"
        winner.code = command
    closing = [
        *_fitness_sections(models),
        *_checkpoint_sections(models, trials),
        *_rating_sections(client, experiment, models),
        *_finding_sections(client, trials),
        *_failure_sections(trials),
    ]
    if closing:
        parts.append(Part("All trials" if len(studies) > 1 else "", closing))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return environment.from_string(source).render(
        title=f"{experiment.name}: {sweep}" if sweep else experiment.name,
        facts=_facts(trials, studies),
        deployments=_deployments(models, trials, studies, uris or {}),
        winner=winner,
        parts=parts,
        made=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        version=__version__,
    )


def _headings(studies: Sequence[Study]) -> list[str]:
    if len(studies) == 1:
        return [""]
    plain = [f"{study.task or 'Trials'}: {study.metric}" for study in studies]
    return numbered(
        [
            f"{text} ({direction(study.mode)} is better, by {study.step_unit})"
            if plain.count(text) > 1
            else text
            for text, study in zip(plain, studies, strict=True)
        ]
    )


def _facts(trials: Sequence[Trial], studies: Sequence[Study]) -> list[str]:
    statuses = Counter(trial.status.lower() for trial in trials if trial.status != "FINISHED")
    facts = [counted(len(trials), "trial")]
    if studies:
        count = sum(len(study.ranked) + len(study.left_behind) for study in studies)
        facts.append(counted(count, "configuration"))
    facts += [f"{count:,} {status}" for status, count in sorted(statuses.items())]
    unscored = len(trials) - sum(len(study.scored) for study in studies)
    if unscored:
        facts.append(f"{unscored:,} without a score")
    return facts


def _curves_note(study: Study) -> str:
    seeds = [len(each.finals) for each in study.configurations[: _pictures.MOST_CURVES]]
    notes = ["A thick line is the mean over seeds." if max(seeds) > 1 else "Each line is one seed."]
    if any(1 < count <= _pictures.FEW_SEEDS for count in seeds):
        notes.append("The thin lines in its colour are the seeds.")
    if max(seeds) > _pictures.FEW_SEEDS:
        notes.append("A band is the mean's 95% interval.")
    return " ".join(notes)


def _ranking_note(study: Study) -> str:
    note = (
        f"Compared at {study.step_text(study.step)}, by the mean of the last tenth of each seed's "
        f"scores up to there. {direction(study.mode).capitalize()} is better."
    )
    if study.is_rerun:
        note += " A rerun counts with its new seeds alone, since luck helped to pick the first."
    if len(study.contenders) == 1:
        return note
    seeds = [len(each.finals) for each in study.contenders]
    if seeds[0] > 1 and max(seeds[1:]) > 1:
        note += (
            " “≈ best” cannot be told from the best. If all were equal, at most 5% of sweeps would "
            "call any “worse”, and p allows for that."
        )
    return note + (" One seed cannot be tested." if min(seeds) == 1 else "")


def _suite_section(suite: Suite) -> Section:
    note = (
        "IQM is the interquartile mean of all seeds' normalised scores. The probability of "
        "improvement is that a seed of the best configuration beats one of this, on a random env. "
        "The intervals are from a stratified bootstrap."
    )
    if len(suite.recipes) < max(len(study.ranked) for study in suite.studies):
        what = "were rerun" if suite.is_rerun else "got far enough"
        note += f" Only configurations that {what} on all {len(suite.studies)} envs are here."
    return Section("Over all envs", note, table=tables.over_envs(suite))


def _panels(groups: details.Groups, unit: str) -> list[Chart]:
    shown = list(groups.items())[: _pictures.MOST_PANELS]
    return [
        chart(_pictures.named_curves(dict([group]), unit), wide=len(shown) == 1) for group in shown
    ]


def _study_sections(client: Client, study: Study, detailed: bool) -> Iterator[Section]:
    curves = chart(_pictures.score_curves(study), wide=True)
    yield Section("Learning curves", _curves_note(study), [curves])
    yield Section("Configurations", _ranking_note(study), table=tables.ranking(study))
    if study.shorter:
        note = (
            f"These did not reach {study.step_text(study.step)}, so they are not ranked. Each has "
            "its score at its own last step, beside what the best configuration had then."
        )
        yield Section("Shorter trials", note, table=tables.shorter(study))
    if not detailed:
        return
    if study.varied:
        yield _params_section(study)
    of_best, unit = f"Of the best configuration, {study.ranked[0].label}.", study.step_unit
    if groups := details.agent_curves(client, study):
        yield Section("Agents", of_best, _panels(groups, unit))
    yield from _action_sections(client, study.ranked[0].trials[0])
    if groups := details.reward_curves(client, study):
        note = f"{of_best} The learner saw the shaped reward; episode returns are raw."
        yield Section("Raw and shaped reward", note, _panels(groups, unit))
    drawn = details.ancestry(study)
    if drawn:
        picture, stretches = drawn
        mutated = _panels(details.mutated_params(client, study), unit)
        yield Section(
            "PBT ancestry",
            "An arrow leads from a donor to the trial that copied it. The table follows the best "
            "trial's weights.",
            [chart(picture, wide=True, tall=True), *mutated],
            tables.lineage(stretches),
        )


def _params_section(study: Study) -> Section:
    note = _pictures.about_dots(study)
    if details.population_of(study):
        note += " Under PBT, these are the values that the trials began with."
    names = study.varied[: _pictures.MOST_PANELS]
    if len(names) < len(study.varied):
        note += f" The first {len(names)} of {len(study.varied)} params are shown."
    charts = [chart(_pictures.score_against_params(study, [name]), name) for name in names]
    return Section("Score against hyperparameters", note, charts)


def _unreadable(error: Exception) -> str:
    """A note for a section that failed. A reader may have access to metrics alone."""
    return f"This could not be read. {type(error).__name__}: {tables.brief(str(error))}"


def _action_sections(client: Client, trial: Trial) -> Iterator[Section]:
    try:
        every = read_distributions(client, trial.run_id)
        if shown := every[: _pictures.MOST_PANELS]:
            note = f"Of {trial.name}, the best seed."
            if len(shown) < len(every):
                note += f" The first {len(shown)} of {len(every)} series are shown."
            drawn = (_pictures.actions_over_time([each], trial.step_unit) for each in shown)
            yield Section("Actions", note, [chart(each, wide=len(shown) == 1) for each in drawn])
    except _UNREADABLE as error:
        yield Section("Actions", _unreadable(error))


def _deployments(
    read: _ReadModels, trials: Sequence[Trial], studies: Sequence[Study], uris: Mapping[str, str]
) -> list[Answer]:
    try:
        models = read()
    except _UNREADABLE:
        return [Answer("The registry could not be read.")]
    answers = []
    for model in models:
        found = deployment(model, trials, studies)
        line = loading_line(found.version, uris) if found.version else ""
        answers.append(Answer(found.answer, found.details, line))
    return answers or [Answer("Nothing: these trials have no registered version.")]


def _checkpoint_sections(read: _ReadModels, trials: Sequence[Trial]) -> Iterator[Section]:
    try:
        models = read()
    except _UNREADABLE as error:
        yield Section("Checkpoints", _unreadable(error))
        return
    for model in models:
        yield Section(
            "Checkpoints" if len(models) == 1 else f"Checkpoints of {model.name}",
            f"Versions of the model {model.name}, best first. Each score is from the version's "
            "longest playoff or published evaluation, and else from training. Those differ by "
            "luck, and by how actions were chosen.",
            table=tables.leaderboard(model.ours, trials),
        )


def _fitness_sections(read: _ReadModels) -> Iterator[Section]:
    """For each model, its best version that has been judged, and those that hold a stage."""
    with suppress(*_UNREADABLE):  # The section on checkpoints says so.
        for model in read():
            judged = [(each, played) for each in model.ours if (played := each.evidence.judged)]
            for version, played in judged[:1] + [pair for pair in judged[1:] if pair[0].aliases]:
                yield _fitness_section(version, played)


def _fitness_section(version: Version, played: Measurement) -> Section:
    assert played.fitness
    stages = f" ({', '.join(version.aliases)})" if version.aliases else ""
    each = " in each scenario" if played.fitness.scenarios else ""
    basis = f"Version {version.number} of {version.name}{stages} played {played.sample}{each}."
    drawn = _pictures.score_against_limits(played, f"version {version.number}")
    return Section(
        f"Is version {version.number} fit to ship?",
        " ".join([basis, *played.fitness.sentences()]),
        [chart(picture, wide=len(drawn) == 1) for picture in drawn],
        tables.fitness(*played.fitness_table()),
    )


def _rating_sections(client: Client, experiment: Any, read: _ReadModels) -> Iterator[Section]:
    try:
        versions = [each for model in read() for each in model.ours]
        for name, rows in published_ratings(client, experiment, versions):
            yield Section(
                "Rating over training",
                f"From the matches in the run named {name!r}, with 95% intervals. The mean is "
                "1500, and a lead of 200 promises three quarters of the points.",
                [chart(_pictures.rating_curves(rows), wide=True)],
                tables.ratings(rows),
            )
    except _UNREADABLE as error:
        yield Section("Rating over training", _unreadable(error))


def _finding_sections(client: Client, trials: Sequence[Trial]) -> Iterator[Section]:
    # Examining a run afterwards reads some 25 histories, where the rest of the page reads one.
    unexamined = [trial for trial in trials if findings_from(trial.tags) is None]
    if sum(trial.iterations for trial in unexamined) > _MOST_RESULTS_EXAMINED:
        note = (
            f"The command rl-tracking diagnose examines {counted(len(unexamined), 'more trial')}."
        )
        yield Section("Trials that were not examined", note)
        trials = [trial for trial in trials if findings_from(trial.tags) is not None]
    try:
        if found := list(read_findings(client, trials)):
            sick = len({trial.run_id for trial, _ in found})
            note = f"What is wrong with {sick} of {counted(len(trials), 'trial')}, and what to try."
            yield Section("Findings", note, table=tables.findings(found))
    except _UNREADABLE as error:
        yield Section("Findings", _unreadable(error))


def _failure_sections(trials: Sequence[Trial]) -> Iterator[Section]:
    if failed := [trial for trial in trials if trial.status == "FAILED"]:
        note = "One counts in the ranking only if it reached the step of the comparison."
        yield Section("Failed trials", note, table=tables.failures(failed))
