"""An experiment as one HTML page that needs no other file, no script and no network."""

import base64
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import TYPE_CHECKING, Any

import jinja2
import matplotlib
from matplotlib.figure import Figure

from rl_tracking import __version__
from rl_tracking.report import _details as details
from rl_tracking.report import _pictures
from rl_tracking.report import _tables as tables
from rl_tracking.report._canvas import rendered
from rl_tracking.report._leaderboard import versions_of
from rl_tracking.report._ratings import published_ratings, rating_curves
from rl_tracking.report._studies import Study, studies_of
from rl_tracking.report._trials import (
    Trial,
    find_experiment,
    read_histories,
    read_trials,
    require_metric,
)
from rl_tracking.results import CHECKPOINT_SCORE
from rl_tracking.scores import direction
from rl_tracking.store import error_code

if TYPE_CHECKING:
    from mlflow import MlflowClient

# An experiment over a whole suite of envs gets curves and a ranking for each, and no more.
_MOST_DETAILED_STUDIES = 6


@dataclass
class Section:
    """One part of the page."""

    title: str
    note: str
    pictures: list[Figure] = field(default_factory=list)
    table: tables.Table | None = None


def render_page(
    client: "MlflowClient",
    experiment_name: str,
    *,
    sweep: str | None = None,
    metric: str | None = None,
    mode: str | None = None,
) -> str:
    experiment = find_experiment(client, experiment_name)
    trials = read_trials(client, experiment, sweep)
    if metric:
        require_metric(trials, metric)
    metric = metric or CHECKPOINT_SCORE
    studies = studies_of(trials, read_histories(client, trials, metric), metric, mode)
    studies = [study for study in studies if study.ranked]
    parts = [
        (
            f"{study.task or 'Trials'}: {study.metric}" if len(studies) > 1 else "",
            list(_study_sections(client, study, len(studies) <= _MOST_DETAILED_STUDIES)),
        )
        for study in studies
    ]
    if closing := [
        *_checkpoint_sections(client, trials),
        *_rating_sections(client, experiment, trials),
        *_failure_sections(trials),
    ]:
        parts.append(("All trials" if len(studies) > 1 else "", closing))
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["image"] = _data_uri
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return environment.from_string(source).render(
        title=f"{experiment.name}: {sweep}" if sweep else experiment.name,
        facts=_facts(trials, studies),
        has_scores=bool(studies),
        parts=parts,
        made=time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime()),
        version=__version__,
    )


def _data_uri(picture: Figure) -> str:
    # Text stays text, so the browser draws scripts that matplotlib's font lacks.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rl_tracking"}):
        return f"data:image/svg+xml;base64,{base64.b64encode(rendered(picture, 'svg')).decode()}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _facts(trials: Sequence[Trial], studies: Sequence[Study]) -> list[str]:
    statuses = Counter(trial.status.lower() for trial in trials if trial.status != "FINISHED")
    facts = [_counted(len(trials), "trial")]
    if studies:
        facts.append(_counted(sum(len(study.ranked) for study in studies), "configuration"))
    facts += [f"{count:,} {status}" for status, count in sorted(statuses.items())]
    if unscored := len(trials) - sum(len(study.scored) for study in studies):
        facts.append(f"{unscored:,} without a score")
    return facts


def _verdict(study: Study) -> str:
    """A sentence on whether the seeds bear out the first place."""
    if len(study.ranked) < 2:
        return ""
    (_, low, high), *others = (each.estimate for each in study.ranked)
    if math.isnan(low) or math.isnan(others[0][1]):
        return " With one seed there is no interval, and the order may be luck."
    if rivals := sum(low <= top and bottom <= high for _, bottom, top in others):
        overlaps = f"overlaps {_counted(rivals, 'other')}"
        return f" The first one's interval {overlaps}, so more seeds may change the winner."
    return " The first one's interval overlaps no other."


def _study_sections(client: "MlflowClient", study: Study, detailed: bool) -> Iterator[Section]:
    best = study.ranked[0]
    pooled = any(len(each.finals) > 1 for each in study.ranked)
    yield Section(
        "Learning curves",
        "Each line is the mean over a configuration's seeds, and its band the 95% interval. "
        "A seed counts for as long as it trained."
        if pooled
        else "Each line is one seed, so there are no intervals.",
        [_pictures.score_curves(study)],
    )
    yield Section(
        "Configurations",
        "Ranked by final score: the mean of the last tenth of a trial's scores, averaged over "
        f"seeds. {direction(study.mode).capitalize()} is better.{_verdict(study)}",
        table=tables.ranking(study),
    )
    if not detailed:
        return
    if study.varied:
        note = "A dot for each seed, in the colour of its curve."
        if details.population_of(study):
            note += " Under PBT, these are the values that the trials began with."
        if len(study.varied) > _pictures.MOST_PANELS:
            note += f" The first {_pictures.MOST_PANELS} of {len(study.varied)} params are shown."
        yield Section(
            "Score against hyperparameters", note, [_pictures.score_against_params(study)]
        )
    of_best = "Of the best configuration."
    if picture := details.agent_returns(client, study):
        yield Section("Agents", of_best, [picture])
    yield from _action_sections(client, best.trials[0])
    if picture := details.shaped_rewards(client, study):
        note = f"{of_best} The learner saw the shaped reward; episode returns are raw."
        yield Section("Raw and shaped reward", note, [picture])
    if drawn := details.ancestry(study):
        pictures = [drawn[0], details.mutated_params(client, study)]
        yield Section(
            "PBT ancestry",
            "An arrow leads from a donor to the trial that copied it. The table follows the best "
            "trial's weights.",
            [picture for picture in pictures if picture],
            tables.lineage(drawn[1]),
        )


def _unreadable(error: Exception) -> str:
    """A note for a section that failed. A reader may have access to metrics alone."""
    if not isinstance(error, OSError | ImportError) and error_code(error) is None:
        raise error
    return f"This could not be read. {type(error).__name__}: {tables.brief(str(error))}"


def _action_sections(client: "MlflowClient", trial: Trial) -> Iterator[Section]:
    try:
        if picture := details.actions(client, trial):
            yield Section("Actions", f"Of {trial.name}, the best seed.", [picture])
    except Exception as error:
        yield Section("Actions", _unreadable(error))


def _checkpoint_sections(client: "MlflowClient", trials: Sequence[Trial]) -> Iterator[Section]:
    try:
        models = versions_of(client, trials)
    except Exception as error:
        yield Section("Checkpoints", _unreadable(error))
        return
    for name, versions in models.items():
        yield Section(
            "Checkpoints" if len(models) == 1 else f"Checkpoints of {name}",
            f"Versions of the model {name}, best first. A score that won a comparison tends to be "
            "too high, so among versions that were evaluated again together, that result decides.",
            table=tables.leaderboard(versions),
        )


def _rating_sections(
    client: "MlflowClient", experiment: Any, trials: Sequence[Trial]
) -> Iterator[Section]:
    try:
        for name, rows in published_ratings(client, experiment, trials):
            yield Section(
                "Rating over training",
                f"From the matches in the run named {name!r}, with 95% intervals. The mean is "
                "1500, and a lead of 200 promises three quarters of the points.",
                [rating_curves(rows)],
                tables.ratings(rows),
            )
    except Exception as error:
        yield Section("Rating over training", _unreadable(error))


def _failure_sections(trials: Sequence[Trial]) -> Iterator[Section]:
    if failed := [trial for trial in trials if trial.status == "FAILED"]:
        note = "Their scores, up to the failure, count in the ranking."
        yield Section("Failed trials", note, table=tables.failures(failed))
