"""`export_policy`: from a stored policy to a checked file, and to a version of that."""

import json
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, StrictBool, StrictStr

from rl_tracking import flavor
from rl_tracking.errors import ArgumentError, CheckpointError, FormatError, RLTrackingError
from rl_tracking.evaluation import EvaluationOptions
from rl_tracking.export._seat import Seat, choose_seat
from rl_tracking.export._stock import has_stock_env
from rl_tracking.packing import Code
from rl_tracking.policy import ModuleChoice, load_inference
from rl_tracking.registry import (
    Version,
    check_model_name,
    fetch_with_version,
    register_export,
    require_model_of_exports,
)
from rl_tracking.runtime import (
    METADATA_KEY,
    ExportedPolicy,
    describe_export,
    keep_onnx_runtime_quiet,
)
from rl_tracking.scores import score_tags
from rl_tracking.store import connect
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import shortened
from rl_tracking.utils.validation import Whole, checked

if TYPE_CHECKING:
    from ray.tune import Checkpoint

    from rl_tracking.evaluation import EnvRecipe
    from rl_tracking.policy import Inference

_Steps = Annotated[Whole, Field(ge=1), "give a number of steps, 1 or more"]
_Register = Annotated[StrictBool | StrictStr, "give True for NAME-onnx, or a model's name"]
_EnvConfig = Annotated[Mapping[Any, Any] | None, "give a dict"]


@dataclass(frozen=True)
class Export:
    """What `export_policy` wrote. `description` is also in the file."""

    path: Path
    description: dict[str, Any]
    model_uri: str | None  # Of its own version, if it was registered


def export_policy(
    uri: "str | os.PathLike[str] | Checkpoint",
    path: str | os.PathLike[str],
    *,
    module: ModuleChoice = None,
    env: Any = None,
    env_config: Mapping[str, Any] | None = None,
    max_episode_steps: int = 10_000,
    register: bool | str = False,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
) -> Export:
    """Write a policy as one ONNX graph, from the env's raw observation to its greedy action.

    The graph must first choose the policy's actions over whole episodes. If it does not, or if a
    connector or module cannot be expressed, a `CheckpointError` names it and nothing is written.

    Args:
        uri: Whatever `load_model` takes.
        path: The .onnx file. One that exists is replaced.
        module: Of a multi-agent policy, the module id, or `{agent: module}` for one agent's
            filter. By default, the one that was trained.
        env: The env for the check: True for the checkpoint's, or another as for
            `evaluate_checkpoints`. False checks on sampled observations. So does the default,
            unless the env is Gymnasium's or PettingZoo's own, since yours may be a robot.
        env_config: Overrides keys of that env's config, and asks for the env to be played.
        max_episode_steps: The check cuts longer episodes.
        register: True registers the file of `models:/NAME/...` as the model NAME-onnx, in MLflow's
            ONNX flavor. A string registers it under that name.
        tracking_uri: The MLflow store. By default MLflow's own.
        registry_uri: The model registry, if it is another store.

    Returns:
        The file's `path` and `description`, and its `model_uri` if it was registered.
    """
    target = _target(path)
    limit = checked("max_episode_steps", max_episode_steps, _Steps)
    checked("env_config", env_config, _EnvConfig)
    _check_registration(uri, checked("register", register, _Register))
    if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
        raise RLTrackingError(
            f"Exporting needs {' and '.join(missing)}: pip install 'rl-tracking[onnx]'"
        )
    keep_onnx_runtime_quiet()
    with tempfile.TemporaryDirectory(prefix="rl-tracking-") as scratch:
        folder, version = fetch_with_version(uri, Path(scratch), tracking_uri, registry_uri)
        source = version.uri if version else masked(str(getattr(uri, "path", uri)))
        name = shortened(f"{version.name}-onnx") if register is True and version else str(register)
        if register:
            client = connect(tracking_uri, registry_uri, create=True)
            require_model_of_exports(client, name)
        is_asked = env is not None or env_config is not None
        if is_asked and env is not False:  # Else no secret can get into it.
            folder, _ = flavor.with_secrets(folder, Path(scratch), env_config)
        checkpoint, code = flavor.prepare(folder)
        inference = load_inference(checkpoint, code=code)
        seat = choose_seat(inference, module)
        recipe = cache(partial(_recipe, checkpoint, code, None if env is True else env, env_config))
        plays = env is not False and (is_asked or has_stock_env(checkpoint, code))
        check = {
            "rules": EvaluationOptions(
                max_episode_steps=limit, module=seat.choice, opening_moves=0
            ),
            "recipe": recipe if plays else None,
            "must_use_env": is_asked,
        }
        try:
            with inference.own_code():
                model, description = _checked_model(
                    inference, seat, _facts(source, version, seat), check
                )
        except CheckpointError as error:
            raise CheckpointError(
                f"{source} cannot be exported: {error}. Nothing was written; load_model still "
                "runs it with Ray and torch."
            ) from error
    _write(model.SerializeToString(), target)
    if not register:
        return Export(target, description, None)
    from rl_tracking.export._guard import for_mlflow

    registered = register_export(client, name, model, for_mlflow(model), description, version)
    return Export(target, description, registered.uri)


