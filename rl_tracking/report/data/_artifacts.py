"""What the report reads from runs' artifacts: action histograms, ratings and whole configs."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from typing import Any, NamedTuple

import numpy as np

from rl_tracking.registry import Version
from rl_tracking.report.data._trials import Floats, Trial
from rl_tracking.results import Metric, leaves, param_text, safe_key
from rl_tracking.scores import RATING, contest_of
from rl_tracking.store import (
    CONFIG_FILE,
    KIND_TAG,
    RATINGS_FILE,
    RATINGS_KIND,
    Client,
    MissingError,
    StoreError,
    read_artifact,
    runs_tagged,
)

_MOST_FAILED_READS = 3
Rows = list[Mapping[str, Any]]
_MOST_RATINGS = 3


class Distribution(NamedTuple):
    """One dimension of the actions over time. It has either labels or bin edges."""

    name: str
    steps: Floats
    counts: Floats  # A row for each step
    labels: list[str]
    edges: list[float]


def read_distributions(client: Client, run_id: str) -> list[Distribution]:
    """A run's action distributions, those of training first."""
    listed = client.list_artifacts(run_id, "actions")
    parts = sorted(file.path for file in listed if fnmatch(file.path, "*/histograms-*.jsonl"))
    series: dict[str, dict[float, Any]] = {}
    for part in parts:
        for line in read_artifact(client, run_id, part).splitlines():
            with suppress(ValueError, KeyError, TypeError, AttributeError):  # A torn line
                row = json.loads(line)
                for name, histogram in row["series"].items():
                    # Of a step that a restore repeated, the metrics keep the first too.
                    series.setdefault(name, {}).setdefault(float(row["step"]), histogram)
    distributions = []
    for name in sorted(series, key=lambda name: bool(Metric.logged(name).phase)):
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            distributions += _distribution(name, series[name])
    return distributions


def _distribution(name: str, by_step: dict[float, Any]) -> list[Distribution]:
    last = by_step[max(by_step)]
    labels, edges = last.get("labels", []), last.get("edges", [])
    steps = [
        step
        for step, histogram in sorted(by_step.items())
        if (histogram.get("labels", []), histogram.get("edges", [])) == (labels, edges)
        and len(histogram["counts"]) == (len(labels) or len(edges) - 1)
        and sum(histogram["counts"]) > 0
    ]
    counts = np.array([by_step[step]["counts"] for step in steps], float)
    names = [str(label) for label in labels]
    return [Distribution(name, np.array(steps), counts, names, edges)] if steps else []


def published_ratings(
    client: Client, experiment: Any, versions: Iterable[Version]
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
    for run in sorted(usable, key=lambda run: -run.info.start_time)[:_MOST_RATINGS]:
        stored = json.loads(read_artifact(client, run.info.run_id, RATINGS_FILE))
        rows = [row for row in stored if not row["error"]]
        labels = {row["checkpoint"] for row in rows}
        if labels - shown:  # Else a later one has them all.
            shown |= labels
            yield run.info.run_name, rows


def with_defaults(client: Client, trials: Sequence[Trial]) -> list[Trial]:
    """The trials, each with its own values of the params that only others have logged."""
    names = {name for trial in trials for name in trial.params}
    configs: dict[Any, dict[str, str]] = {}
    failures = 0
    completed = []
    for trial in trials:
        missing = frozenset(names - trial.params.keys())
        # What a sweep's trials did not log is the same in all, so one config serves them.
        source = trial.run_id if missing & set(trial.searched) else trial.sweep
        key = (source, trial.tags.get("algorithm"), missing)
        if missing and key not in configs and failures < _MOST_FAILED_READS:
            config = _read_config(client, trial.run_id)
            # A reader may have access to metrics alone, and each refusal can be slow.
            failures = failures + 1 if config is None else 0
            configs[key] = {name: text for name, text in (config or {}).items() if name in missing}
        completed.append(replace(trial, defaults=configs.get(key, {})))
    return completed


def _read_config(client: Client, run_id: str) -> dict[str, str] | None:
    """A trial's whole config as params, or None if it cannot be read."""
    try:
        config = json.loads(read_artifact(client, run_id, CONFIG_FILE))
    except (OSError, ImportError, ValueError, StoreError):
        return None
    values = dict(leaves(config)) if isinstance(config, dict) else {}
    # Params lack the underscore under which RLlib stores some settings.
    bare = {path.removeprefix("_"): value for path, value in values.items()}
    return {safe_key(path): param_text(value) for path, value in (bare | values).items()}
