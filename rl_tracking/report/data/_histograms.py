"""A run's action histograms, read from its artifacts."""

import json
import tempfile
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rl_tracking.report.data._trials import Floats

if TYPE_CHECKING:
    from mlflow import MlflowClient


class Distribution(NamedTuple):
    """One dimension of the actions over time. It has either labels or bin edges."""

    name: str
    steps: Floats
    counts: Floats  # A row for each step
    labels: list[str]
    edges: list[float]


def read_distributions(client: "MlflowClient", run_id: str) -> list[Distribution]:
    """A run's action distributions, those of training first."""
    listed = client.list_artifacts(run_id, "actions")
    parts = sorted(file.path for file in listed if fnmatch(file.path, "*/histograms-*.jsonl"))
    series: dict[str, dict[float, Any]] = {}
    with tempfile.TemporaryDirectory(prefix="rl-tracking-") as folder:
        for part in parts:
            with Path(client.download_artifacts(run_id, part, folder)).open("rb") as lines:
                for line in lines:
                    with suppress(ValueError, KeyError, TypeError, AttributeError):  # A torn line
                        row = json.loads(line)
                        for name, histogram in row["series"].items():
                            # Of a step that a restore repeated, the metrics keep the first too.
                            series.setdefault(name, {}).setdefault(float(row["step"]), histogram)
    distributions = []
    for name in sorted(series, key=lambda name: name.startswith("evaluation/")):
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
