"""Who plays: which of a checkpoint's modules acts for which agent."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from rl_tracking.errors import ArgumentError
from rl_tracking.utils.text import digest

ModuleChoice = str | Mapping[Any, str] | None
AgentMapping = Callable[..., str]
Seats = dict[Any, Counter[str]]  # By agent, how often a mapping gave it each module

AS_IN_TRAINING = "training"
_MOST_DRAWS, _FEWEST_DRAWS, _MOST_CALLS = 200, 20, 2000


@dataclass(frozen=True)
class Lineup:
    """The module of each agent. Without a `mapping` for the rest, those are someone else's.

    Connectors work by agent. So a module on a seat that it never had is shown that seat's
    observations under the name of one that it had, its `alias`.
    """

    modules: Mapping[Any, str]
    mapping: AgentMapping | None = None
    aliases: Mapping[Any, Any] = field(default_factory=dict)

    def __call__(self, agent: Any, episode: Any, **_: Any) -> str:
        if agent in self.modules or self.mapping is None:
            return self.modules[agent]
        return self.mapping(agent, episode)


def check_module(module: Any, is_multi_agent: bool = True) -> None:
    """Refuse a `module=` of the wrong type, or one for a checkpoint with one agent."""
    if module is None:
        return
    names = module.values() if isinstance(module, Mapping) else [module]
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(
            f"module={module!r} is not valid: give a module id, or a dict of those by agent id."
        )
    if not is_multi_agent and module not in (AS_IN_TRAINING, "default_policy"):
        raise ArgumentError(f"The checkpoint has one agent, so leave out module={module!r}.")


def parse_module(text: str | None) -> ModuleChoice:
    """`module=` from a command line or a request: an id, or `AGENT=ID,AGENT=ID`."""
    if not text or "=" not in text:
        return text or None
    pairs = [part.rpartition("=") for part in text.split(",")]
    if not all(agent.strip() and module.strip() for agent, _, module in pairs):
        raise ArgumentError(
            f"module={text!r} is not valid: give a module id, or pairs such as red=main,blue=old."
        )
    return {agent.strip(): module.strip() for agent, _, module in pairs}


def episode_id(number: Any) -> str:
    """An id of RLlib's form. Mappings draw seats from it."""
    return digest(str(number), 32)


def blank_episode(number: Any, mapping: AgentMapping) -> Any:
    """An episode that has not begun. Its `module_for` draws the seats."""
    from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

    return MultiAgentEpisode(episode_id(number), agent_to_module_mapping_fn=mapping)


class LazyEpisode:
    """Stands in for an episode, which is slow to make, while a mapping reads only its id."""

    def __init__(self, id_: str, mapping: AgentMapping) -> None:
        self.id_, self._mapping, self.episode = id_, mapping, None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # As `deepcopy` asks, before there are any attributes
            raise AttributeError(name)
        if self.episode is None:
            self.episode = blank_episode(self.id_, self._mapping)
        return getattr(self.episode, name)


