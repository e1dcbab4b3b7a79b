"""A checkpoint's RLModule for inference only, and its two pipelines with frozen statistics."""

import logging
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn
from zlib import crc32

import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES

from rl_tracking.errors import CheckpointError
from rl_tracking.policy._checkpoint import (
    CONSTRUCTOR,
    ENV_TO_MODULE,
    MODULE_STATE,
    MODULE_TO_ENV,
    MODULES,
    PIPELINES,
    env_spaces,
    pipeline_parent,
    read_settings,
)
from rl_tracking.policy._seating import Seating
from rl_tracking.policy._unpickling import (
    absent_name,
    read,
    read_spaces_only,
    read_state,
    read_tolerantly,
)
from rl_tracking.results import evaluation_overrides, trained_modules
from rl_tracking.rllib import bare_inference_of, freeze_filter

_nn = torch.nn
_LAYERS_OF_ONE_DTYPE = _nn.Linear, _nn.Conv1d, _nn.Conv2d, _nn.Conv3d, _nn.RNNBase, _nn.RNNCellBase


def load_module(checkpoint: Path, multi_agent: bool, only: Collection[str] | None = None) -> Any:
    """The module; for several agents, the one that holds them all, or `only` some."""
    root = checkpoint / MODULES
    if not multi_agent:
        module = _build_module(read(root / DEFAULT_MODULE_ID / CONSTRUCTOR))
        _restore_weights(module, root / DEFAULT_MODULE_ID)
        return module

    stored = read(root / CONSTRUCTOR)
    _, options = stored["ctor_args_and_kwargs"]
    # Each module's own file has its class; the list in the root may name a learner's wrapper.
    specs = {
        module_id: _module_spec(root / module_id)
        for module_id, spec in options["rl_module_specs"].items()
        if not spec.learner_only and (only is None or module_id in only)
    }
    modules = _build_module(stored, rl_module_specs=specs)
    for module_id in specs:
        _restore_weights(modules[module_id], root / module_id)
    return modules


