"""`export_policy`: from a stored policy to a checked file, and to a version of that."""

import os
import tempfile
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from gymnasium.envs.registration import EnvSpec
from pydantic import Field, StrictBool, StrictStr

from rl_tracking import flavor
from rl_tracking.errors import ArgumentError, CheckpointError, RLTrackingError
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation._playing import Playing, play_here
from rl_tracking.evaluation.episodes._env_choice import EnvChooser
from rl_tracking.evaluation.episodes._env_groups import STOCK_PACKAGES, Envs, SeparateEnvs
from rl_tracking.evaluation.episodes._episode import Episode
from rl_tracking.evaluation.episodes._making import EnvRecipe
from rl_tracking.packing import Code
from rl_tracking.policy import Inference, ModuleChoice, load_inference
from rl_tracking.registry import (
    check_model_name,
    fetch_with_version,
    give_stage_to_export,
    model_of_exports,
    register_export,
    require_model_of_exports,
    source_name,
    stage_named_in,
)
from rl_tracking.runtime import keep_onnx_runtime_quiet
from rl_tracking.scores import score_tags
from rl_tracking.store import connect
from rl_tracking.utils.notices import warn
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import printable_line
from rl_tracking.utils.validation import Whole, checked

if TYPE_CHECKING:
    from ray.tune import Checkpoint

    from rl_tracking.policy.export import Check, Draft

_Steps = Annotated[Whole, Field(ge=1), "give a number of steps, 1 or more"]
_Register = Annotated[StrictBool | StrictStr, "give True for NAME-onnx, or a model's name"]
_EnvConfig = Annotated[Mapping[Any, Any] | None, "give a dict"]


