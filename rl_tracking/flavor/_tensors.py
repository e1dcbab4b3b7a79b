"""A Gymnasium space as the flat, named tensors of an MLflow signature."""

from typing import Any

from rl_tracking.runtime import Route, leaves


def tensor_name(route: Route) -> str | None:
    """A tensor's name. It is None for a space that is one array."""
    return "/".join(map(str, route)) if route else None


def tensors_of(space: Any) -> list[dict[str, Any]] | None:
    """A space's tensors, or None if some part of it is not an array."""
    tensors = []
    for route, leaf in leaves(space):
        if getattr(leaf, "shape", None) is None or leaf.dtype is None:
            return None
        shape = [-1, *map(int, leaf.shape)]
        tensors.append({"name": tensor_name(route), "dtype": leaf.dtype.name, "shape": shape})
    return tensors
