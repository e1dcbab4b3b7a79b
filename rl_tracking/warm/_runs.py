"""What MLflow holds of a trial: its run, its config.json, its sweep and their versions."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rl_tracking.errors import NotFoundError
from rl_tracking.registry import Version, search_versions
from rl_tracking.scores import Tag
from rl_tracking.store import (
    CONFIG_FILE,
    KIND_TAG,
    PARENT_TAG,
    Client,
    MissingError,
    every_page,
    models_of_runs,
    read_artifact,
)


def run_id_in(uri: Any) -> str | None:
    """The id in `runs:/ID`, or a bare id. None for anything else, such as a folder."""
    if not isinstance(uri, str):
        return None
    match = re.fullmatch(r"runs:/+([^/]+)/?|([\da-f]{32}|[\da-f]{8}-[\da-f-]{27})", uri.strip())
    return (match[1] or match[2]) if match else None


def run_named(client: Client, uri: Any) -> Any:
    """The run that `uri` names, or None if it is no run's URI or id."""
    run_id = run_id_in(uri)
    try:
        return client.get_run(run_id) if run_id else None
    except MissingError:
        raise NotFoundError(
            f"There is no run {run_id!r} in this MLflow store. If it was tracked to another, pass "
            "tracking_uri."
        ) from None


def recorded(run: Any, tag: str) -> Any:
    """The JSON value in one of a run's tags, or None."""
    with suppress(KeyError, ValueError):  # Anyone can edit a tag.
        return json.loads(run.data.tags[tag])
    return None


def is_population_member(run: Any) -> bool:
    """Whether PBT gave a trial the weights and the settings of another."""
    return "pbt_exploits" in run.data.tags


def stored_config(client: Client, run: Any) -> dict[str, Any] | None:
    """A trial's config as it began, or None if the run has no such file."""
    run_id = run.info.run_id
    if CONFIG_FILE not in (each.path for each in client.list_artifacts(run_id)):
        return None
    with suppress(ValueError):
        config = json.loads(read_artifact(client, run_id, CONFIG_FILE))
        return config if isinstance(config, dict) else None
    return None


def trial_behind(client: Client, version: Version) -> Any:
    """The run of the trial that trained a version, or None."""
    with suppress(MissingError):  # It may be in another tracking store.
        run = client.get_run(version.run_id) if version.run_id else None
        # `log_model` can put any checkpoint on a run.
        if run and run.data.tags.get("trial_id", "") == version.tags.get("trial_id"):
            return run
    return None


def trials_beside(client: Client, run: Any) -> list[Any]:
    """The runs of a trial's sweep, with its own."""
    parent = run.data.tags.get(PARENT_TAG)
    # A loop has no sweep, though it may be nested in a run of the user's.
    if parent is None or client.get_run(parent).data.tags.get(KIND_TAG) != "sweep":
        return [run]
    query = f"tags.`{PARENT_TAG}` = '{parent}'"
    found = every_page(client.search_runs, [run.info.experiment_id], query)
    # Some servers ignore a search's filter.
    others = (each for each in found if each.data.tags.get(PARENT_TAG) == parent)
    return [run, *(each for each in others if each.info.run_id != run.info.run_id)]


def versions_of_runs(client: Client, run_ids: list[str]) -> Iterator[Version]:
    """The versions that training registered for these runs, without copies and exports."""
    for name in sorted(models_of_runs(client, run_ids)):
        for version in search_versions(client, name):
            if version.run_id in run_ids and Tag.RANKING in version.tags and not version.is_copy:
                yield version