@dataclass(frozen=True)
class Export:
    """What `export_policy` wrote. `description` is also in the file."""

    path: Path
    description: dict[str, Any]
    model_uri: str | None  # Of its own version, if it was registered
    stage: str | None = None  # The stage that this version took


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
            ONNX flavor. A string registers it under that name. If `uri` names a stage, the new
            version takes that stage in its own model.
        tracking_uri: The MLflow store. By default MLflow's own.
        registry_uri: The model registry, if it is another store.

    Returns:
        The file's `path` and `description`, and its `model_uri` and `stage` if it was registered.
    """
    target = _target(path)
    limit = checked("max_episode_steps", max_episode_steps, _Steps)
    checked("env_config", env_config, _EnvConfig)
    _check_registration(uri, checked("register", register, _Register))
    missing = [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]
    if missing:
        raise RLTrackingError(
            f"Exporting needs {' and '.join(missing)}: pip install 'rl-tracking[onnx]'"
        )
    keep_onnx_runtime_quiet()
    from rl_tracking.policy.export import Draft, choose_seat, for_mlflow

    with tempfile.TemporaryDirectory(prefix="rl-tracking-") as scratch:
        folder, version = fetch_with_version(uri, Path(scratch), tracking_uri, registry_uri)
        source = version.uri if version else source_name(uri)
        name = model_of_exports(version.name) if register is True and version else str(register)
        if register:
            client = connect(tracking_uri, registry_uri, create=True)
            require_model_of_exports(client, name)
        asks_for_env = env is not False and (env is not None or env_config is not None)
        if asks_for_env:  # Else no secret can get into it.
            folder, _ = flavor.with_secrets(folder, Path(scratch), env_config)
        checkpoint, code = flavor.prepare(folder)
        inference = load_inference(checkpoint, code=code)
        seat = choose_seat(inference, module)
        origin = {
            "source": source,
            "source_version": version and version.number,
            # An untrained module has earned no score.
            "score": score_tags(version.tags) if version and seat.is_trained else {},
        }
        episodes = _CheckEpisodes(
            # The fast path shares its code with the graph, so it would share a fault too.
            inference.through_connectors(),
            EvaluationOptions(max_episode_steps=limit, module=seat.choice, opening_moves=0),
            checkpoint,
            code,
            env=None if env is True else env,
            env_config=env_config,
        )
        plays_env = asks_for_env or (env is None and _has_stock_env(checkpoint, code))
        try:
            with inference.own_code():
                draft = Draft(inference, seat, origin)
                result = _check(draft, episodes, plays_env=plays_env, needs_env=asks_for_env)
        except CheckpointError as error:
            raise CheckpointError(
                f"{source} cannot be exported: {error}. Nothing was written; load_model still "
                "runs it with Ray and torch."
            ) from error
    description = draft.describe(check=result)
    _write(draft.model.SerializeToString(), target)
    if not register:
        return Export(target, description, None)
    served = for_mlflow(draft.model)
    registered = register_export(client, name, draft.model, served, description, version)
    stage = stage_named_in(str(uri)) if version else None
    has_stage = version and stage and give_stage_to_export(client, registered, version, stage)
    return Export(target, description, registered.uri, stage if has_stage else None)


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


def _has_stock_env(checkpoint: Path, code: Code) -> bool:
    """Whether the env is safe to play unasked: only Gymnasium's or PettingZoo's code makes it."""
    try:
        choice = EnvChooser(None).choose(checkpoint, code, {})
        makers = [choice.maker]
        if isinstance(choice.maker, EnvSpec):
            specs = choice.maker, *choice.maker.additional_wrappers
            makers = [each.entry_point for each in specs]
        paths = [each if isinstance(each, str) else f"{each.__module__}." for each in makers]
        is_stock = all(path.startswith(STOCK_PACKAGES) for path in paths)
        return is_stock and EnvRecipe(choice, checkpoint, {}).is_plain
    except Exception:  # It has no env, or one whose code fails to import in any way.
        return False


@dataclass
class _CheckEpisodes:
    """The two places in which the original policy can play while the check listens."""

    inference: Inference
    options: EvaluationOptions
    checkpoint: Path
    code: Code
    env: Any
    env_config: Mapping[str, Any] | None

    @cached_property
    def recipe(self) -> EnvRecipe:
        choice = EnvChooser(self.env).choose(self.checkpoint, self.code, self.env_config or {})
        return EnvRecipe(choice, self.checkpoint, self.env_config or {})

    def in_the_env(self, seeds: range, check: "Check") -> Generator[Episode, None, None]:
        def watch(envs: Envs) -> None:
            envs.listener = check

        yield from play_here(self.recipe, self._seat, seeds, watch)

    def on_samples(self, seeds: range, check: "Check") -> Generator[Episode, None, None]:
        from rl_tracking.policy.export import sampled_env

        envs = SeparateEnvs([sampled_env(self.inference)], close=lambda: None)
        envs.listener = check
        yield from self._seat(envs).play(envs, seeds, slots=1)

    def _seat(self, envs: Envs) -> Playing:
        return Playing(self.inference, envs, self.options, as_loaded=True)


def _check(
    draft: "Draft", episodes: _CheckEpisodes, *, plays_env: bool, needs_env: bool
) -> dict[str, Any]:
    """The check's result, in the env if that can be played, and else on sampled observations."""
    from rl_tracking.policy.export import NotPlayedError

    limit = episodes.options.max_episode_steps
    if plays_env:
        try:
            result = draft.new_check().run(episodes.in_the_env, limit)
            return {"env": episodes.recipe.place.task.env} | result
        except NotPlayedError as error:
            reason = printable_line(masked(str(error)))
            if needs_env:
                raise ArgumentError(
                    f"The export cannot be checked in this env. {reason} Give another, or "
                    "env=False (--no-env) for sampled observations."
                ) from error.__cause__
            warn(
                "The export is checked on sampled observations, since its env cannot be played "
                f"here. {reason}"
            )
    try:
        return {"env": None} | draft.new_check().run(episodes.on_samples, limit)
    except NotPlayedError as error:
        raise CheckpointError(
            f"the policy fails on sampled observations, so check it in its env, with "
            f"env=True (--play) ({error})"
        ) from error.__cause__


def _write(data: bytes, target: Path) -> None:
    """Write a file whole or not at all, since a robot may be reading the one it replaces."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        unfinished = Path(scratch) / target.name
        unfinished.write_bytes(data)
        unfinished.replace(target)
