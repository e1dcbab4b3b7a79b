"""What runs and registered models say about their best version."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rl_tracking.registry._cards import EXPORTED_FROM, version_title
from rl_tracking.registry._ranking import best_first
from rl_tracking.registry._registering import show_scores
from rl_tracking.registry._versions import (
    Version,
    find_version,
    registered_model,
    versions_of_model,
)
from rl_tracking.scores import Objective, Tag
from rl_tracking.store import describe_run, error_code, ui_link, with_parts
from rl_tracking.utils.notices import logger
from rl_tracking.utils.text import digest, markdown_text, number_text

if TYPE_CHECKING:
    from mlflow import MlflowClient

LARGE_MODEL = 500  # From this version on, adding one does not describe the model again.


def version_link(client: "MlflowClient", version: Version) -> str:
    label = f"{version.name}, version {version.number}"
    return ui_link(client, label, "models", version.name, "versions", version.number)


def _best_version(
    client: "MlflowClient", version: Version | None, label: str = "Best version"
) -> str:
    if version is None:
        return "**Best version:** none of its checkpoints is still registered."
    evidence, facts = version.evidence, []
    if evidence.measurements:
        facts.append(f"{number_text(evidence.measurements[0].mean)} when measured again")
    elif evidence.trained:
        facts.append(f"score {number_text(evidence.trained.value)}")
    if iteration := version.tags.get("training_iteration"):
        facts.append(f"iteration {markdown_text(iteration)}")
    link = version_link(client, version)
    return f"**{label}:** {link}" + (f" ({', '.join(facts)})" if facts else "")


def name_best_version(
    client: "MlflowClient", name: str, run_id: str, version: Version | None, *, is_news: bool = True
) -> None:
    """Have a run's description name its best version of a model, or say that it has none.

    Unless that `is_news`, only a description that has named one is changed.
    """
    try:
        part = {f"version-{digest(name)}": _best_version(client, version)}
        describe_run(client, run_id, part, may_add=is_news)
    except Exception as error:
        if error_code(error) != "RESOURCE_DOES_NOT_EXIST":  # A version outlives its run.
            raise


def best_by_run(versions: Iterable[Version]) -> dict[str, Version]:
    """The best version of each run, the best of all first."""
    best: dict[str, Version] = {}
    for version in best_first(versions):
        if version.run_id:
            best.setdefault(version.run_id, version)
    return best


def describe_model(client: "MlflowClient", name: str) -> None:
    """Describe a model by its best version. This reads all of its versions."""
    model = registered_model(client, name)
    if not (versions := best_first(versions_of_model(client, model))):
        return
    best, label = versions[0], f"Best of {len(versions)} version{'s' * (len(versions) > 1)}"
    # The list of models shows the first characters as they are, so those are plain.
    lines = [version_title(best.tags), "", _best_version(client, best, label)]
    if best.evidence.score and Tag.METRIC in best.tags:
        objective = markdown_text(str(Objective.from_tags(best.tags)))
        newest = max(version.number for version in versions)  # Later ones may not update this.
        lines += ["", f"Ranked by {objective}, up to version {newest}."]
    if EXPORTED_FROM in best.tags:
        lines += ["", "Its versions are ONNX exports."]
    lines += _origin(client, best)
    before = model.description or ""
    if (after := with_parts(before, {"summary": "\n".join(lines)})) != before:
        client.update_registered_model(name, after)


def describe_or_warn(client: "MlflowClient", name: str, changed: Iterable[Version] = ()) -> None:
    """Show a change to some of a model's versions. It stands whether or not this works."""
    try:
        changed = list(changed)
        for version in changed:
            if now := find_version(client, name, version.number):
                show_scores(client, now)
        if len(changed) != 1 or changed[0].number < LARGE_MODEL:
            describe_model(client, name)
    except Exception as error:
        logger.warning("rl_tracking: the description of %r is out of date: %s", name, error)


def _origin(client: "MlflowClient", version: Version) -> list[str]:
    """Lines about the run that trained a version, unless that is gone."""
    try:
        run = client.get_run(version.run_id) if version.run_id else None
    except Exception as error:
        if error_code(error) not in ("RESOURCE_DOES_NOT_EXIST", "PERMISSION_DENIED"):
            raise
        return []
    if run is None or run.info.lifecycle_stage != "active":
        return []
    info, params = run.info, run.data.params
    searched = re.findall(r'"([^"]+)"', run.data.tags.get("searched_params", ""))
    settings = ", ".join(f"{key} = {params[key][:40]}" for key in searched[:8] if key in params)
    link = ui_link(client, info.run_name, "experiments", info.experiment_id, "runs", info.run_id)
    return [
        "",
        f"From the run {link}" + (f", with {markdown_text(settings)}." if settings else "."),
    ]
