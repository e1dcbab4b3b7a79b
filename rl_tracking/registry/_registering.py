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
    link_logged_model,
    log_model_metrics,
    upload_logged_model,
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
    source = upload_logged_model(
        client,
        upload.folder,
        experiment_id=upload.experiment_id,
        run_id=upload.run_id,
        path=upload.path,
        params=upload.params,
        tags={tag: tags[tag] for tag in _SHOWN_TAGS if tag in tags},
        step=_step_of(tags),
        check_upload=check_upload,
    )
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


def _step_of(tags: Mapping[str, str]) -> int:
    step = tags.get("env_steps") or tags.get("training_iteration", "")
    return int(step) if step.isdecimal() else 0


def show_scores(client: Client, version: Version) -> None:
    """Give a version's logged model its scores, for the Models tab. Safe to repeat."""
    evidence, step, points = version.evidence, _step_of(version.tags), {}
    # An export has its source's score, and would stand in the ranking a second time.
    if not (evidence.headline and version.run_id) or EXPORTED_FROM in version.tags:
        return
    if evidence.trained:
        points[Tag.SCORE] = evidence.trained.value, version.created_ms, step
    if contest := evidence.headline.contest:
        # The tab shows the first point of the last step, so a new headline needs a later one.
        last_step = step + len(evidence.placed) - 1
        points["eval_mean"] = evidence.headline.value, contest.time_ms, last_step
    log_model_metrics(client, version.source, version.run_id, points)


def create_version(
    client: Client, name: str, source: str, run_id: str | None, tags: Mapping[str, str]
) -> Version:
    """Make a version of files that MLflow already has."""
    created = version_from(create_model_version(client, name, source, run_id, folded(tags, {})), ())
    return replace(created, tags={**tags, **created.tags})  # Some hosts reply without them.
