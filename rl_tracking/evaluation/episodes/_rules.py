"""Players that are no checkpoint: the user's function or class, or else chance."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from ray import cloudpickle

from rl_tracking.errors import ArgumentError
from rl_tracking.rllib import copied
from rl_tracking.utils.text import shortened

Actor = Callable[[Any, Any], Any]  # Takes an observation and its info.

_MASK_NAMES = ("action_mask", "action_masks", "mask", "avail_actions", "legal_actions_mask")


@dataclass(frozen=True)
class Rule:
    """An opponent or a baseline. Without a `function`, it draws from the legal actions."""

    name: str
    function: Callable[..., Any] | None = None
    is_baseline: bool = False

    def actor(self, space: Any, chance: np.random.Generator) -> Actor:
        """What acts for one agent in one episode."""
        if self.function is None:
            return lambda observation, info: _draw(space, _mask_in([observation, info]), chance)
        function = self._call(self._for_an_episode)
        return lambda observation, _: self._fitted(self._call(function, copied(observation)), space)

    @cached_property
    def _pickled(self) -> bytes:
        pickled: bytes = cloudpickle.dumps(self.function)
        return pickled

    def _for_an_episode(self) -> Any:
        function: Any = self.function
        if isinstance(getattr(function, "func", function), type):  # A class, or a partial of one
            return function()
        # Episodes run side by side, so they must not share what an object or a closure remembers.
        return cloudpickle.loads(self._pickled) if self.is_baseline else function

    @property
    def _title(self) -> str:
        return f"baselines[{self.name!r}]" if self.is_baseline else "opponent(observation)"

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            raise ArgumentError(f"{self._title} failed: {error!r}") from error

    def _fitted(self, action: Any, space: Any) -> Any:
        """The action as the env takes it. A number or a list will do for a Box."""
        if isinstance(space, spaces.Discrete):
            allowed = range(space.start, space.start + space.n)
            if not isinstance(action, tuple) and np.ndim(action) == 0 and action in allowed:
                return int(action)
        elif isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
            with suppress(ValueError, TypeError):
                if np.isfinite(action).all():
                    shaped = np.reshape(action, space.shape)
                    if isinstance(space, spaces.Box):  # A policy cannot leave it either.
                        return np.clip(shaped, space.low, space.high).astype(space.dtype)
                    if shaped.astype(space.dtype) in space:
                        return shaped.astype(space.dtype)
        elif action is not None:
            return action
        shown = shortened(repr(action), 100)
        raise ArgumentError(f"{self._title} gave {shown}, which is not in {space}.")


def chance_for(seed: int) -> np.random.Generator:
    """Not of the seed alone, from which the env draws the same numbers."""
    return np.random.default_rng([seed, 1])


def random_actions(
    action_space: Any, acting: Mapping[Any, Any], infos: Any, chance: np.random.Generator
) -> dict[Any, Any]:
    """A random action for each agent, among those that its observation or its info allows."""
    actions = {}
    for agent in sorted(acting, key=str):
        mask = _mask_in([acting[agent], (infos or {}).get(agent)])
        actions[agent] = _draw(action_space[agent], mask, chance)
    return actions


def _mask_in(holders: list[Any]) -> Any:
    """The outermost mask in some dicts."""
    dicts = [holder for holder in holders if isinstance(holder, Mapping)]
    for name in _MASK_NAMES:
        for holder in dicts:
            if name in holder:
                return holder[name]
    return _mask_in([value for holder in dicts for value in holder.values()]) if dicts else None


def _draw(space: Any, mask: Any, chance: np.random.Generator) -> Any:
    """A legal action. `Space.sample(mask=)` takes ten times as long, and refuses most masks."""
    if isinstance(space, spaces.Discrete):
        return space.start + _choose(int(space.n), mask, chance)
    if isinstance(space, spaces.MultiDiscrete) and mask is not None:
        sizes = space.nvec.ravel()
        parts = np.split(np.hstack(mask), np.cumsum(sizes)[:-1])
        chosen = [_choose(int(n), part, chance) for n, part in zip(sizes, parts, strict=True)]
        return (space.start + np.reshape(chosen, space.shape)).astype(space.dtype)
    if isinstance(space, spaces.Dict):
        masks = mask if isinstance(mask, Mapping) else {}
        return {key: _draw(part, masks.get(key), chance) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        each = mask if isinstance(mask, tuple) else [None] * len(space)
        return tuple(_draw(part, own, chance) for part, own in zip(space, each, strict=False))
    own = deepcopy(space)
    own.seed(int(chance.integers(2**31)))
    return own.sample()


def _choose(count: int, mask: Any, chance: np.random.Generator) -> int:
    legal = np.flatnonzero(mask) if mask is not None and np.size(mask) == count else ()
    return int(legal[chance.integers(len(legal))] if len(legal) else chance.integers(count))
