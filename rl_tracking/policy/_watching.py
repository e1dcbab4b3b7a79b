"""Watches what a user's connector uses, besides the latest observation."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from copy import copy, deepcopy
from functools import partial
from logging import Logger
from types import ModuleType
from typing import Any

import numpy as np
import torch
from gymnasium import Space

PAST, REWARD, INFO, ITSELF = "past", "reward", "info", "itself"

_TIMELESS = {
    *("id_", "multi_agent_episode_id", "agent_id", "module_id", "module_for"),
    *("observation_space", "action_space", "is_done", "is_terminated", "is_truncated", "is_numpy"),
    *("get_agents_that_stepped", "get_agents_to_act", "set_observations", "set"),
}
_WHOLE_STEPS = {"get_data_dict", "get_sample_batch", "get_state", "slice", "__reduce_ex__"}


class WatchedConnector:
    """A copy of a connector, which notes in `uses` what that has used."""

    def __init__(self, original: Any) -> None:
        self.uses: set[str] = set()
        self._connector = copy(original)
        for name, value in vars(original).items():
            with suppress(Exception):  # A lock or a connection is shared.
                vars(self._connector)[name] = deepcopy(value, {id(original): self._connector})

    def __call__(self, *, episodes: list[Any], **others: Any) -> Any:
        before = list(_contents(self._connector, set()))
        try:
            return self._connector(episodes=[_Watched(e, self.uses) for e in episodes], **others)
        finally:
            if before != list(_contents(self._connector, set())):
                self.uses |= {PAST, ITSELF}


class _Watched:
    """Stands in for an episode, its observations, or its agents' episodes.

    `latest` has the keys under which it holds something of this step.
    """

    def __init__(self, target: Any, uses: set[str], latest: Collection[Any] = ()) -> None:
        vars(self).update(_target=target, _uses=uses, _latest=latest)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:  # For `isinstance`
        return type(self._target)

    def __getattr__(self, name: str) -> Any:
        target, uses = self._target, self._uses
        if name == "observations":
            return _Watched(target.observations, uses, [-1])
        if name == "agent_episodes":
            agents = {agent: _Watched(each, uses) for agent, each in target.agent_episodes.items()}
            vars(self)[name] = _Watched(agents, uses, list(target.get_agents_that_stepped()))
            return vars(self)[name]
        if name == "get_observations" or (name == "get" and not isinstance(target, dict)):
            return partial(self._observations, getattr(target, name))
        if name not in _TIMELESS:
            uses.add(PAST)
        if name in _WHOLE_STEPS or "reward" in name or "return" in name:
            uses.add(REWARD)
        if name in _WHOLE_STEPS or "info" in name:
            uses.add(INFO)
        return getattr(target, name)

    def _observations(self, get: Any, indices: Any = None, *more: Any, **options: Any) -> Any:
        is_last = isinstance(indices, int | list) and indices in (-1, [-1])
        if not is_last or options.get("neg_index_as_lookback") or options.get("env_steps") is False:
            self._uses.add(PAST)
        return get(indices, *more, **options)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, np.ndarray) or key not in self._latest:
            self._uses.add(PAST)
        is_episode = hasattr(self._target, "id_")
        return _Watched(self._target[key], self._uses) if is_episode else self._target[key]

    def __len__(self) -> int:
        return int(self.__getattr__("__len__")())

    def __iter__(self) -> Any:
        return self.__getattr__("__iter__")()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__getattr__("__reduce_ex__")(protocol)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._target, name, value)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._target[key] = value


def _contents(value: Any, seen: set[int]) -> Iterator[Any]:
    """Plain values that differ once `value`, or anything in it, has changed."""
    if isinstance(value, int | float | str | bytes | np.generic | None):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield value.tobytes()
    elif isinstance(value, torch.Tensor):  # It counts its changes, so we need not read weights.
        yield id(value), value.is_inference() or value._version  # noqa: SLF001
    elif id(value) not in seen and not isinstance(value, type | ModuleType | Logger | Space):
        seen.add(id(value))
        yield id(value)
        parts: Any = getattr(value, "__dict__", {}).values()
        if isinstance(value, Mapping):
            parts = [*value, *value.values()]
        elif isinstance(value, list | tuple | set | deque):
            parts = value
        for part in parts:
            yield from _contents(part, seen)
