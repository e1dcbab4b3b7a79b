"""Gives a learner its parent's weights and optimiser state. This runs where the learner is."""

from typing import Any

import numpy as np
import torch
import tree

from rl_tracking.utils.text import listed
from rl_tracking.warm._fitting import Misfits, likely_causes, network_misfits
from rl_tracking.warm._learned import set_learned
from rl_tracking.warm._parent import Parent


def start_learner(learner: Any, parent: Parent) -> Misfits:
    misfits, modules = Misfits(), {name: m.unwrapped() for name, m in learner.module.items()}
    shared = [name for name in modules if name in parent.networks]
    if not shared:
        misfits.errors.append(
            f"Its modules are {listed(list(parent.networks))}, and this config's are "
            f"{listed(list(modules))}. Modules are matched by their ids."
        )
    elif fresh := sorted(modules.keys() - shared):
        misfits.warnings.append(f"It has no module {listed(fresh)}, which starts untrained.")
    for name in shared:
        network, module = parent.networks[name], modules[name]
        if misfit := next(network_misfits(network, module, _target_weights(module)), None):
            causes = likely_causes(network, module)
            misfits.errors.append(f"The networks of {name!r} differ: {misfit}.{causes}")
    for name in () if misfits.errors else shared:
        weights = parent.networks[name].weights
        modules[name].set_state(weights)
        if not _target_weights(modules[name]) <= weights.keys():
            for main, target in modules[name].get_target_network_pairs():
                target.load_state_dict(main.state_dict())
        for learned in parent.networks[name].learned:
            set_learned(learner, name, learned)
        if parent.optimizers and not _start_optimizers(learner, name, parent):
            misfits.warnings.append(f"Its optimiser does not fit that of {name!r}, which is new.")
    return misfits


def _target_weights(module: Any) -> set[str]:
    """The weights of target networks, which a parent of another algorithm lacks."""
    pairs: list[Any] = getattr(module, "get_target_network_pairs", list)()
    places = [f"{name}." for name, part in module.named_modules() for _, t in pairs if part is t]
    return {name for name in module.state_dict() if name.startswith(tuple(places))}


def _start_optimizers(learner: Any, module_id: str, parent: Parent) -> bool:
    """Load what the optimisers have gathered. Their settings, such as `lr`, stay as they are."""
    all_fit = True
    for name, optimizer in learner.get_optimizers_for_module(module_id):
        stored = parent.optimizers.get(f"{module_id}_{name}", {}).get("state")
        if stored is None or not _fits(stored, optimizer):
            all_fit = False
        else:
            gathered = tree.map_structure(_tensor, stored["state"])
            optimizer.load_state_dict(optimizer.state_dict() | {"state": gathered})
    return all_fit


def _fits(stored: dict[str, Any], optimizer: Any) -> bool:
    """Whether it is of the same kind, for parameters of the same shapes."""
    shapes = [tuple(each.shape) for group in optimizer.param_groups for each in group["params"]]
    count = sum(len(group["params"]) for group in stored["param_groups"])
    kinds = [_kind(groups[0]) for groups in (stored["param_groups"], optimizer.param_groups)]
    return (count, kinds[0]) == (len(shapes), kinds[1]) and all(
        np.shape(value) in ((), shapes[index])
        for index, values in stored["state"].items()
        for value in values.values()
    )


def _kind(settings: dict[str, Any]) -> set[str]:
    """The settings that tell torch's optimisers apart. A checkpoint does not name their class."""
    return settings.keys() & {"betas", "amsgrad", "momentum", "alpha", "nesterov", "rho"}


def _tensor(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, np.ndarray | np.generic) else value
