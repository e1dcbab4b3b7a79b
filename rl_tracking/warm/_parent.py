"""What a new run takes from the checkpoint that it trains on from, as plain data."""

import math
from collections.abc import Callable, Mapping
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

SCALING = ("normalize_actions", "clip_actions")


@dataclass(frozen=True)
class _Kind:
    metric: str
    variables: str  # The learner's attribute, with a tensor for each module
    stored_as: Callable[[float], float] = float


# By the setting that has the initial value
_KINDS = {
    "initial_alpha": _Kind("alpha_value", "curr_log_alpha", math.log),
    "kl_coeff": _Kind("curr_kl_coeff", "curr_kl_coeffs_per_module"),
    "moving_average_sqd_adv_norm_start": _Kind(
        "moving_avg_sqd_adv_norm", "moving_avg_sqd_adv_norms_per_module"
    ),
}


@dataclass(frozen=True)
class Learned:
    """A number that a learner adapts beside a module's weights, such as SAC's temperature.

    RLlib does not save it. A checkpoint has it only as the last value of its metric.
    """

    setting: str  # The one that it started from
    initial: float
    last: float

    def replaces(self, config: Any) -> set[float]:
        """The values of the setting that ask for no new start: RLlib's default and the parent's."""
        default = vars(type(config)()).get(self.setting)
        return set() if default is None else {default, self.initial}

    def goes_on_in(self, config: Any) -> bool:
        return any(getattr(config, self.setting) == each for each in self.replaces(config))

    def give_to(self, learner: Any, module_id: str) -> None:
        kind = _KINDS[self.setting]
        config = learner.config.get_config_for_module(module_id)
        if hasattr(learner, kind.variables) and self.goes_on_in(config):
            # An optimiser may hold the tensor, so it stays the same object.
            tensor = getattr(learner, kind.variables)[module_id]
            tensor.data = tensor.data.float().fill_(kind.stored_as(self.last))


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
        networks[folder.name] = Network(
            weights=weights,
            acting=frozenset(own.state_dict()).intersection(weights),
            layers=layers_of(own),
            recipe=recipe_of(own),
            learned=_read_learned(state, settings, folder.name),
        )
    learner = read_state((checkpoint / MODULES).parent, "state") if with_optimizer else {}
    return Parent(
        networks=networks,
        optimizers=learner.get("optimizer", {}),
        spaces=(inference.observation_space, inference.action_space),
        connectors=dict(zip(PIPELINES, map(states_of, inference.pipelines), strict=True)),
        scaling=scaling_of(settings),
        looks_back=inference.may_look_back,
    )


def _read_learned(
    algorithm_state: Mapping[str, Any], settings: Mapping[str, Any], module_id: str
) -> list[Learned]:
    metrics = algorithm_state.get("metrics_logger", {}).get("stats", {})
    overrides = (settings.get("algorithm_config_overrides_per_module") or {}).get(module_id, {})
    learned = []
    for setting, kind in _KINDS.items():
        stats = metrics.get(f"learners--{module_id}--{kind.metric}", {})
        logged = [*(stats.get("latest_merged") or ()), *stats.get("values", ())]
        # From 0, none of them could ever grow again.
        usable = [float(value) for value in logged if 0 < value < math.inf]
        if usable and setting in settings:
            learned.append(Learned(setting, overrides.get(setting, settings[setting]), usable[-1]))
    return learned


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
