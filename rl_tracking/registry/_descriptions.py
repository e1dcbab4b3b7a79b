"""The links from runs and registered models to their best version, whose page has the score."""

import re
from collections.abc import Iterable
from typing import Any

from rl_tracking.registry._cards import EXPORTED_FROM, what_it_is
from rl_tracking.registry._ranking import best_first
from rl_tracking.registry._registering import show_scores
from rl_tracking.registry._versions import (
    Version,
    registered_model,
    versions_of_model,
)
from rl_tracking.scores import Tag
from rl_tracking.store import (
    PARENT_TAG,
    Client,
    ForbiddenError,
    MissingError,
    describe_run,
    ui_link,
    with_parts,
)
from rl_tracking.utils.notices import warn
from rl_tracking.utils.text import counted, digest, markdown_text

LARGE_MODEL = 500  # From this version on, adding one does not describe the model again.


def version_link(client: Client, version: Version) -> str:
    label = f"{version.name}, version {version.number}"
    return ui_link(client, label, "models", version.name, "versions", version.number)


def _best_version(client: Client, version: Version | None, label: str = "Best version") -> str:
    if version is None:
        return "**Best version:** none of its checkpoints is still registered."
    iteration = markdown_text(version.tags.get("training_iteration", ""))
    link = f"**{label}:** {version_link(client, version)}"
    return f"{link} (iteration {iteration})" if iteration else link


def name_best_version(
    client: Client, name: str, run_id: str, version: Version | None, *, is_news: bool = True
) -> None:
    """Have a run's description name its best version of a model, or say that it has none.

    Unless that `is_news`, only a description that has named one is changed.
    """
    try:
        text = _best_version(client, version)
        origin = version.run_id if version else None
        if origin and origin != run_id and (run := _active_run(client, origin)):
            text += f", from {_run_link(client, run)}"
        describe_run(client, run_id, {f"version-{digest(name)}": text}, may_add=is_news)
    except MissingError:  # A version outlives its run.
        pass


def best_by_run(versions: Iterable[Version]) -> dict[str, Version]:
    """The best version of each run, the best of all first."""
    best: dict[str, Version] = {}
    for version in best_first(versions):
        if version.run_id:
            best.setdefault(version.run_id, version)
    return best


def describe_model(client: Client, name: str) -> list[Version]:
    """Describe a model by its best version. This reads all of its versions, and returns them."""
    model = registered_model(client, name)
    versions = best_first(versions_of_model(client, model))
    if not versions:
        return []
    best, label = versions[0], f"Best of {counted(len(versions), 'version')}"
    # The list of models shows the first characters as they are, so those are plain.
    lines = [what_it_is(best.tags), "", _best_version(client, best, label)]
    if best.evidence.headline and Tag.METRIC in best.tags:
        objective = markdown_text(str(best.evidence.objective))
        newest = max(version.number for version in versions)  # Later ones may not update this.
        lines += ["", f"Ranked by {objective}, up to version {newest}."]
    if EXPORTED_FROM in best.tags:
        lines += ["", "Its versions are ONNX exports."]
    lines += _origin(client, best)
    before = model.description or ""
    if (after := with_parts(before, {"summary": "\n".join(lines)})) != before:
        client.update_registered_model(name, after)
    return versions


def describe_or_warn(client: Client, name: str, changed: Iterable[Version] = ()) -> None:
    """Show that versions were added, measured or deleted. That stands whether or not this works."""
    changed = list(changed)
    numbers = {version.number for version in changed}
    try:
        if (
            len(changed) == 1
            and changed[0].number >= LARGE_MODEL
            and not changed[0].evidence.ranking
        ):
            show_scores(client, changed[0])
            return
        versions = describe_model(client, name)
        for version in versions:
            if version.number in numbers:
                show_scores(client, version)
        _link_runs_again(client, name, changed, versions)
    except Exception as error:
        warn(f"The description of {name!r} is out of date: {error}")


def _link_runs_again(
    client: Client, name: str, changed: Iterable[Version], versions: list[Version]
) -> None:
    """Have the trials and the sweeps of some versions name the best that they now have."""
    best, sweeps = best_by_run(versions), {}
    rankings = {each.run_id: each.evidence.ranking for each in changed if each.evidence.ranking}
    for run_id, ranking in rankings.items():
        if run_id and (run := _active_run(client, run_id)):
            name_best_version(client, name, run_id, best.get(run_id), is_news=False)
            if PARENT_TAG in run.data.tags:
                sweeps[run.data.tags[PARENT_TAG]] = ranking
    for parent, ranking in sweeps.items():
        own = (each for each in versions if each.evidence.ranking == ranking)
        name_best_version(client, name, parent, next(own, None), is_news=False)


def _active_run(client: Client, run_id: str) -> Any:
    try:
        run = client.get_run(run_id)
    except (MissingError, ForbiddenError):
        return None
    return run if run.info.lifecycle_stage == "active" else None


def _run_link(client: Client, run: Any) -> str:
    info = run.info
    return ui_link(client, info.run_name, "experiments", info.experiment_id, "runs", info.run_id)


def _origin(client: Client, version: Version) -> list[str]:
    """Lines about the run that trained a version, unless that is gone."""
    run = _active_run(client, version.run_id) if version.run_id else None
    if run is None:
        return []
    params, link = run.data.params, _run_link(client, run)
    searched = re.findall(r'"([^"]+)"', run.data.tags.get("searched_params", ""))
    settings = ", ".join(f"{key} = {params[key][:40]}" for key in searched[:8] if key in params)
    return [
        "",
        f"From the run {link}" + (f", with {markdown_text(settings)}." if settings else "."),
    ]
