"""What a policy's action depends on, besides the latest observation, and acting only with that."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy, deepcopy
from functools import partial
from logging import Logger
from types import ModuleType
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from rl_tracking.errors import ArgumentError
from rl_tracking.policy._compiled import KNOWN_CONNECTORS
from rl_tracking.policy._history import History
from rl_tracking.policy._inference import Inference
from rl_tracking.policy._seating import Lineup, own_randomness
from rl_tracking.policy._step import Step
from rl_tracking.runtime import NO_REWARD, NO_STATE, assemble, leaves
from rl_tracking.utils.notices import log_traceback

_FIRST_STEPS = 16
_NO_INFO = (
    "A connector of this policy reads the info. Pass the info that came with the observation, as "
    "`info`, at each step of an episode. If the env gave none, pass {}."
)

PAST, REWARD, INFO, ITSELF = "past", "reward", "info", "itself"

_TIMELESS = {
    *("id_", "multi_agent_episode_id", "agent_id", "module_id", "module_for"),
    *("observation_space", "action_space", "is_done", "is_terminated", "is_truncated", "is_numpy"),
    *("get_agents_that_stepped", "get_agents_to_act", "set_observations", "set"),
}
_WHOLE_STEPS = {"get_data_dict", "get_sample_batch", "get_state", "slice", "__reduce_ex__"}

_WIDEST_RANGE = 1e6  # Envs write "unbounded" as the largest float.


class StateNeeded(ArgumentError):
    """A row neither begins an episode nor has a state. Each server adds an example of its own."""


class InputGuard:
    """Acts for callers who may have left something out, and refuses if the policy uses that.

    A user's connectors are watched at every step. The first steps are on sampled observations, so
    that `has_memory` is known beforehand. Seats that are drawn for each episode count too.
    """

    def __init__(self, inference: Inference, lineup: Lineup | None) -> None:
        self._inference = inference
        self._uses = {REWARD} if inference.compiler.reads_rewards else set()
        self._unchanged: list[Any] = []  # Pipelines that no thread is using
        if inference.compiler.remembers or _draws_seats(inference, lineup):
            self._uses.add(PAST)
        connectors = (each for pipeline in inference.pipelines for each in pipeline.connectors)
        self.is_watched = any(type(each) not in KNOWN_CONNECTORS for each in connectors)
        if self.is_watched:
            try:
                self._try_out(lineup)
            except Exception:  # A user's connector may fail in any way on sampled observations.
                log_traceback()
                self._uses |= {PAST, ITSELF}
        self.has_memory = PAST in self._uses

    @property
    def uses_the_past(self) -> bool:
        """Unlike `has_memory`, this counts what real steps have shown since."""
        return PAST in self._uses

    def lacks(self, begins: bool, reward: Any, info: Any, has_past: bool = True) -> set[str]:
        """What a step comes without, for its history's `lacks`. A known need is refused."""
        given = {PAST: has_past, REWARD: begins or reward is not None, INFO: info is not None}
        lacks = {name for name in given if not given[name]}
        self._refuse(lacks)
        if REWARD in self._uses and isinstance(reward, Mapping):
            agents = self._inference.seating.spaces
            if not reward.keys() <= agents.keys():  # It would count as no reward.
                raise ArgumentError(f"reward names {list(reward)}; the agents are {list(agents)}.")
        return lacks

    def act(self, histories: Sequence[History], explore: bool) -> list[Any]:
        if not self.is_watched:
            return self._inference.act(histories, explore)
        try:
            if ITSELF in self._uses or any(history.pipelines for history in histories):
                return [self._act([history], explore)[0] for history in histories]
            return self._act(histories, explore)
        finally:  # What it lacks is also the likely reason for a connector's error.
            self._refuse({name for history in histories for name in history.lacks})

    def _refuse(self, lacks: Collection[str]) -> None:
        if PAST in lacks and PAST in self._uses:
            raise StateNeeded(NO_STATE)
        for name, message in ((REWARD, NO_REWARD), (INFO, _NO_INFO)):
            if name in lacks and name in self._uses:
                raise ArgumentError(message)

    def _act(self, histories: Sequence[History], explore: bool) -> list[Any]:
        """Once an episode has changed a connector, it keeps that copy for itself."""
        inference = copy(self._inference)
        pipelines = inference.pipelines = histories[0].pipelines or self._unchanged_pipelines()
        try:
            actions = inference.act(histories, explore)
        finally:
            connectors = (each for pipeline in pipelines for each in pipeline.connectors)
            uses = {name for c in connectors if type(c) is _WatchedConnector for name in c.uses}
            self._uses |= uses
        if ITSELF not in uses:
            self._unchanged.append(pipelines)
        elif len(histories) == 1:
            histories[0].pipelines = pipelines
        else:
            raise ArgumentError(
                "A connector has begun to keep a memory of its own, which the rows of this batch "
                "shared. Begin their episodes again: from now on, each gets its own connector."
            )
        return actions

    def _unchanged_pipelines(self) -> Any:
        try:
            return self._unchanged.pop()
        except IndexError:
            pipelines = tuple(map(copy, self._inference.pipelines))
        with self._inference.own_code():
            for pipeline in pipelines:
                pipeline.connectors = [
                    each if type(each) in KNOWN_CONNECTORS else _WatchedConnector(each)
                    for each in pipeline.connectors
                ]
        return pipelines

    def _try_out(self, lineup: Lineup | None) -> None:
        space, chance = self._inference.observation_space, np.random.default_rng(0)
        with own_randomness():
            history = self._inference.begin(sampled(space, chance), None, lineup=lineup)
            for _ in range(_FIRST_STEPS):
                self._act([history], explore=False)
                history.observe(Step(sampled(space, chance)))


def _draws_seats(inference: Inference, lineup: Lineup | None) -> bool:
    if not (lineup and lineup.mapping):
        return False
    seats = inference.seating.training_seats
    is_drawn = any(len(seats[agent]) > 1 for agent in seats if agent not in lineup.modules)
    return is_drawn or not inference.seating.is_known_early(lineup.mapping)


class _WatchedConnector:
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
    elif id(value) not in seen and not isinstance(value, type | ModuleType | Logger | spaces.Space):
        seen.add(id(value))
        yield id(value)
        parts: Any = getattr(value, "__dict__", {}).values()
        if isinstance(value, Mapping):
            parts = [*value, *value.values()]
        elif isinstance(value, list | tuple | set | deque):
            parts = value
        for part in parts:
            yield from _contents(part, seen)


def sampled(space: Any, chance: np.random.Generator) -> Any:
    """An observation for trying a policy without its env."""
    return assemble(space, (_draw(leaf, chance) for _, leaf in leaves(space)))


def _draw(leaf: Any, chance: np.random.Generator) -> Any:
    if not (isinstance(leaf, spaces.Box) and leaf.dtype.kind == "f"):
        own = deepcopy(leaf)  # The policy's space has a generator that may be the user's.
        own.seed(int(chance.integers(2**31)))
        return own.sample()
    low, high = leaf.low.astype(float), leaf.high.astype(float)
    is_narrow = high - low < min(_WIDEST_RANGE, float(np.finfo(leaf.dtype).max))
    within = chance.uniform(np.where(is_narrow, low, 0), np.where(is_narrow, high, 1))
    anywhere = chance.normal(size=leaf.shape) * 10 ** chance.uniform(-1, 1)
    values = np.where(is_narrow, within, anywhere)
    if chance.random() < 0.5:  # Masks and flags are whole numbers.
        values = values.round()
    return np.asarray(values.clip(low, high), leaf.dtype)
