"""Those who take seats in a game: a checkpoint's modules, chance, or the user's function."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from rl_tracking.errors import ArgumentError
from rl_tracking.policy import Inference, Lineup, Step

_MASK_NAMES = ("action_mask", "action_masks", "mask", "avail_actions", "legal_actions_mask")


class View(Protocol):
    """One game, as far as a player has seen it."""

    remembers: bool

    def observe(self, step: Step) -> None: ...


class Player(Protocol):
    """Acts for its agents in many games at once."""

    def begin(self, lineup: Lineup, first: Step, game_id: str, seed: int) -> View: ...

    def act(self, views: Sequence[Any]) -> list[dict[Any, Any]]: ...


@dataclass(frozen=True, eq=False)
class ModulePlayer:
    """A checkpoint as a player. `in_full` keeps RLlib's episode even if acting needs none."""

    inference: Inference
    explore: bool
    in_full: bool = False

    def begin(self, lineup: Lineup, first: Step, game_id: str, seed: int) -> View:
        return self.inference.begin(first.observation, first.info, game_id, self.in_full, lineup)

    def act(self, views: Sequence[Any]) -> list[dict[Any, Any]]:
        return self.inference.act(views, self.explore)


@dataclass
class _Latest:
    agents: Collection[Any]
    step: Step
    chance: np.random.Generator
    remembers = False

    def observe(self, step: Step) -> None:
        self.step = step


@dataclass(frozen=True, eq=False)
class SimplePlayer:
    """A player that calls the user's function, or else draws from the legal actions."""

    action_space: Any  # By agent
    function: Callable[[Any], Any] | None = None

    def begin(self, lineup: Lineup, first: Step, game_id: str, seed: int) -> View:
        # Not the seed alone, from which the env draws the same numbers.
        return _Latest(lineup.modules, first, np.random.default_rng([seed, 1]))

    def act(self, views: Sequence[Any]) -> list[dict[Any, Any]]:
        return [self._act(view) for view in views]

    def _act(self, view: _Latest) -> dict[Any, Any]:
        acting = {agent: seen for agent, seen in view.step.acting.items() if agent in view.agents}
        if self.function is None:
            return random_actions(self.action_space, acting, view.step.info, view.chance)
        try:
            actions = {agent: self.function(seen) for agent, seen in acting.items()}
        except Exception as error:
            raise ArgumentError(f"opponent(observation) failed: {error!r}") from error
        for agent, action in actions.items():
            space = self.action_space[agent]
            if isinstance(space, spaces.Discrete) and not (
                np.ndim(action) == 0 and action in range(space.start, space.start + space.n)
            ):
                raise ArgumentError(
                    f"opponent(observation) gave {action!r}, which is not in {space}."
                )
        return actions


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
