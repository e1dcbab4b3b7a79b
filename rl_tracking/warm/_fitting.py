"""How a new run differs from its parent: what keeps it from starting, and what is worth a word."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_tracking.runtime import leaves
from rl_tracking.utils.text import listed
from rl_tracking.warm._parent import Network, Parent, layers_of, recipe_of


@dataclass
class Misfits:
    """Sentences in which "it" is the parent."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _shapes_and_choices(space: Any) -> list[Any]:
    """All about a space that decides what a network's inputs and outputs stand for."""
    found = []
    for route, leaf in leaves(space):
        choices = getattr(leaf, "nvec", getattr(leaf, "n", ()))
        found.append((route, type(leaf), leaf.shape, np.ravel(choices).tolist()))
    return found


def _have_same_bounds(one: Any, other: Any) -> bool:
    boxes = ([leaf for _, leaf in leaves(s) if isinstance(leaf, spaces.Box)] for s in (one, other))
    return all(np.allclose([a.low, a.high], [b.low, b.high]) for a, b in zip(*boxes, strict=True))


def compare_spaces(theirs: Any, ours: Any, config: Any, misfits: Misfits) -> None:
    is_multi_agent, is_scaled = config.is_multi_agent, config.normalize_actions
    for kind, old, new in zip(("observation", "action"), theirs, ours, strict=True):
        pairs = {"": (old, new)}
        if is_multi_agent and isinstance(old, spaces.Dict) and isinstance(new, spaces.Dict):
            pairs = {f" of agent {a!r}": (old[a], new[a]) for a in new if a in old.spaces}
        for whose, (before, now) in pairs.items():
            sentence = f"Its {kind} space{whose} is {before}, and this env's is {now}."
            if _shapes_and_choices(before) != _shapes_and_choices(now):
                misfits.errors.append(sentence)
            elif kind == "action" and is_scaled and not _have_same_bounds(before, now):
                misfits.errors.append(
                    f"{sentence} The same weights would give other actions. If they are to be "
                    "stretched over the new range, wrap the env in gymnasium.wrappers."
                    "RescaleAction with the old bounds."
                )


def compare_connectors(
    theirs: Mapping[str, Any], ours: Mapping[str, Any], misfits: Misfits
) -> None:
    for name in sorted(theirs.keys() ^ ours.keys()):
        sentence = (
            f"It has the connector {name}, and this config does not."
            if name in theirs
            else f"This config has the connector {name}, and it does not."
        )
        # Weights that were trained on filtered observations mean nothing without them.
        has_state = theirs.get(name) or ours.get(name)
        (misfits.errors if has_state else misfits.warnings).append(sentence)


def compare_networks(parent: Parent, modules: Mapping[str, Any], misfits: Misfits) -> None:
    shared = [name for name in modules if name in parent.networks]
    fresh = sorted(modules.keys() - shared)
    if not shared:
        misfits.errors.append(
            f"Its modules are {listed(list(parent.networks))}, and this config's are "
            f"{listed(list(modules))}. Modules are matched by their ids."
        )
    elif fresh:
        misfits.warnings.append(f"It has no module {listed(fresh)}, which starts untrained.")
    for name in shared:
        network, module = parent.networks[name], modules[name]
        misfit = next(_network_misfits(network, module), None)
        if misfit:
            causes = _likely_causes(network, module)
            misfits.errors.append(f"The networks of {name!r} differ: {misfit}.{causes}")


def _network_misfits(theirs: Network, module: Any) -> Iterator[str]:
    """Why the parent's weights do not fit a module."""
    ours = {name: tuple(np.shape(value)) for name, value in module.get_state().items()}
    shapes = {name: tuple(np.shape(value)) for name, value in theirs.weights.items()}
    for name in ours:
        if shapes.get(name, ours[name]) != ours[name]:
            yield f"its {name} has the shape {shapes[name]}, and this one's has {ours[name]}"
    lacking = sorted(ours.keys() - shapes.keys() - target_weights(module))
    if lacking:
        yield f"it has no weights for {listed(lacking, 3)}"
    unused = sorted(theirs.acting - ours.keys())
    if unused:
        yield f"this one has no place for its {listed(unused, 3)}"
    for name, layers in layers_of(module).items():
        if theirs.layers.get(name, layers) != layers:
            yield f"its {name} has the layers {theirs.layers[name]}, and this one's has {layers}"


def _likely_causes(theirs: Network, module: Any) -> str:
    """The settings in which two networks differ, as a sentence."""
    ours = recipe_of(module)
    names = [name for name, value in theirs.recipe.items() if ours.get(name, value) != value]
    if "class" in names:
        return f" It is a {theirs.recipe['class']}, and this one a {ours['class']}."
    causes = [f"{name}={theirs.recipe[name]} (here {ours[name]})" for name in names]
    return f" It has {listed(causes)}." if causes else ""


def target_weights(module: Any) -> set[str]:
    """The weights of target networks, which a parent of another algorithm lacks."""
    pairs: list[Any] = getattr(module, "get_target_network_pairs", list)()
    places = [f"{name}." for name, part in module.named_modules() for _, t in pairs if part is t]
    return {name for name in module.state_dict() if name.startswith(tuple(places))}


def optimizer_fits(stored: dict[str, Any], optimizer: Any) -> bool:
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
