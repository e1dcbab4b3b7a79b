"""A Gymnasium space as the flat, named tensors of an MLflow signature."""

from typing import Any

from rl_tracking.runtime import Route, leaves


def tensor_name(route: Route) -> str | None:
    """A tensor's name. It is None for a space that is one array."""
    return "/".join(map(str, route)) if route else None


def is_array(leaf: Any) -> bool:
    """Text, graphs and the like are not."""
    return getattr(leaf, "shape", None) is not None and leaf.dtype is not None


def tensors_of(space: Any) -> list[dict[str, Any]]:
    """A space's tensors. A part that is no array has neither a dtype nor a shape."""
    tensors = []
    for route, leaf in leaves(space):
        tensor: dict[str, Any] = {"name": tensor_name(route)}
        if is_array(leaf):
            tensor |= {"dtype": leaf.dtype.name, "shape": [-1, *map(int, leaf.shape)]}
        tensors.append(tensor)
    return tensors
