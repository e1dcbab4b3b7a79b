"""The pictures that runs carry in MLflow's UI. Training waits for them, so they read little."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from rl_tracking.registry import Version
from rl_tracking.report.data._artifacts import read_distributions
from rl_tracking.report.data._studies import Study
from rl_tracking.report.data._trials import Trial
from rl_tracking.report.plots import _details as details
from rl_tracking.report.plots import _pictures as pictures
from rl_tracking.store import Client, upload_files
from rl_tracking.utils.drawing import literal, rendered

CURVES = "learning_curves.png"


def _log(client: Client, run_id: str, drawn: dict[str, Figure]) -> None:
    with tempfile.TemporaryDirectory(prefix="rl-tracking-") as folder:
        for name, picture in drawn.items():
            path = Path(folder, name)
            path.parent.mkdir(exist_ok=True)
            # A wider picture in a description pushes the run's sidebar off the screen.
            path.write_bytes(rendered(picture, "png", 80 if name == CURVES else 110))
        upload_files(client, run_id, Path(folder))


def log_actions(client: Client, run_id: str) -> None:
    distributions = read_distributions(client, run_id)
    if distributions:
        unit = Trial.of(client.get_run(run_id)).step_unit
        picture = pictures.actions_over_time(distributions, unit)
        _log(client, run_id, {"actions/actions.png": picture})


def log_study(
    client: Client,
    run_id: str,
    study: Study,
    heading: str,
    to_deploy: Mapping[str | None, Version],
    *,
    is_whole: bool,
) -> None:
    """Draw the pictures of a sweep's parent, or of the one run of a plain loop.

    `to_deploy` are versions by their run's id.
    """
    drawn = {CURVES: pictures.score_curves(study, heading)}
    best = study.ranked[0]
    lines = [f"Of the best configuration: {best.label}"] if len(study.configurations) > 1 else []
    for trial in study.trials:
        if trial.run_id in to_deploy and trial not in best.trials:
            crashed = ", which crashed" if trial.status == "FAILED" else ""
            number = to_deploy[trial.run_id].number
            lines.append(f"Version {number}, the one to deploy, is from {trial.name}{crashed}")
    for name, groups in (
        ("agents.png", details.agent_curves(client, study)),
        ("reward_shaping.png", details.reward_curves(client, study)),
    ):
        if groups:
            drawn[name] = pictures.named_curves(groups, study.step_unit)
            caption = "\n".join(literal(line, 110) for line in lines)
            drawn[name].suptitle(caption, fontsize=10, x=0.01, ha="left")
    ancestry = details.ancestry(study) if is_whole else None
    if ancestry:
        drawn["pbt_ancestry.png"] = ancestry[0]
    elif is_whole and study.varied:
        drawn["hyperparameters.png"] = pictures.score_against_params(study)
        drawn["hyperparameters.png"].suptitle(pictures.about_dots(study), fontsize=10)
    _log(client, run_id, drawn)
