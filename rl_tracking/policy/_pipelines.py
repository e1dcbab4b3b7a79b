"""Rebuild a checkpoint's two connector pipelines, with their statistics frozen."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES

from rl_tracking.errors import CheckpointError
from rl_tracking.policy._config import read_config, read_settings
from rl_tracking.policy._layout import (
    CONSTRUCTOR,
    ENV_TO_MODULE,
    MODULE_TO_ENV,
    MODULES,
    PIPELINES,
    pipeline_parent,
)
from rl_tracking.policy._pickles import absent_name, read, read_spaces_only, read_state
from rl_tracking.policy._seating import Seating
from rl_tracking.results import evaluation_overrides, trained_modules
from rl_tracking.rllib import freeze_filter


def load_pipelines(checkpoint: Path) -> tuple[Any, Any]:
    """The env-to-module and the module-to-env pipeline."""
    parent = pipeline_parent(checkpoint)
    if parent is None:
        return _for_offline_algorithm(checkpoint)
    return _load(checkpoint, parent / ENV_TO_MODULE), _load(checkpoint, parent / MODULE_TO_ENV)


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
    return Seating(
        {agent: (space, actions.get(agent)) for agent, space in observations.items()},
        by_id,
        trained_modules(usable, by_id),
        training if callable(training) else first_mapping(env_to_module),
        _missing(name) if (name := absent_name(evaluation)) else evaluation,
    )


def _missing(name: str) -> Any:
    def refuse(*_: Any) -> NoReturn:
        raise CheckpointError(
            f"The policy_mapping_fn of evaluation_config, {name}, cannot be imported here. Put "
            "its code on PYTHONPATH, or choose who plays with module=."
        )

    return refuse


def _load(checkpoint: Path, folder: Path) -> Any:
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
        pipeline = _from_config(read_config(checkpoint), folder.name, spaces)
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
    config = read_config(checkpoint)
    if not config.is_offline:
        raise CheckpointError(
            f"The checkpoint is incomplete: {checkpoint / 'env_runner' / ENV_TO_MODULE} is missing."
        )
    stored = read(checkpoint / MODULES / DEFAULT_MODULE_ID / CONSTRUCTOR)
    _, module = stored["ctor_args_and_kwargs"]
    spaces = (
        config.observation_space or module["observation_space"],
        config.action_space or module["action_space"],
    )
    return _from_config(config, ENV_TO_MODULE, spaces), _from_config(config, MODULE_TO_ENV, spaces)
