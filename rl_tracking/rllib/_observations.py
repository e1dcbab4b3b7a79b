"""An episode's observations as the env gave them, without a second copy of the large ones."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tree

_LARGE_BYTES = 1024


class ObservationsChangedError(Exception):
    """Something has overwritten an observation in RLlib's episode after we relied on it."""


def _checksum(observation: Any) -> tuple[Any, ...]:
    leaves = (np.ascontiguousarray(leaf) for leaf in tree.flatten(observation))
    return tuple((leaf.shape, leaf.dtype, zlib.crc32(leaf.tobytes())) for leaf in leaves)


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
        return hash(_checksum(self.chunk.get_observations(self.index))) == self.checksum

    def read(self) -> Any:
        if not self.is_intact():
            raise ObservationsChangedError(
                "a connector or the env changed its observations afterwards, so this episode is "
                "left out. Later ones are copied"
            )
        return tree.map_structure(_read_only, self.chunk.get_observations(self.index))


class ObservationLog:
    """For each step, the observations by agent. A copy goes once RLlib is seen to hold the same."""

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
            (step, agent, _InChunk(chunks[agent], len(chunks[agent]), hash(_checksum(copy))))
            for agent, copy in step.items()
            if agent in chunks and _is_large(copy)
        ]

    def read(self) -> list[dict[Any, Any]]:
        return [
            {agent: it.read() if isinstance(it, _InChunk) else it for agent, it in step.items()}
            for step in self._steps
        ]