def weights_id(module: Any) -> int:
    """Marks a state as this module's. It is a checksum of a sample from each of the weights."""
    if hasattr(module, "items"):
        return sum(weights_id(each) for _, each in module.items()) % 2**32
    number = 0
    for weight in getattr(module, "state_dict", dict)().values():
        with suppress(AttributeError, RuntimeError, TypeError, ValueError):  # Sparse, or no tensor
            sample = weight.flatten()[:: weight.numel() // 1000 + 1]
            number = crc32(sample.double().numpy().tobytes(), number)
    return number


def inference_method(module: Any) -> Any:
    """The fastest method that infers. Our modules are in eval mode already."""
    if type(module).forward_inference is TorchRLModule.forward_inference:
        return bare_inference_of(module)
    return module.forward_inference


def _build_module(stored: dict[str, Any], **overrides: Any) -> Any:
    arguments, options = stored["ctor_args_and_kwargs"]
    if "inference_only" in options:
        overrides["inference_only"] = True
    # RLModule's constructor warns about an argument that it passes itself.
    logger = logging.getLogger("ray._common.deprecation")
    logger.addFilter(_is_not_about_module_config)
    try:
        module = stored["class"](*arguments, **{**options, **overrides})
    finally:
        logger.removeFilter(_is_not_about_module_config)
    if isinstance(module, torch.nn.Module):
        module.cpu()  # Its own code may have chosen a GPU. RLlib's runners move it too.
        module.eval()  # Else every forward pass switches it there and back.
    return module


def _is_not_about_module_config(record: logging.LogRecord) -> bool:
    return "RLModuleConfig" not in record.getMessage()


def _module_spec(folder: Path) -> Any:
    stored = read(folder / CONSTRUCTOR)
    _, options = stored["ctor_args_and_kwargs"]
    names = ("observation_space", "action_space", "model_config", "catalog_class")
    return RLModuleSpec(
        module_class=stored["class"],
        inference_only=True,
        **{name: options.get(name) for name in names},
    )


def _restore_weights(module: Any, folder: Path) -> None:
    state = read_state(folder, MODULE_STATE)
    try:
        module.set_state(state)
    except Exception as error:  # A module may have its own `set_state`.
        raise CheckpointError(
            f"The weights in {folder} do not fit {type(module).__name__}; "
            f"has the class changed since training? {error}"
        ) from error
    layers = module.modules() if isinstance(module, torch.nn.Module) else ()
    for layer in layers:
        if isinstance(layer, _LAYERS_OF_ONE_DTYPE):
            _TakePrecision(layer)


class _TakePrecision:
    """Gives a layer the precision of its first input.

    A checkpoint does not say that a callback had called `half()`: its weights are always float32.
    """

    def __init__(self, layer: Any) -> None:
        self._hook = layer.register_forward_pre_hook(self)

    def __call__(self, layer: Any, inputs: tuple[Any, ...]) -> None:
        is_float = inputs and torch.is_tensor(inputs[0]) and inputs[0].is_floating_point()
        if is_float and not torch.is_autocast_enabled("cpu"):
            layer.to(inputs[0].dtype)
        self._hook.remove()


def load_pipelines(checkpoint: Path) -> tuple[Any, Any]:
    """The env-to-module and the module-to-env pipeline."""
    parent = pipeline_parent(checkpoint)
    if parent is None:
        return _for_offline_algorithm(checkpoint)
    to_module, to_env = (_load_pipeline(checkpoint, parent / name) for name in PIPELINES)
    return to_module, to_env


def recipe_of_pipelines(checkpoint: Path) -> bytes:
    """Bytes that are equal only for pipelines with the same connectors and spaces."""
    parent = pipeline_parent(checkpoint) or checkpoint
    files = (parent / name / CONSTRUCTOR for name in PIPELINES)
    return b"".join(file.read_bytes() for file in files if file.is_file())


def first_mapping(env_to_module: Any) -> Any:
    """The function from agent to module that training began with, or None for a single agent."""
    _, options = env_to_module.get_ctor_args_and_kwargs()
    found = [kwargs.get("agent_to_module_mapping_fn") for _, _, kwargs in options["connectors"]]
    return next(filter(None, found), None)


def load_seating(checkpoint: Path, env_to_module: Any, modules: Any) -> Seating:
    # Self-play replaces the mapping in the config only. A config can need code that acting does
    # not need, such as the env's imports.
    try:
        settings = read_settings(checkpoint)
    except CheckpointError:
        settings = read_settings(checkpoint, read_spaces_only)
    usable = {name: value for name, value in settings.items() if not absent_name(value)}
    training = usable.get("policy_mapping_fn")
    evaluation = evaluation_overrides(usable).get("policy_mapping_fn")
    spaces = env_to_module.input_observation_space, env_to_module.input_action_space
    observations, actions = (dict(each) if isinstance(each, Mapping) else {} for each in spaces)
    by_id = dict(modules.items())
    absent = absent_name(evaluation)
    return Seating(
        spaces={agent: (space, actions.get(agent)) for agent, space in observations.items()},
        modules=by_id,
        trained=trained_modules(usable, by_id),
        training=training if callable(training) else first_mapping(env_to_module),
        evaluation=_missing(absent) if absent else evaluation,
    )


def _missing(name: str) -> Any:
    def refuse(*_: Any) -> NoReturn:
        raise CheckpointError(
            f"The policy_mapping_fn of evaluation_config, {name}, cannot be imported here. Put "
            "its code on PYTHONPATH, or choose who plays with module=."
        )

    return refuse


def _load_pipeline(checkpoint: Path, folder: Path) -> Any:
    stored = read(folder / CONSTRUCTOR)
    spaces, options = stored["ctor_args_and_kwargs"]
    recipes = options["connectors"]
    if all(_arguments_were_recorded(kind) for kind, _, _ in recipes):
        recipes = [(kind, args, _on_cpu(kwargs)) for kind, args, kwargs in recipes]
        # Each connector calls `inspect.stack()`, which searches all modules for every frame that
        # has no source file, as in a notebook or a Ray worker. A new thread has no such frames.
        with ThreadPoolExecutor(1) as thread:
            pipeline = thread.submit(stored["class"], *spaces, connectors=recipes).result()
        # Hands the spaces down the pipeline.
        pipeline.input_observation_space, pipeline.input_action_space = spaces
    else:
        pipeline = _from_config(
            AlgorithmConfig.from_state(read_settings(checkpoint)), folder.name, spaces
        )
    for connector in pipeline.connectors:
        if connector.get_state():
            connector.set_state(read_state(folder / type(connector).__name__, "state"))
        _freeze(connector)
    return pipeline


def _arguments_were_recorded(kind: Any) -> bool:
    """Whether RLlib recorded a connector's own arguments, and not those of a base class."""
    if kind.get_ctor_args_and_kwargs is not ConnectorV2.get_ctor_args_and_kwargs:
        return True
    between = kind.__mro__[1 : kind.__mro__.index(ConnectorV2)]
    return not any("__init__" in vars(base) for base in between)


def _on_cpu(options: dict[str, Any]) -> dict[str, Any]:
    overrides = {"device": "cpu", "pin_memory": False}
    return {name: overrides.get(name, value) if value else value for name, value in options.items()}


def _freeze(connector: Any) -> None:
    if isinstance(connector, MeanStdFilter) and not freeze_filter(connector):
        raise CheckpointError(
            "This release of Ray does not let MeanStdFilter be frozen, so its actions would drift. "
            "Install the release in the model's requirements.txt."
        )
    for inner in getattr(connector, "connectors", ()):  # A pipeline within the pipeline
        _freeze(inner)


def _from_config(config: Any, name: str, spaces: Any) -> Any:
    return getattr(config, f"build_{name}")(env=None, spaces={INPUT_ENV_SINGLE_SPACES: spaces})


def _for_offline_algorithm(checkpoint: Path) -> tuple[Any, Any]:
    config = AlgorithmConfig.from_state(read_settings(checkpoint))
    if not config.is_offline:
        raise CheckpointError(
            f"The checkpoint is incomplete: {checkpoint / 'env_runner' / ENV_TO_MODULE} is missing."
        )
    spaces = env_spaces(checkpoint, read_tolerantly)
    return _from_config(config, ENV_TO_MODULE, spaces), _from_config(config, MODULE_TO_ENV, spaces)
