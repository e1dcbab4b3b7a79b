"""Gives an algorithm that has just been built its parent's state."""

from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np
import torch
import tree

from rl_tracking.errors import ArgumentError, RLTrackingError
from rl_tracking.policy import ENV_TO_MODULE, PIPELINES
from rl_tracking.rllib import pipelines_of
from rl_tracking.utils.notices import warn
from rl_tracking.warm._fitting import (
    Misfits,
    compare_connectors,
    compare_networks,
    compare_spaces,
    optimizer_fits,
    target_weights,
)
from rl_tracking.warm._parent import Parent, scaling_of, states_of


def start_from(algorithm: Any, parent: Parent, uri: str) -> None:
    """Give a new algorithm its parent's state, or raise an error that says what differs."""
    misfits, pipelines = Misfits(), _pipelines(algorithm)
    cold = {name: states_of(pipeline) for name, pipeline in pipelines.items()}
    first = pipelines.get(ENV_TO_MODULE)
    if first:
        spaces = first.input_observation_space, first.input_action_space
        compare_spaces(parent.spaces, spaces, algorithm.config, misfits)
    for name, states in cold.items():
        compare_connectors(parent.connectors[name], states, misfits)
    for name, value in scaling_of(vars(algorithm.config)).items():
        if parent.scaling[name] != value:
            misfits.warnings.append(f"It has {name}={parent.scaling[name]}, unlike this config.")
    replies = algorithm.learner_group.foreach_learner(lambda each: _start_learner(each, parent))
    of_networks, *_ = [reply.get() for reply in replies]
    errors = misfits.errors + of_networks.errors
    if errors:
        with suppress(Exception):  # Nobody gets the algorithm, to stop its actors.
            algorithm.cleanup()
        raise ArgumentError(
            f"This config cannot train on from {uri}. {' '.join(errors)} Give the config the "
            "same. An env, module, model_config or connector that is unset is the version's."
        )
    for warning in misfits.warnings + of_networks.warnings:
        warn(f"Training on from {uri}. {warning}")

    warm = {name: _for_same_agents(parent.connectors[name], cold[name]) for name in cold}
    weights = algorithm.learner_group.get_state(components="learner/rl_module", inference_only=True)
    _set_on_runners(algorithm, warm | weights["learner"])
    # RLlib merges the remote runners' filters into a restored one.
    blank = {name: {each: own for each, own in cold[name].items() if own} for name in cold}
    _before_a_restore(algorithm, lambda: _set_on_runners(algorithm, blank))


def fail_unless_restored(algorithm: Any, error: RLTrackingError) -> None:
    """Have the first step raise, unless a restore comes first and makes the parent needless."""

    def step() -> None:
        raise error

    algorithm.step = step
    _before_a_restore(algorithm, lambda: vars(algorithm).pop("step", None))


def _before_a_restore(algorithm: Any, action: Callable[[], object]) -> None:
    def restore_from_path(*arguments: Any, **options: Any) -> Any:
        if not options.get("component"):
            del algorithm.restore_from_path
            action()
        return type(algorithm).restore_from_path(algorithm, *arguments, **options)

    algorithm.restore_from_path = restore_from_path


def _pipelines(algorithm: Any) -> dict[str, Any]:
    """The pipelines that the algorithm keeps itself. An offline algorithm may have none."""
    runner = algorithm.env_runner
    own = pipelines_of(runner) if runner else [getattr(algorithm, name, None) for name in PIPELINES]
    return {name: each for name, each in zip(PIPELINES, own, strict=True) if each is not None}


def _for_same_agents(theirs: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    """The parent's connector states for our agents. A filter refuses those of others."""

    def merged(old: Any, new: Any) -> Any:
        is_by_agent = all(
            isinstance(each, dict) and "running_stats" in each for each in new.values()
        )
        return {agent: old.get(agent, new[agent]) for agent in new} if new and is_by_agent else old

    return {name: merged(state, ours[name]) for name, state in theirs.items() if state}


def _set_on_runners(algorithm: Any, state: dict[str, Any]) -> None:
    """Set a state on every runner. RLlib's own sync would merge first, and would not wait."""
    for name, pipeline in _pipelines(algorithm).items():
        pipeline.set_state(deepcopy(state[name]))
    for group in filter(None, (algorithm.env_runner_group, algorithm.eval_env_runner_group)):
        group.foreach_env_runner(lambda runner: runner.set_state(deepcopy(state)))


def _start_learner(learner: Any, parent: Parent) -> Misfits:
    """Give a learner its parent's weights and optimiser state. This runs where the learner is."""
    misfits, modules = Misfits(), {name: m.unwrapped() for name, m in learner.module.items()}
    compare_networks(parent, modules, misfits)
    if misfits.errors:
        return misfits
    for name, module in modules.items():
        network = parent.networks.get(name)
        if network is None:
            continue
        module.set_state(network.weights)
        if not target_weights(module) <= network.weights.keys():
            for main, target in module.get_target_network_pairs():
                target.load_state_dict(main.state_dict())
        for learned in network.learned:
            learned.give_to(learner, name)
        if parent.optimizers and not _start_optimizers(learner, name, parent):
            misfits.warnings.append(f"Its optimiser does not fit that of {name!r}, which is new.")
    return misfits


def _start_optimizers(learner: Any, module_id: str, parent: Parent) -> bool:
    """Load what the optimisers have gathered. Their settings, such as `lr`, stay as they are."""
    all_fit = True
    for name, optimizer in learner.get_optimizers_for_module(module_id):
        stored = parent.optimizers.get(f"{module_id}_{name}", {}).get("state")
        if stored is None or not optimizer_fits(stored, optimizer):
            all_fit = False
        else:
            gathered = tree.map_structure(_tensor, stored["state"])
            optimizer.load_state_dict(optimizer.state_dict() | {"state": gathered})
    return all_fit


def _tensor(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, np.ndarray | np.generic) else value
