"""Gymnasium's spaces as JSON, and back, with Gymnasium or without."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_tracking.runtime._spaces import Array, parts


@dataclass(frozen=True, repr=False)
class _Choices(Array):
    """A Discrete, MultiDiscrete or MultiBinary space."""

    n: Any
    start: Any
    text: str

    def __repr__(self) -> str:
        return self.text


def to_plain(space: Any) -> dict[str, Any]:
    """A space as JSON data. An infinite bound is null, and equal bounds are one number."""
    from gymnasium import spaces

    if (children := parts(space)) is not None:
        plain = [to_plain(child) for _, child in children]
        if not isinstance(space, Mapping):
            return {"type": "Tuple", "spaces": plain}
        keys = [key if isinstance(key, str) else operator.index(key) for key, _ in children]
        return {"type": "Dict", "keys": keys, "spaces": plain}
    array = {"shape": [int(size) for size in space.shape], "dtype": space.dtype.name}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **array, "low": _bounds(space.low), "high": _bounds(space.high)}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", **array}
    kind, n = ("MultiDiscrete", space.nvec) if space.shape else ("Discrete", space.n)
    return {"type": kind, **array, "n": n.tolist(), "start": space.start.tolist()}


def _bounds(values: Any) -> Any:
    if values.size and (values == values.flat[0]).all():
        values = np.asarray(values.flat[0])
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()


def to_arrays(plain: Mapping[str, Any]) -> Any:
    """As much of a space as `predict` needs."""
    if "spaces" in plain:
        children = tuple(map(to_arrays, plain["spaces"]))
        return dict(zip(plain["keys"], children, strict=True)) if "keys" in plain else children
    array = tuple(plain["shape"]), np.dtype(plain["dtype"])
    if plain.get("type") == "MultiBinary":
        return _Choices(*array, 2, 0, f"MultiBinary({plain['shape']})")
    if "n" not in plain:
        return Array(*array)
    start = f", start={plain['start']}" if np.any(plain["start"]) else ""
    return _Choices(*array, plain["n"], plain["start"], f"{plain['type']}({plain['n']}{start})")


def to_gymnasium(plain: Mapping[str, Any]) -> Any:
    from gymnasium import spaces

    kind, children = plain["type"], [to_gymnasium(each) for each in plain.get("spaces", ())]
    if kind == "Dict":
        return spaces.Dict(list(zip(plain["keys"], children, strict=True)))
    if kind == "Tuple":
        return spaces.Tuple(children)
    shape, dtype = tuple(plain["shape"]), np.dtype(plain["dtype"])
    if kind == "MultiBinary":
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(plain["n"], dtype, start=plain["start"])
    if kind == "Discrete":
        more = {} if dtype == np.int64 else {"dtype": dtype}  # Gymnasium 1.1 has only that one.
        return spaces.Discrete(plain["n"], start=plain["start"], **more)
    bounds = []
    for name, infinite in (("low", -np.inf), ("high", np.inf)):
        values = np.array(plain[name], object)
        values[np.equal(values, np.array(None))] = infinite
        bounds.append(np.full(shape, values.astype(dtype)))
    return spaces.Box(*bounds, shape, dtype)
