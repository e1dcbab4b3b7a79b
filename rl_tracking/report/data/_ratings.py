"""The ratings that were published for an experiment's checkpoints."""

import json
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure

from rl_tracking.registry import Version
from rl_tracking.report.plots._canvas import legend, panels, step_axis
from rl_tracking.scores import RATING, contest_of
from rl_tracking.store import KIND_TAG, RATINGS_FILE, RATINGS_KIND, MissingError, runs_tagged
from rl_tracking.utils.drawing import COLOURS

if TYPE_CHECKING:
    from mlflow import MlflowClient

Rows = list[Mapping[str, Any]]
_MOST_SHOWN = 3


def published_ratings(
    client: "MlflowClient", experiment: Any, versions: Iterable[Version]
) -> Iterator[tuple[str, Rows]]:
    """The name and the rows of the latest few: in the experiment, or named by its versions."""
    found = runs_tagged(client, experiment.experiment_id, KIND_TAG, RATINGS_KIND)
    runs = {run.info.run_id: run for run in found}
    played = (each for version in versions for each in version.evidence.played)
    named = {contest_of(each).run_id for each in played if each.objective.metric == RATING}
    for run_id in named - {"", *runs}:
        with suppress(MissingError):  # It may be in another tracking store.
            runs[run_id] = client.get_run(run_id)
    usable = [
        run
        for run in runs.values()
        if run.data.tags.get(KIND_TAG) == RATINGS_KIND
        and (run.info.lifecycle_stage, run.info.status) == ("active", "FINISHED")
    ]
    shown: set[str] = set()
    for run in sorted(usable, key=lambda run: -run.info.start_time)[:_MOST_SHOWN]:
        with tempfile.TemporaryDirectory(prefix="rl-tracking-") as folder:
            file = Path(client.download_artifacts(run.info.run_id, RATINGS_FILE, folder))
            rows = [row for row in json.loads(file.read_bytes()) if not row["error"]]
        if labels := {row["checkpoint"] for row in rows} - shown:  # Else a later one has them all.
            shown |= labels
            yield run.info.run_name, rows


def rating_curves(rows: Rows) -> Figure:
    """A line for each trial, over its iterations or else its checkpoints' names."""
    picture, (axes,) = panels(1, height=3.8)
    has_iterations = all(row["iteration"] is not None for row in rows)
    trials: dict[str, Rows] = {row["trial"]: [] for row in rows}  # The best first
    for row in sorted(
        rows, key=lambda row: (has_iterations and row["iteration"], row["checkpoint"])
    ):
        trials[row["trial"]].append(row)
    lines = []
    for own, colour in zip(trials.values(), cycle(COLOURS)):
        steps = [row["iteration"] if has_iterations else n for n, row in enumerate(own, 1)]
        rating, low, high = ([row[key] for row in own] for key in ("rating", "ci_low", "ci_high"))
        lines += axes.plot(steps, rating, color=colour, marker="o", markersize=3.5, linewidth=1.5)
        axes.vlines(steps, low, high, color=colour, alpha=0.35)
    if len(trials) > 1:
        legend(axes, lines[: len(COLOURS)], list(trials)[: len(COLOURS)])
    step_axis(axes, "iteration" if has_iterations else "checkpoint")
    axes.set_ylabel("Elo rating", fontsize=9)
    return picture
