"""Registering a version. The sender, `log_model` and `register_best` all come through here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from rl_tracking.registry._cards import EXPORTED_FROM, write_card
from rl_tracking.registry._folded_tags import folded
from rl_tracking.registry._versions import Version, version_from
from rl_tracking.scores import Tag
from rl_tracking.store import (
    Client,
    StoreError,
    create_model_version,
    ensure_model,
    finish_logged_model,
    is_in_served_file_store,
    link_logged_model,
    log_model_metrics,
    logged_model_id,
    open_logged_model,
    upload_model,
)

MOST_MODEL_PARAMS = 100
_SHOWN_TAGS = (Tag.ENV, Tag.METRIC, Tag.MODE, "algorithm", "trial_id", "training_iteration")


@dataclass(frozen=True)
class ModelUpload:
    """A model folder on this machine, and the folder of a run that it stands for."""

    folder: Path
    kind: str  # Of its checkpoint
    experiment_id: str
    run_id: str
    artifact_uri: str
    path: str
    params: Mapping[str, str] = field(default_factory=dict)


def register_version(
    client: Client,
    name: str,
    upload: ModelUpload,
    tags: Mapping[str, str],
    *,
    model_exists: bool = False,
    check_upload: Callable[[], None] = lambda: None,
    on_card_error: Callable[[Exception], None] | None = None,
) -> Version:
    """Upload a model, make it a version of `name`, and describe it.

    The files go first, since MLflow would register a missing path too. `check_upload` may then
    raise to keep them from becoming a version. A version stands without its description, so
    `on_card_error` may take that error instead of the caller.
    """
    if not model_exists:
        ensure_model(client, name)
    source = _as_logged_model(client, upload, tags, check_upload)
    if source is None:
        path = upload_model(client, upload.run_id, upload.folder, upload.path)
        check_upload()
        source = f"{upload.artifact_uri}/{path}"
    version = create_version(client, name, source, upload.run_id, tags)
    try:
        write_card(client, version, upload.kind)
        link_logged_model(client, version.name, version.number, version.source)
    except StoreError as error:
        if on_card_error is None:
            raise
        on_card_error(error)
    return version


def _as_logged_model(
    client: Client,
    upload: ModelUpload,
    tags: Mapping[str, str],
    check_upload: Callable[[], None],
) -> str | None:
    """Upload a logged model, and return where its files are. None if the store has none."""
    shown = {tag: tags[tag] for tag in _SHOWN_TAGS if tag in tags}
    place = upload.experiment_id, upload.run_id, upload.path
    if (model := open_logged_model(client, *place, upload.params, shown)) is None:
        return None
    if model.status != "READY":
        client.log_model_artifacts(model.model_id, str(upload.folder))
        check_upload()
        finish_logged_model(client, model, _step_of(tags))
    return str(model.artifact_location)


def _step_of(tags: Mapping[str, str]) -> int:
    step = tags.get("env_steps") or tags.get("training_iteration", "")
    return int(step) if step.isdecimal() else 0


def show_scores(client: Client, version: Version) -> None:
    """Give a version's logged model its scores, for the Models tab. Safe to repeat."""
    evidence, model_id = version.evidence, logged_model_id(version.source)
    # An export has its source's score, and would stand in the ranking a second time.
    if not (evidence.headline and model_id and version.run_id) or EXPORTED_FROM in version.tags:
        return
    # Every server insists on the model's id for a local source.
    if version.source.startswith(("/", "file:")) and is_in_served_file_store(client, model_id):
        return
    step = _step_of(version.tags)
    if evidence.trained:
        point = evidence.trained.value, version.created_ms
        log_model_metrics(client, model_id, version.run_id, {Tag.SCORE: point}, step)
    if contest := evidence.headline.contest:
        # The tab shows the first point of the last step, so a new headline needs a later one.
        step += len(evidence.placed) - 1
        point = evidence.headline.value, contest.time_ms
        log_model_metrics(client, model_id, version.run_id, {"eval_mean": point}, step)


def create_version(
    client: Client, name: str, source: str, run_id: str | None, tags: Mapping[str, str]
) -> Version:
    """Make a version of files that MLflow already has."""
    created = version_from(create_model_version(client, name, source, run_id, folded(tags, {})), ())
    return replace(created, tags={**tags, **created.tags})  # Some hosts reply without them.
