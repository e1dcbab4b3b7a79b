"""What a new run takes from the checkpoint that it trains on from, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.utils.filter import RunningStat

from rl_tracking.packing import Code
from rl_tracking.policy import (
    ALGORITHM_STATE,
    MODULE_STATE,
    MODULES,
    PIPELINES,
    load_inference,
    read_settings,
    read_spaces_only,
    read_state,
)
from rl_tracking.results import PlainConfig
from rl_tracking.warm._learned import Learned, read_learned

SCALING = ("normalize_actions", "clip_actions")


@dataclass(frozen=True)
class Network:
    """One module's weights, and what else makes it the function that it is."""

    weights: dict[str, Any]
    acting: frozenset[str]  # The names of the weights that choose actions
    layers: dict[str, list[str]]
    recipe: dict[str, str]
    learned: list[Learned]


@dataclass(frozen=True)
class Parent:
    """A checkpoint's state, without its counters and hyperparameters."""

    networks: dict[str, Network]
    optimizers: dict[str, Any]
    spaces: tuple[Any, Any]
    connectors: dict[str, dict[str, Any]]  # By pipeline and connector; most have an empty state
    scaling: dict[str, Any]
    looks_back: bool  # Whether a connector may need its counterpart in the learner, as frames do


def read_parent(checkpoint: Path, code: Code, *, with_optimizer: bool) -> Parent:
    inference = load_inference(checkpoint, code=code)
    module = inference.module
    acting = dict(module.items()) if inference.multi_agent else {DEFAULT_MODULE_ID: module}
    settings, state = read_settings(checkpoint), _algorithm_state(checkpoint)
    networks = {}
    for folder in sorted(each for each in (checkpoint / MODULES).iterdir() if each.is_dir()):
        own = acting.get(folder.name) or torch.nn.Module()  # A learner's own module does not act.
        weights = read_state(folder, MODULE_STATE)
        names = frozenset(own.state_dict()).intersection(weights)
        learned = read_learned(state, settings, folder.name)
        networks[folder.name] = Network(weights, names, layers_of(own), recipe_of(own), learned)
    learner = read_state((checkpoint / MODULES).parent, "state") if with_optimizer else {}
    return Parent(
        networks,
        learner.get("optimizer", {}),
        (inference.observation_space, inference.action_space),
        dict(zip(PIPELINES, map(states_of, inference.pipelines), strict=True)),
        scaling_of(settings),
        inference.may_look_back,
    )


def _algorithm_state(checkpoint: Path) -> Any:
    """Its metrics may hold any object of the author's, and only numbers are needed."""
    file = checkpoint / ALGORITHM_STATE
    return read_spaces_only(file) if file.exists() else read_state(checkpoint, file.stem)


def layers_of(module: Any) -> dict[str, list[str]]:
    """The kinds of layers in each stack. Weights alone would fit any activation."""
    return {
        name: [type(layer).__name__ for layer in part]
        for name, part in module.named_modules()
        if isinstance(part, torch.nn.Sequential)
    }


def recipe_of(module: Any) -> dict[str, str]:
    """A module's class and settings as text. Some come from the algorithm, as DQN's `dueling`."""
    settings = getattr(module, "model_config", None)
    texts = PlainConfig(settings if isinstance(settings, Mapping) else {}).data.items()
    return {"class": type(module).__name__} | {name: repr(value) for name, value in texts}


def states_of(pipeline: Any) -> dict[str, Any]:
    return {
        type(each).__name__: _with_nothing_to_merge(each.get_state())
        for each in pipeline.connectors
    }


def scaling_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings.get(name) for name in SCALING}


def _with_nothing_to_merge(state: Any) -> Any:
    """A filter's state with nothing left to merge, or each runner would add that again."""
    for agent in state.values() if isinstance(state, dict) else ():
        if isinstance(agent, dict) and "running_stats" in agent:
            for stats in agent["running_stats"]:
                blank = RunningStat(RunningStat.from_state(stats).shape).to_state()
                stats.update({name: value for name, value in blank.items() if "delta" in name})
    return state
