"""The envs that one process holds. Each has a slot, and plays episode after episode."""

import hashlib
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from ray.rllib.utils.spaces.space_utils import batch, unbatch

from rl_tracking.policy import Step
from rl_tracking.rllib import copied

STOCK_PACKAGES = ("gymnasium.", "pettingzoo.", "mpe2.", "ray.rllib.env.wrappers.pettingzoo_env")
_INNER_LAYERS = ("env", "par_env", "aec_env")
_entropy = random.Random()


@contextmanager
def seeded_entropy() -> Iterator[None]:
    """Have NumPy's generators that get no seed, like `default_rng()`, follow the global ones."""
    module: Any = np.random.bit_generator
    usual, module.randbits = getattr(module, "randbits", None), _entropy.getrandbits
    try:
        yield
    finally:
        module.randbits = usual


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    _entropy.seed(seed + 2**64)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if _has_a_gpu():  # Until CUDA starts, torch keeps this call with its stack, which is slow.
        torch.cuda.manual_seed_all(seed)


@cache
def _has_a_gpu() -> bool:
    """Unlike `is_available`, this does not start the driver, so an env can still fork."""
    return bool(torch.cuda.device_count())


def core_of(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def counters_in(holder: Any, depth: int = 3) -> list[int]:
    """The whole numbers in the user's layers of an env, and in the objects that those hold."""
    parts = dict(getattr(holder, "__dict__", {}))
    if type(holder).__module__.startswith(STOCK_PACKAGES):
        return [number for name in _INNER_LAYERS for number in counters_in(parts.get(name), depth)]
    own = [int(part) for part in parts.values() if isinstance(part, int | np.integer)]
    return own + [n for part in parts.values() if depth > 1 for n in counters_in(part, depth - 1)]


class Listener(Protocol):
    """Is told of all that happens in the watched slot."""

    def began(self, slot: int, seed: int, observation: Any) -> None: ...

    def stepped(self, action: Any, step: Step) -> None: ...


class Envs(ABC):
    """Envs by slot. Take each result before asking for the next, as envs may share an array."""

    size: int
    first: Any  # Stands for all of them
    action_space: Any

    def __init__(self, close: Callable[[], object]) -> None:
        self.close = close
        self.takes_seeds = True  # Until one is refused
        self.on_step: Callable[[], None] = lambda: None  # Called before each step
        self.listener: Listener | None = None
        self.watched = 0  # The first slot that is playing
        self.resets = 0
        self.opening_moves: int | None = None  # That would vary it, once random play has shown that

    def reset(self, seeds: Mapping[int, int]) -> Iterator[tuple[Any, Any]]:
        """The first observation and info of an episode in each of these slots."""
        self.resets, self.watched = self.resets + 1, min(seeds)
        for slot, (observation, info) in zip(seeds, self._reset(seeds), strict=True):
            if self.listener and slot == self.watched:
                self.listener.began(slot, seeds[slot], observation)
            yield observation, info
        torch.default_generator.manual_seed(next(iter(seeds.values())))  # For sampled actions

    def step(self, actions: Mapping[int, Any]) -> Iterator[Step]:
        self.on_step()
        if self.listener and self.watched in actions:
            return self._heard(self.listener, actions)
        return self._step(actions)

    def _heard(self, listener: Listener, actions: Mapping[int, Any]) -> Iterator[Step]:
        action = copied(actions[self.watched])
        for slot, step in zip(actions, self._step(actions), strict=True):
            if slot == self.watched:
                listener.stepped(action, step)
            yield step

    def _with_seed(self, reset: Callable[..., Any], seed: Any) -> Any:
        """Reset with a seed. An env that refuses it twice, but resets without, gets no more."""
        if not self.takes_seeds:
            return reset()
        try:
            return reset(seed=seed)
        except Exception as error:
            if _succeeds(reset, seed=seed):
                raise
            try:
                first = reset()
            except Exception:
                raise error from None
            self.takes_seeds = False
            return first

    @property
    def are_stock(self) -> bool:
        """Whether they are Gymnasium's or PettingZoo's own, in every layer."""
        return False

    @abstractmethod
    def render(self) -> Any: ...

    @abstractmethod
    def _reset(self, seeds: Mapping[int, int]) -> Iterator[tuple[Any, Any]]: ...

    @abstractmethod
    def _step(self, actions: Mapping[int, Any]) -> Iterator[Step]: ...


def _succeeds(function: Callable[..., Any], **keywords: Any) -> bool:
    try:
        function(**keywords)
    except Exception:
        return False
    return True


class SeparateEnvs(Envs):
    """Envs that each take their own steps."""

    def __init__(self, envs: Sequence[Any], close: Callable[[], object]) -> None:
        super().__init__(close)
        # A factory may have only one env, and give that each time.
        self._envs = list({id(core_of(env)): env for env in envs}.values())
        self.size, self.first = len(self._envs), envs[0]
        self.action_space = getattr(self.first, "action_space", None)

    @property
    def are_stock(self) -> bool:
        layer = self.first
        while layer is not None:
            if not type(layer).__module__.startswith(STOCK_PACKAGES):
                return False
            inner = (vars(layer).get(name) for name in _INNER_LAYERS)
            layer = next((each for each in inner if each is not None), None)
        return True

    def render(self) -> Any:
        return self._envs[self.watched].render()

    def _reset(self, seeds: Mapping[int, int]) -> Iterator[tuple[Any, Any]]:
        for slot, seed in seeds.items():
            seed_global_generators(seed)  # For envs that ignore the seed that `reset` is given
            yield self._with_seed(self._envs[slot].reset, seed)

    def _step(self, actions: Mapping[int, Any]) -> Iterator[Step]:
        for slot, action in actions.items():
            yield Step(*self._envs[slot].step(action))


class JointEnvs(Envs):
    """A vector env whose slots all step at once. Idle slots copy a busy one, and do not count."""

    def __init__(self, vector: Any) -> None:
        super().__init__(vector.close)
        self.first, self.size = vector, vector.num_envs
        self.action_space = vector.single_action_space

    def render(self) -> Any:
        return self.first.render()[self.watched]

    def _reset(self, seeds: Mapping[int, int]) -> Iterator[tuple[Any, Any]]:
        leading = seeds[self.watched]
        seed_global_generators(leading)
        seed: Any = leading
        if isinstance(core_of(self.first), SyncVectorEnv | AsyncVectorEnv):
            seed = [seeds.get(slot, leading) for slot in range(self.size)]
        observations, infos = self._with_seed(self.first.reset, seed)
        rows = unbatch(observations)
        return ((rows[slot], infos[slot]) for slot in seeds)

    def _step(self, actions: Mapping[int, Any]) -> Iterator[Step]:
        filler = next(iter(actions.values()))
        every = batch([actions.get(slot, filler) for slot in range(self.size)])
        observations, *others = self.first.step(every)
        rows = unbatch(observations)
        return (Step(rows[slot], *(column[slot] for column in others)) for slot in actions)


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


class EpisodeLog:
    """A listener that keeps its first episode. Played again, that shows an env's memory."""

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
