"""How a new run differs from its parent: what keeps it from starting, and what is worth a word."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_tracking.runtime import leaves
from rl_tracking.utils.text import listed
from rl_tracking.warm._parent import Network, layers_of, recipe_of


@dataclass
class Misfits:
    """Sentences in which "it" is the parent."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _shapes_and_choices(space: Any) -> list[Any]:
    """All about a space that decides what a network's inputs and outputs stand for."""
    return [
        (
            route,
            type(leaf),
            leaf.shape,
            np.ravel(getattr(leaf, "nvec", getattr(leaf, "n", ()))).tolist(),
        )
        for route, leaf in leaves(space)
    ]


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


def network_misfits(theirs: Network, module: Any, optional: set[str]) -> Iterator[str]:
    """Why the parent's weights do not fit a module. It need not have the `optional` ones."""
    ours = {name: tuple(np.shape(value)) for name, value in module.get_state().items()}
    shapes = {name: tuple(np.shape(value)) for name, value in theirs.weights.items()}
    for name in ours:
        if shapes.get(name, ours[name]) != ours[name]:
            yield f"its {name} has the shape {shapes[name]}, and this one's has {ours[name]}"
    if lacking := sorted(ours.keys() - shapes.keys() - optional):
        yield f"it has no weights for {listed(lacking, 3)}"
    if unused := sorted(theirs.acting - ours.keys()):
        yield f"this one has no place for its {listed(unused, 3)}"
    for name, layers in layers_of(module).items():
        if theirs.layers.get(name, layers) != layers:
            yield f"its {name} has the layers {theirs.layers[name]}, and this one's has {layers}"


def likely_causes(theirs: Network, module: Any) -> str:
    """The settings in which two networks differ, as a sentence."""
    ours = recipe_of(module)
    names = [name for name, value in theirs.recipe.items() if ours.get(name, value) != value]
    if "class" in names:
        return f" It is a {theirs.recipe['class']}, and this one a {ours['class']}."
    causes = [f"{name}={theirs.recipe[name]} (here {ours[name]})" for name in names]
    return f" It has {listed(causes)}." if causes else ""
