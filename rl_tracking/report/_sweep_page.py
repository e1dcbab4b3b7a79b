"""The report's answers and main pictures, on the page of a sweep or a loop in MLflow's UI."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from rl_tracking.errors import RLTrackingError
from rl_tracking.report._deployment import Deployment, deployment, read_models, stages_of
from rl_tracking.report._verdict import caveats, rerun_command, suite_verdict, verdict
from rl_tracking.report.data._studies import Study, studies_of
from rl_tracking.report.data._suites import suite_of
from rl_tracking.report.data._trials import (
    Trial,
    children_of,
    is_child,
    read_histories,
    with_reruns,
)
from rl_tracking.report.plots._pictures import MOST_CURVES
from rl_tracking.report.plots._run_pictures import CURVES, log_actions, log_study
from rl_tracking.results import CHECKPOINT_SCORE, OUR_PREFIX
from rl_tracking.scores import BEST_SCORE, Objective, direction
from rl_tracking.store import KIND_TAG, Client, Feature, describe_run, leading_runs
from rl_tracking.utils.text import markdown_text, shell_command

_MOST_TRIALS = 200  # Training waits for this, so a larger sweep is not read whole.
_MOST_CHARACTERS = 4000


def illustrate(client: Client, run_id: str, subject: str) -> None:
    """Draw a run's "actions", or sum up a "sweep", from what MLflow holds."""
    if client.supports(Feature.METRIC_HISTORY) and client.supports(Feature.FOLDERS):
        {"actions": log_actions, "sweep": _sum_up}[subject](client, run_id)


def _sum_up(client: Client, run_id: str) -> None:
    run = client.get_run(run_id)
    is_sweep = run.data.tags.get(KIND_TAG) == "sweep"
    trials = [Trial.of(each, run) for each in (_best_children(client, run) if is_sweep else [run])]
    is_whole = len(trials) <= _MOST_TRIALS
    if is_sweep and is_whole:
        trials = with_reruns(client, run.info.experiment_id, trials)
    # Of a large sweep we see only the luckiest seeds, and a mean over those would flatter.
    shown = trials if is_whole else trials[:MOST_CURVES]
    scores = read_histories(client, shown, CHECKPOINT_SCORE)
    studies = [each for each in studies_of(shown, scores, pool_seeds=is_whole) if each.ranked]
    if not studies:
        return
    deployments = _deployments(client, run, trials, studies if is_whole else [])
    said = [f"**When it ended:** {_markdown(f'{e.answer} {e.details}')}" for e in deployments]
    if is_sweep and is_whole:
        said += _about_configurations(studies, run_id)
    elif is_sweep:
        command = shell_command("report", run.info.experiment_id, "--sweep", run_id)
        said.append(f"**Configurations:** `{command}` ranks them over their seeds.")
    if said:  # Before the pictures, which a store may refuse
        describe_run(client, run_id, {"summary": _fitting(said)})

    heading = [] if is_whole else ["Best trials"]
    if len(studies) > 1:
        heading.append(studies[0].env)
    sources = {each.version.run_id: each.version for each in deployments if each.version}
    log_study(client, run_id, studies[0], ", ".join(heading), sources, is_whole=is_whole)
    if client.supports(Feature.OWN_UI):
        image = f"![Learning curves](get-artifact?path={CURVES}&run_uuid={run_id})"
        describe_run(client, run_id, {"picture": image})


def _best_children(client: Client, parent: Any) -> list[Any]:
    return leading_runs(
        client,
        parent.info.experiment_id,
        children_of(parent.info.run_id),
        lambda run: is_child(run, parent.info.run_id),
        [f"{OUR_PREFIX}{BEST_SCORE}", BEST_SCORE],
        descending=direction(Objective.from_tags(parent.data.tags).mode) == "higher",
        count=_MOST_TRIALS + 1,
    )


def _deployments(
    client: Client, run: Any, trials: Sequence[Trial], studies: Sequence[Study]
) -> list[Deployment]:
    try:
        models = read_models(client, trials)
        if not studies:  # A playoff's winner need not be among the trials that were read.
            holders = {v.run_id for m in models for v in m.versions if v.run_id and stages_of(v)}
            runs = map(client.get_run, holders - {trial.run_id for trial in trials})
            trials = [*trials, *(Trial.of(e, run) for e in runs if is_child(e, run.info.run_id))]
    except RLTrackingError:  # A store may have no registry, or keep it from us.
        return []
    return [deployment(model, trials, studies) for model in models]


def _about_configurations(studies: Sequence[Study], run_id: str) -> Iterator[str]:
    if suite := suite_of(studies):
        yield f"**Configurations:** {_markdown(suite_verdict(suite))}"
    for study in studies:
        where = f" on {markdown_text(study.task)}" if len(studies) > 1 else ""
        yield f"**Configurations{where}:** {_markdown(f'{verdict(study)} {caveats(study)}')}"
    if command := rerun_command(studies, run_id):
        yield f"To settle that on new seeds, run `{command}`."


def _markdown(text: str) -> str:
    """The text as it is, with our commands as code."""
    pieces = re.split(r"(`rl-tracking [^`\n]*`)", text)
    return " ".join(each if at % 2 else markdown_text(each) for at, each in enumerate(pieces))


def _fitting(paragraphs: Sequence[str]) -> str:
    kept = list(paragraphs)
    while len(kept) > 1 and sum(map(len, kept)) > _MOST_CHARACTERS:
        kept.pop()
    more = ["`rl-tracking report` has the rest."] if len(kept) < len(paragraphs) else []
    return "\n\n".join([*kept, *more])