def _target(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        raise ArgumentError(
            f"path={masked(repr(path))} is no local path. Give one such as policy.onnx."
        )
    target = Path(path).expanduser().absolute()
    if target.suffix.lower() != ".onnx" or target.is_dir():
        raise ArgumentError(
            f"{path} must name a file that ends in .onnx, by which load_model knows an export."
        )
    nearest = next(folder for folder in target.parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ArgumentError(f"{path} cannot be written, since {nearest} is no writable folder.")
    return target


def _check_registration(uri: Any, register: bool | str) -> None:
    if isinstance(register, str):
        check_model_name(register)
    elif register and not (isinstance(uri, str) and uri.startswith("models:/")):
        raise ArgumentError(
            "Only a models:/ URI has a NAME for NAME-onnx. Export one, or name the new model: "
            "register='my-policy-onnx' (--register-as)."
        )


def _facts(source: str, version: Version | None, seat: Seat) -> dict[str, Any]:
    """What the file says of its origin. An untrained module has earned no score."""
    return {
        "source": source,
        "source_version": version and version.number,
        "score": score_tags(version.tags) if version and seat.is_trained else {},
        "module": seat.module,
        "agents": None if seat.module is None else list(map(str, seat.agents)),
    }


def _recipe(checkpoint: Path, code: Code, env: Any, config: Any) -> "EnvRecipe":
    from rl_tracking.evaluation import EnvChooser, EnvRecipe

    return EnvRecipe(EnvChooser(env, config).choose(checkpoint, code), checkpoint, config or {})


def _checked_model(
    inference: "Inference", seat: Seat, facts: Mapping[str, Any], terms: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    from rl_tracking.export._check import Check
    from rl_tracking.export._checking import check_export
    from rl_tracking.export._graph import build_graph

    compiled = inference.compiler.for_export(seat.module, seat.known_as)
    model = build_graph(compiled)
    describe = partial(describe_export, compiled.runner.signature, **facts)
    stored = model.metadata_props.add(key=METADATA_KEY, value=json.dumps(describe()))
    try:
        exported = ExportedPolicy(model.SerializeToString())
    except FormatError as error:
        name = type(compiled.runner.module).__name__
        raise CheckpointError(
            f"ONNX Runtime cannot run the module {name}: {error.__cause__}"
        ) from error
    # The fast path shares its code with the graph, so it would share a fault too.
    reference = inference.through_connectors()
    result = check_export(partial(Check, compiled, exported, seat.agents), reference, **terms)
    description = describe(check=result)
    stored.value = json.dumps(description)
    return model, description


def _write(data: bytes, target: Path) -> None:
    """Write a file whole or not at all, since a robot may be reading the one it replaces."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        (draft := Path(scratch) / target.name).write_bytes(data)
        draft.replace(target)
