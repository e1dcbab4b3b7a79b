"""What RLlib's results lack to tell why a run is sick, measured inside an env runner.

That is where a value first was not finite, how large observations and rewards are, and where the
time went. Every step pays for this, so it does little there.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_tracking.results import key_text

Path = tuple[str, ...]
OBSERVATION, REWARD, ACTION = "observation", "reward", "action"
_STEPS_A_LOOK = 32  # RLlib's replay algorithms ask for one step at a time.
_EPISODES_A_LOOK = 3
_FEW = 64
_FLOATS, _CONTAINERS = (float, np.floating), (dict, list, tuple)


@dataclass
class Vitals:
    """The measures of some steps, which pool over runners."""

    not_finite: list[Path] = field(default_factory=list)  # Each runner's first place
    observations: dict[Path, float] = field(default_factory=dict)  # The largest, by module
    rewards: tuple[float, ...] = ()  # The lowest and the highest
    env_s: float = 0
    sampling_s: float = 0

    def merge(self, other: "Vitals") -> None:
        self.not_finite += other.not_finite
        for module, size in other.observations.items():
            self.observations[module] = max(size, self.observations.get(module, 0))
        rewards = self.rewards + other.rewards
        self.rewards = (min(rewards), max(rewards)) if rewards else ()
        self.env_s += other.env_s
        self.sampling_s += other.sampling_s

    def metrics(self, runners: int) -> dict[Path, dict[str, float]]:
        """The numbers, by their path below `env_runners`. Seconds are those of one runner."""
        found: dict[Path, dict[str, float]] = {}
        for place in self.not_finite:
            found.setdefault(("not_finite", *place), {})["runners"] = self.not_finite.count(place)
        if self.rewards:
            found["scale",] = {"reward_min": self.rewards[0], "reward_max": self.rewards[1]}
        for module, size in self.observations.items():
            found.setdefault(("scale", *module), {})[OBSERVATION] = size
        if self.sampling_s:
            acting_s = max(self.sampling_s - self.env_s, 0)
            found["seconds",] = {"env": self.env_s / runners, "inference": acting_s / runners}
        return found


def looks_finite(value: Any) -> bool:
    """A quick test. It also fails for numbers whose squares overflow."""
    if isinstance(value, np.ndarray):
        kind = value.dtype.kind
        if kind != "f":  # A multi-agent env's batch is an array of dicts.
            return kind != "O" or all(map(looks_finite, value.ravel().tolist()))
        flat = value.ravel()  # For a few numbers, NumPy's call costs more than Python's sum.
        return math.isfinite(sum(flat.tolist()) if flat.size <= _FEW else np.vdot(flat, flat))
    if isinstance(value, _CONTAINERS):
        return all(map(looks_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, _FLOATS) or math.isfinite(value)


def _leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        value = value.tolist()
    if isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(part, (*path, key_text(key)))
    else:
        yield path, np.asarray(value)


def _first_not_finite(batch: Any, *, by_agent: bool) -> Path | None:
    """The agent, keys and index of the first such number in a vector env's batch."""
    for path, leaf in _leaves(batch):
        if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
            place = (*path, *map(str, np.argwhere(~np.isfinite(leaf))[0]))
            # The env's row says nothing. It leads a list of dicts, and else each array.
            row = 0 if by_agent else len(path)
            return place[:row] + place[row + 1 :]
    return None


def _agent_episodes(episodes: Sequence[Any]) -> Iterator[tuple[Path, Any]]:
    for episode in episodes:
        if hasattr(episode, "agent_episodes"):
            yield from (((str(own.module_id),), own) for own in episode.agent_episodes.values())
        else:
            yield (), episode


def _size_of(observation: Any) -> float:
    """Its largest number. A lone whole number is a category, which has no size."""
    size = 0.0
    for _, leaf in _leaves(observation):
        if leaf.size and (leaf.dtype.kind == "f" or (leaf.ndim and leaf.dtype.kind in "iu")):
            size = max(size, float(np.abs(leaf).max()))
    return size


class VitalsMeter:
    """Measures one runner. Its recorder shows it each step, and each batch of episodes."""

    def __init__(self, *, by_agent: bool) -> None:
        self.vitals = Vitals()
        self.first_not_finite: Path | None = None
        self._by_agent = by_agent
        self._suspects: dict[str, Path] = {}  # In the order in which they came
        self._rewards: list[float] = []
        self._steps = self._taken_at = self._looked_at = 0

    @property
    def is_due(self) -> bool:
        return self._steps >= self._taken_at + _STEPS_A_LOOK or bool(self.vitals.not_finite)

    def check(self, what: str, batch: Any) -> None:
        try:
            if not (looks_finite(batch) or what in self._suspects):
                place = _first_not_finite(batch, by_agent=self._by_agent)
                if place is not None:
                    self._suspects[what] = (what, *place)
        except Exception:  # An env may return anything, which is for RLlib to refuse.
            return

    def stepped(
        self, observations: Any, rewards: Any, rows: Collection[int], seconds: float
    ) -> None:
        """Only the envs in `rows` have stepped. The others were reset, and have a reward of 0."""
        self._steps += 1
        self.vitals.env_s += seconds
        self.check(OBSERVATION, observations)
        if self._by_agent:
            numbers = [float(reward) for row in rows for reward in rewards[row].values()]
        else:
            numbers = rewards if len(rows) == len(rewards) else [rewards[row] for row in rows]
        if math.isfinite(sum(numbers)):
            self._rewards += numbers
        else:
            self.check(REWARD, rewards if self._by_agent else np.array(rewards))

    def sampled(self, episodes: Sequence[Any], still_open: Iterable[Any], seconds: float) -> None:
        """Look at a batch. Its observations have been through the connectors, as a network's."""
        self.vitals.sampling_s += seconds
        if self._suspects and not self.first_not_finite:
            every = _agent_episodes([*episodes, *still_open])
            stored = (each.get_observations() for _, each in every)
            if OBSERVATION in self._suspects and all(map(looks_finite, stored)):
                del self._suspects[OBSERVATION]  # A connector has cleaned it.
            self.settle()
        if not self._looked_at or self._steps >= self._looked_at + _STEPS_A_LOOK:
            self._looked_at = self._steps
            sizes = self.vitals.observations
            for module, episode in _agent_episodes(episodes[:_EPISODES_A_LOOK]):
                # In a game of turns, an agent may have no step in this part of an episode.
                size = _size_of(episode.get_observations(len(episode) // 2)) if len(episode) else 0
                if 0 < size < math.inf:
                    sizes[module] = max(size, sizes.get(module, 0))

    def settle(self) -> None:
        """Name the first place, once. What follows from it would only mislead."""
        if self._suspects and not self.first_not_finite:
            self.first_not_finite = next(iter(self._suspects.values()))
            self.vitals.not_finite.append(self.first_not_finite)

    def take(self) -> Vitals:
        vitals, self.vitals = self.vitals, Vitals()
        if self._rewards:
            vitals.rewards = min(self._rewards), max(self._rewards)
        self._rewards, self._taken_at = [], self._steps
        return vitals
