"""Copies of what an env gives or takes, since it may reuse or change those in place.

A large observation is not held twice: its copy goes once RLlib is seen to hold the same.
"""

import zlib
from collections import deque
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import tree

_LARGE_BYTES = 1024
_PLAIN = {int, float, bool, str, type(None), np.int32, np.int64, np.float32, np.float64}


def copied(value: Any) -> Any:
    """A copy of the arrays and containers in a value. Other objects may be a whole simulator."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, np.ndarray | set | bytearray | deque):
        return value.copy()
    if isinstance(value, dict):
        twin = copy(value)
        twin.update((key, copied(item)) for key, item in value.items())
        return twin
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(copied, value))
    return value


class ObservationsChangedError(Exception):
    """Something has overwritten an observation in RLlib's episode after we relied on it."""


def _checksum(observation: Any) -> int:
    leaves = (np.ascontiguousarray(leaf) for leaf in tree.flatten(observation))
    return hash(tuple((leaf.shape, leaf.dtype, zlib.crc32(leaf.tobytes())) for leaf in leaves))


def _is_large(observation: Any) -> bool:
    leaves = [observation] if isinstance(observation, np.ndarray) else tree.flatten(observation)
    return sum(getattr(leaf, "nbytes", 0) for leaf in leaves) >= _LARGE_BYTES


def _read_only(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        leaf = leaf.view()
        leaf.flags.writeable = False  # RLlib still trains on it.
    return leaf


@dataclass(frozen=True, slots=True)
class _InChunk:
    """Where RLlib holds an observation. It keeps each chunk until the episode ends."""

    chunk: Any
    index: int
    checksum: int

    def is_intact(self) -> bool:
        return _checksum(self.chunk.get_observations(self.index)) == self.checksum

    def read(self) -> Any:
        if not self.is_intact():
            raise ObservationsChangedError(
                "a connector or the env changed its observations afterwards, so this episode is "
                "left out. Later ones are copied"
            )
        return tree.map_structure(_read_only, self.chunk.get_observations(self.index))


class ObservationLog:
    """For each step of an episode, the observations by agent, as the env gave them."""

    def __init__(self) -> None:
        self._steps: list[dict[Any, Any]] = []
        self._candidates: list[tuple[dict[Any, Any], Any, _InChunk]] = []

    def append(self, copies: dict[Any, Any]) -> None:
        self._steps.append(copies)

    def share(self, chunks: Mapping[Any, Any]) -> None:
        """Drop the copies that each agent's chunk holds too, once connectors have seen the step."""
        # One step late, since some envs write each observation into the same array.
        for step, agent, place in self._candidates:
            if place.is_intact():
                step[agent] = place
        step = self._steps[-1]
        self._candidates = [
            (step, agent, _InChunk(chunks[agent], len(chunks[agent]), _checksum(seen)))
            for agent, seen in step.items()
            if agent in chunks and _is_large(seen)
        ]

    def read(self) -> list[dict[Any, Any]]:
        return [
            {agent: it.read() if isinstance(it, _InChunk) else it for agent, it in step.items()}
            for step in self._steps
        ]
