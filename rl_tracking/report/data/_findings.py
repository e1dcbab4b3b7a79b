"""The findings of an experiment's trials: those that they keep, or else those of their metrics."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pandas as pd

from rl_tracking.health import Finding, Point, Settings, findings_from, is_read, replay
from rl_tracking.report.data._trials import (
    Trial,
    find_experiment,
    read_trials,
    reading_threads,
    require_names,
)
from rl_tracking.results import SYSTEM_METRICS
from rl_tracking.scores import Tag
from rl_tracking.store import Client, connect, metric_history
from rl_tracking.utils.secrets import masked


def diagnose(
    experiment: str, *, sweep: str | None = None, tracking_uri: str | None = None
) -> pd.DataFrame:
    """Why an experiment's runs do not learn, with one row for each finding and none if all is well.

    The columns are `run_id`, `trial`, `kind`, `step` and `message`. A run that was not examined as
    it trained, such as one of another logger's, is examined now, as far as its metrics allow.

    Args:
        experiment: The MLflow experiment's name or id.
        sweep: The name or run id of one sweep. By default all of them.
        tracking_uri: The MLflow store. By default MLflow's own.
    """
    return diagnosis(connect(tracking_uri), experiment, sweep)[0]


def diagnosis(
    client: Client, experiment: str, sweep: str | None
) -> tuple[pd.DataFrame, list[Trial]]:
    """The table of `diagnose`, and the trials that were examined."""
    require_names(experiment, sweep=sweep)
    trials = read_trials(client, find_experiment(client, experiment), sweep, with_others=True)
    rows = [
        (trial.run_id, trial.name, each.kind, each.step, each.message)
        for trial, each in read_findings(client, trials)
    ]
    table = pd.DataFrame(rows, columns=["run_id", "trial", "kind", "step", "message"])
    return table.astype({"step": "int64"}), trials


def read_findings(client: Client, trials: Sequence[Trial]) -> Iterator[tuple[Trial, Finding]]:
    def read(trial: Trial) -> list[Finding]:
        kept = findings_from(trial.tags)
        return _examine(client, trial) if kept is None else kept

    with ThreadPoolExecutor(reading_threads(client)) as pool:
        for trial, findings in zip(trials, pool.map(read, trials), strict=True):
            yield from ((trial, replace(each, message=masked(each.message))) for each in findings)


def _examine(client: Client, trial: Trial) -> list[Finding]:
    has_eras = trial.tags.get(Tag.ERA, "0") != "0"
    settings = Settings(trial.params, trial.score_metric, trial.objective.mode, has_eras)
    keys = [key for key in trial.latest if is_read(key) or key == settings.score_key]
    checkup = replay(_points(client, trial, keys), settings, trial.tags.get("error", ""))
    if trial.status != "RUNNING":
        checkup.conclude()
    return checkup.findings


def _points(client: Client, trial: Trial, keys: Sequence[str]) -> list[Point]:
    """Results in the order of their steps, and among them the load's samples by their time."""
    results: dict[int, dict[str, float]] = defaultdict(dict)
    loads: dict[int, dict[str, float]] = defaultdict(dict)
    times: dict[int, int] = {}
    for key in keys:
        logged = metric_history(client, trial.run_id, key)
        for point in sorted(logged, key=lambda point: point.timestamp):
            if key.startswith(SYSTEM_METRICS):
                loads[point.timestamp][key] = point.value
            else:
                results[point.step][key] = point.value
                times[point.step] = point.timestamp
    points, latest = [Point(time / 1000, None, load) for time, load in loads.items()], 0
    for step in sorted(results):
        latest = max(latest, times[step])
        points.append(Point(latest / 1000, step, results[step]))
    return sorted(points, key=lambda point: point.seconds)
