"""One episode's actions and outcomes. Played again, they show whether an env has a memory."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rl_tracking.evaluation.episodes._env_groups import Envs
from rl_tracking.policy import Step
from rl_tracking.rllib import copied


def mark_of(value: Any) -> str:
    """Text that is equal for equal observations, rewards or actions."""
    return hashlib.sha256(_bytes_of(value)).hexdigest()[:16]


def _bytes_of(value: Any) -> bytes:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.tobytes()
    if isinstance(value, Mapping):
        return b"".join(f"{key}".encode() + _bytes_of(value[key]) for key in sorted(value, key=str))
    if isinstance(value, list | tuple | np.ndarray):
        return b",".join(map(_bytes_of, value))
    return repr(value).encode("utf-8", "backslashreplace")


class Tape:
    """A listener that keeps the first episode that it hears."""

    def __init__(self) -> None:
        self.marks: list[str] = []
        self._slot, self._seed = 0, 0
        self._actions: list[Any] = []
        self._is_full = False

    def began(self, slot: int, seed: int, observation: Any) -> None:
        self._is_full = bool(self.marks)
        if not self._is_full:
            self._slot, self._seed, self.marks = slot, seed, [mark_of(observation)]

    def stepped(self, action: Any, step: Step) -> None:
        if not self._is_full:
            self._actions.append(action)
            self.marks.append(_mark_of_step(step))

    def is_repeated_by(self, envs: Envs) -> bool:
        """Whether its slot answers the same seed and actions in the same way again."""
        ((observation, _),) = envs.reset({self._slot: self._seed})
        if mark_of(observation) != self.marks[0]:
            return False
        for action, mark in zip(self._actions, self.marks[1:], strict=True):
            (step,) = envs.step({self._slot: copied(action)})
            if _mark_of_step(step) != mark:
                return False
        return True


def _mark_of_step(step: Step) -> str:
    return mark_of((step.observation, step.reward, step.terminated, step.truncated))
