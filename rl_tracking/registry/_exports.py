"""Registering an exported policy."""

import tempfile
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rl_tracking import flavor
from rl_tracking.errors import ArgumentError
from rl_tracking.registry._cards import EXPORT_KIND, EXPORTED_FROM
from rl_tracking.registry._descriptions import describe_or_warn
from rl_tracking.registry._holders import holder_of
from rl_tracking.registry._registering import ModelUpload, register_version
from rl_tracking.registry._stages import move_stage
from rl_tracking.registry._versions import Version, search_versions
from rl_tracking.store import Client, MissingError, end_run, experiment_id
from rl_tracking.utils.notices import warn
from rl_tracking.utils.text import shortened, storable

_ORIGIN_TAGS = ("algorithm", "trial_id", "training_iteration", "env_steps")


def require_model_of_exports(client: Client, name: str) -> None:
    """An export among checkpoints could take their stage, and can be neither played nor trained."""
    if any(EXPORTED_FROM not in version.tags for version in search_versions(client, name)):
        raise ArgumentError(
            f"The model {name!r} has versions that are not exports. Register this under a name of "
            "its own, with register='NAME' (--register-as)."
        )


def register_export(
    client: Client,
    name: str,
    model: Any,
    served: Any,
    description: Mapping[str, Any],
    source: Version | None,
) -> Version:
    """Make an ONNX model a version of `name`. Its files are its own, and outlive its source's."""
    texts = {
        EXPORTED_FROM: description["source"],
        "source_version": description["source_version"],
        "module": description["module"],
        "agents": ", ".join(description["agents"] or ()),
    }
    tags = {tag: shortened(storable(str(text)), 1000) for tag, text in texts.items() if text}
    tags |= {tag: source.tags[tag] for tag in _ORIGIN_TAGS if source and tag in source.tags}
    run = _run_for(client, name, source).info
    with tempfile.TemporaryDirectory(prefix="rl-tracking-") as scratch:
        flavor.save_export(model, served, folder := Path(scratch, "model"), run.run_id)
        path = f"onnx/{uuid.uuid4().hex[:8]}"
        upload = ModelUpload(
            folder, EXPORT_KIND, run.experiment_id, run.run_id, run.artifact_uri, path
        )
        version = register_version(client, name, upload, description["score"] | tags)
    describe_or_warn(client, name, [version])
    return version


def give_stage_to_export(client: Client, export: Version, source: Version, stage: str) -> bool:
    """Give an export the stage of its source, unless that has lost it during the export."""
    holder = holder_of(client, source.name, stage)
    if holder is None or holder.number != source.number:
        warn(f"{export.uri} gets no stage, since {source.uri} no longer holds {stage}.")
        return False
    move_stage(client, export.name, stage, export.number)
    return True


def _run_for(client: Client, name: str, source: Version | None) -> Any:
    """The run that trained it, unless that is gone or deleted. Else a new one."""
    try:
        run = client.get_run(source.run_id) if source and source.run_id else None
    except MissingError:
        run = None
    if run is None or run.info.lifecycle_stage != "active":
        run = client.create_run(experiment_id(client, name))
        end_run(client, run)
    return run
