"""The pictures that runs carry in MLflow's UI. Training waits for them, so they read little."""

import tempfile
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from rl_tracking.report.data._artifacts import read_distributions
from rl_tracking.report.data._studies import studies_of
from rl_tracking.report.data._trials import Trial, children_of, is_child, read_histories
from rl_tracking.report.plots import _details as details
from rl_tracking.report.plots import _pictures as pictures
from rl_tracking.results import CHECKPOINT_SCORE, OUR_PREFIX
from rl_tracking.scores import BEST_SCORE, Objective, direction
from rl_tracking.store import KIND_TAG, Client, Feature, describe_run, leading_runs, upload_files
from rl_tracking.utils.drawing import rendered

_MOST_TRIALS = 40
_CURVES = "learning_curves.png"


def _log(client: Client, run_id: str, drawn: dict[str, Figure]) -> None:
    with tempfile.TemporaryDirectory(prefix="rl-tracking-") as folder:
        for name, picture in drawn.items():
            path = Path(folder, name)
            path.parent.mkdir(exist_ok=True)
            # A wider picture in a description pushes the run's sidebar off the screen.
            path.write_bytes(rendered(picture, "png", 80 if name == _CURVES else 110))
        upload_files(client, run_id, Path(folder))


def log_actions(client: Client, run_id: str) -> None:
    distributions = read_distributions(client, run_id)
    if distributions:
        unit = Trial.of(client.get_run(run_id)).step_unit
        picture = pictures.actions_over_time(distributions, unit)
        _log(client, run_id, {"actions/actions.png": picture})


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


def log_sweep(client: Client, run_id: str) -> None:
    """Draw the pictures of a sweep's parent, or of the one run of a plain loop."""
    run = client.get_run(run_id)
    runs = _best_children(client, run) if run.data.tags.get(KIND_TAG) == "sweep" else [run]
    # Of a large sweep we see only the luckiest seeds, and a mean over those would flatter.
    whole = len(runs) <= _MOST_TRIALS
    trials = [Trial.of(child, run) for child in (runs if whole else runs[: pictures.MOST_CURVES])]
    studies = studies_of(trials, read_histories(client, trials, CHECKPOINT_SCORE), pool_seeds=whole)
    if not (studies and studies[0].ranked):
        return
    study = studies[0]
    heading = [] if whole else ["Best trials"]
    if len(studies) > 1:
        heading.append(study.env)
    drawn = {_CURVES: pictures.score_curves(study, ", ".join(heading))}
    for name, groups in (
        ("agents.png", details.agent_curves(client, study)),
        ("reward_shaping.png", details.reward_curves(client, study)),
    ):
        if groups:
            drawn[name] = pictures.named_curves(groups, study.step_unit)
    ancestry = details.ancestry(study) if whole else None
    if ancestry:
        drawn["pbt_ancestry.png"] = ancestry[0]
    elif whole and study.varied:
        drawn["hyperparameters.png"] = pictures.score_against_params(study)
    _log(client, run_id, drawn)
    _show_in_description(client, run)


def _show_in_description(client: Client, run: Any) -> None:
    image = f"![Learning curves](get-artifact?path={_CURVES}&run_uuid={run.info.run_id})"
    if client.supports(Feature.OWN_UI):
        describe_run(client, run.info.run_id, {"picture": image})


def illustrate(client: Client, run_id: str, subject: str) -> None:
    """Draw a run's pictures from what it holds, and log them on it."""
    if client.supports(Feature.METRIC_HISTORY) and client.supports(Feature.FOLDERS):
        {"actions": log_actions, "sweep": log_sweep}[subject](client, run_id)
