"""The registered checkpoints of some trials."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rl_tracking.registry import Version, best_first, read_versions
from rl_tracking.report.data._trials import Trial
from rl_tracking.store import models_of_runs

if TYPE_CHECKING:
    from mlflow import MlflowClient


def versions_of(client: "MlflowClient", trials: Sequence[Trial]) -> dict[str, list[Version]]:
    """The versions that came from these trials, by model name and best first."""
    run_ids = [trial.run_id for trial in trials]
    ours = set(run_ids)
    return {
        name: best_first(v for v in read_versions(client, name) if v.run_id in ours)
        for name in sorted(models_of_runs(client, run_ids))
    }