class Seating:
    """What a multi-agent checkpoint's mappings do with its modules."""

    def __init__(
        self,
        spaces: Mapping[Any, tuple[Any, Any]],
        modules: Mapping[str, Any],
        trained: list[str],
        training: AgentMapping,
        evaluation: AgentMapping | None,
    ) -> None:
        self.has_sought_teams = False  # By playing, which may then have set `sides`
        self.needs_aliases = True  # Unless the connectors treat all agents alike
        self.spaces, self.modules, self.trained = spaces, modules, trained
        self.training, self.evaluation = training, evaluation or training
        self._known_early: dict[bool, bool] = {}  # By whether the mapping is training's

    @cached_property
    def training_seats(self) -> Seats:
        return self._draw(self.training)

    @cached_property
    def evaluation_seats(self) -> Seats:
        is_same = self.evaluation is self.training
        return self.training_seats if is_same else self._draw(self.evaluation)

    def _draw(self, mapping: AgentMapping) -> Seats:
        """The seats that a mapping gives. It is any function, so only calling it shows them."""
        seats: Seats = {agent: Counter() for agent in self.spaces}
        draws = min(_MOST_DRAWS, max(_FEWEST_DRAWS, _MOST_CALLS // max(1, len(seats))))
        with own_randomness():
            for number in range(draws):
                episode = blank_episode(number, mapping)
                for agent, counts in seats.items():
                    with suppress(Exception):  # It may read what only a real episode has.
                        counts[str(episode.module_for(agent))] += 1
        return seats

    def is_known_early(self, mapping: AgentMapping | None) -> bool:
        """Whether a mapping gives its seats without a look at what happens in the episode."""
        if mapping is None:
            return True
        key = mapping is self.training
        if key not in self._known_early:
            episodes = [LazyEpisode(episode_id(number), mapping) for number in range(_FEWEST_DRAWS)]
            self._known_early[key] = False
            with own_randomness(), suppress(Exception):
                for episode, agent in product(episodes, self.spaces):
                    mapping(agent, episode)
                self._known_early[key] = all(each.episode is None for each in episodes)
        return self._known_early[key]

    def for_acting(self, module: ModuleChoice) -> Lineup:
        """The lineup of `predict`. A sole trained module keeps each seat that it ever had."""
        default = {}
        if len(self.modules) == 1:
            default = dict.fromkeys(self.spaces, next(iter(self.modules)))
        elif len(self.trained) == 1 and not self._is_training(module):
            (learner,) = self.trained
            default = {agent: learner for agent, n in self.training_seats.items() if n[learner]}
        return self.lineup(default | self.named(module), self.training)

    def for_evaluation(self, module: ModuleChoice) -> Lineup:
        """The lineup of the checkpoint's own evaluation."""
        mapping = self.training if self._is_training(module) else self.evaluation
        return self.lineup(self.named(module), mapping)

    def _is_training(self, module: ModuleChoice) -> bool:
        return module == AS_IN_TRAINING and module not in self.modules

    def named(self, module: ModuleChoice) -> dict[Any, str]:
        """The modules that the user has chosen, by agent."""
        if module is None or self._is_training(module):
            return {}
        if isinstance(module, str):
            module = dict.fromkeys(self.spaces, module)
        by_text = {str(agent): agent for agent in self.spaces}
        named = {}
        for given, name in module.items():
            agent = given if given in self.spaces else by_text.get(str(given), given)
            if agent not in self.spaces:
                raise ArgumentError(f"module= names the agent {given!r}, out of {list(by_text)}.")
            self.require(name)
            if not self.fits(name, agent):
                raise ArgumentError(
                    f"The module {name!r} was not made for the spaces of the agent {agent!r}. "
                    "Give module= a dict by agent id, with only the agents that it is to play."
                )
            named[agent] = name
        return named

    def require(self, module: str) -> None:
        if module not in self.modules:
            raise ArgumentError(
                f"The checkpoint has no module {module!r}. Give one of {sorted(self.modules)}, or "
                f"{AS_IN_TRAINING!r} for the training mapping."
            )

    def lineup(self, modules: Mapping[Any, str], mapping: AgentMapping | None = None) -> Lineup:
        pairs = modules.items() if self.needs_aliases else ()
        homes = {agent: self._home(module, agent) for agent, module in pairs}
        aliases = {agent: home for agent, home in homes.items() if home not in (agent, None)}
        return Lineup(modules, None if 0 < len(self.spaces) == len(modules) else mapping, aliases)

    def homes(self, module: str) -> list[Any]:
        """The agents that a module played in training, or else in evaluation."""
        return [agent for agent, counts in self.training_seats.items() if counts[module]] or [
            agent for agent, counts in self.evaluation_seats.items() if counts[module]
        ]

    def _home(self, module: str, agent: Any) -> Any:
        """The agent itself if the module has played it, else one like it, else None."""
        if self.training_seats[agent][module]:
            return agent
        homes = self.homes(module)
        if agent in homes:
            return agent
        return next((home for home in homes if self.spaces[home] == self.spaces[agent]), None)

    def fits(self, module: str, agent: Any) -> bool:
        """Whether a module can play an agent, by their spaces."""
        if self._has_one_role:
            return True
        if self.homes(module):
            return self._home(module, agent) is not None
        return self.modules[module].action_space in (None, self.spaces[agent][1])

    @cached_property
    def _has_one_role(self) -> bool:
        first, *others = self.spaces.values()
        return all(each == first for each in others)

    def player_for(self, agent: Any, module: ModuleChoice) -> str | None:
        """The module that stands for the checkpoint on a seat. None if it has none for that."""
        if isinstance(module, Mapping):
            return self.named(module).get(agent)
        if module is not None and not self._is_training(module):
            self.require(module)
            return module if self.fits(module, agent) else None
        fitting = [name for name in self.trained if self.fits(name, agent)]
        counts = self.training_seats[agent] if len(fitting) > 1 else Counter[str]()
        # RLlib's leagues call their real player "main", and train others only to test it.
        return max(fitting, key=lambda n: (counts[n] > 0, n == "main", counts[n]), default=None)

    @cached_property
    def sides(self) -> list[tuple[Any, ...]]:
        """Two teams, if training always gave each half of the agents a module. Else each agent."""
        agents, teams = list(self.spaces), set[frozenset[Any]]()
        if len(agents) > 2 and len(agents) % 2 == 0:
            with own_randomness(), suppress(Exception):
                for number in range(_FEWEST_DRAWS):
                    episode = blank_episode(number, self.training)
                    drawn = {agent: episode.module_for(agent) for agent in agents}
                    teams |= {frozenset(a for a in agents if drawn[a] == m) for m in drawn.values()}
        halves = [team for team in teams if len(team) < len(agents)]
        if [len(team) for team in halves] != [len(agents) // 2] * 2:
            return [(agent,) for agent in agents]
        halves.sort(key=lambda team: agents[0] not in team)
        return [tuple(agent for agent in agents if agent in team) for team in halves]


@contextmanager
def own_randomness() -> Iterator[None]:
    """Give the same draws every time, and leave the program's generators as they were."""
    import torch

    python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(0)
    np.random.seed(0)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensors)
