"""`find_run`: from a trial of Tune to its run."""

from typing import TYPE_CHECKING, Any

from rl_tracking.delivery import environment, stores_in_use
from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.store import (
    FOLDER_TAG,
    KIND_TAG,
    Client,
    connect,
    every_page,
    experiment_named,
    folder_key,
    runs_tagged,
)
from rl_tracking.utils.text import listed

if TYPE_CHECKING:
    from mlflow.entities import Run
    from ray.tune import Result


def find_run(
    result: "Result | str", *, experiment_name: str | None = None, tracking_uri: str | None = None
) -> "Run":
    """The MLflow run of a Tune Result, or of a trial id.

    Args:
        result: One result of a ResultGrid, or a trial's id such as "3f2a1_00002".
        experiment_name: Where to look. By default in every experiment.
        tracking_uri: The MLflow store. By default those that this process has tracked to, and
            then MLflow's own.
    """
    trial_id, folder = _identity(result)
    stores = [(tracking_uri, {})] if tracking_uri else [*reversed(stores_in_use()), (None, {})]
    problem: Exception | None = None
    for uri, secrets in stores:
        try:
            with environment(secrets):
                runs = _runs_of(connect(uri), trial_id, folder, experiment_name)
        except Exception as error:  # An earlier sweep's store may be gone.
            problem = problem or error
            continue
        if len(runs) > 1:
            raise ArgumentError(
                f"{len(runs)} runs have the trial id {trial_id!r}: "
                f"{listed([run.info.run_id for run in runs])}. Pass the trial's Result, or "
                "experiment_name."
            )
        if runs:
            return runs[0]
    if problem and (tracking_uri or not isinstance(problem, NotFoundError) or len(stores) == 1):
        raise problem
    raise NotFoundError(
        f"No run has the trial {trial_id or folder!r}. If it was tracked to another store, pass "
        "tracking_uri. If it is still in a journal, `rl-tracking status` says why."
    )


def _identity(result: Any) -> tuple[str | None, str | None]:
    if isinstance(result, str):
        return result.strip(), None
    if not (hasattr(result, "metrics") and hasattr(result, "path")):
        raise ArgumentError(
            f"find_run takes one Result or a trial id, not a {type(result).__name__}. For a sweep, "
            "pass results.get_best_result() or results[0]."
        )
    return (result.metrics or {}).get("trial_id"), result.path


def _runs_of(
    client: Client, trial_id: str | None, folder: str | None, experiment_name: str | None
) -> list[Any]:
    if experiment_name is None:
        experiments = list(every_page(client.search_experiments))
    else:
        experiments = list(filter(None, [experiment_named(client, experiment_name)]))
    ids = [each.experiment_id for each in experiments]

    def tagged(tag: str, value: str | None) -> list[Any]:
        runs = runs_tagged(client, ids, tag, value) if value else []
        active = (run for run in runs if run.info.lifecycle_stage == "active")
        return [run for run in active if run.data.tags.get(KIND_TAG) == "trial"]

    if by_folder := tagged(FOLDER_TAG, folder and folder_key(folder)):
        return by_folder
    return tagged("trial_id", trial_id)
