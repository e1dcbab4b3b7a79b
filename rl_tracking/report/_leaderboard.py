"""The registered checkpoints of some trials."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rl_tracking.registry import Version, best_first, read_versions
from rl_tracking.report._trials import Trial
from rl_tracking.store import every_page

if TYPE_CHECKING:
    from mlflow import MlflowClient

_RUNS_PER_QUERY = 50


def versions_of(client: "MlflowClient", trials: Sequence[Trial]) -> dict[str, list[Version]]:
    """The versions that came from these trials, by model name and best first."""
    run_ids = [trial.run_id for trial in trials]
    names: set[str] = set()
    for start in range(0, len(run_ids), _RUNS_PER_QUERY):
        listed = ", ".join(f"'{run_id}'" for run_id in run_ids[start : start + _RUNS_PER_QUERY])
        found = every_page(client.search_model_versions, f"run_id IN ({listed})", max_results=1000)
        names.update(version.name for version in found)
    ours = set(run_ids)
    return {
        name: best_first(v for v in read_versions(client, name) if v.run_id in ours)
        for name in sorted(names)
    }
