"""Who plays a game, on which seats: a checkpoint's modules, chance, or the user's function."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import tree

from rl_tracking.errors import ArgumentError
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation.episodes._env_groups import seed_global_generators
from rl_tracking.evaluation.episodes._episode import OPPONENT, Participants, modules_in
from rl_tracking.evaluation.episodes._rules import Actor, Rule, chance_for
from rl_tracking.evaluation.workers._batch import CheckpointOpponent
from rl_tracking.policy import Inference, Lineup, ModuleChoice, Seating, Step, blank_episode
from rl_tracking.results import AGENTS, RETURN, Metric

_MOST_REDRAWS = 100


class View(Protocol):
    """One game, as far as a player has seen it."""

    remembers: bool

    def observe(self, step: Step) -> None: ...


class Player(Protocol):
    """Acts for its agents in many games at once."""

    def begin(self, lineup: Lineup, first: Step, game_id: str, seed: int) -> View: ...

    def act(self, views: Sequence[Any]) -> list[dict[Any, Any]]: ...


class Side(NamedTuple):
    """A player, and who it fields for which agents."""

    player: Player
    lineup: Lineup
    is_opponent: bool = False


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
    actors: dict[Any, Actor]  # By agent
    step: Step
    remembers = False

    def observe(self, step: Step) -> None:
        self.step = step


@dataclass(frozen=True, eq=False)
class SimplePlayer:
    """A rule as a player. By default it is chance."""

    action_space: Any  # By agent
    rule: Rule = Rule("random")  # noqa: RUF009

    def begin(self, lineup: Lineup, first: Step, game_id: str, seed: int) -> View:
        chance, agents = chance_for(seed), sorted(lineup.modules, key=str)
        return _Latest({a: self.rule.actor(self.action_space[a], chance) for a in agents}, first)

    def act(self, views: Sequence[Any]) -> list[dict[Any, Any]]:
        return [self._act(view) for view in views]

    def _act(self, view: _Latest) -> dict[Any, Any]:
        acting, infos = view.step.acting, view.step.info or {}
        return {
            agent: actor(acting[agent], infos.get(agent))
            for agent, actor in view.actors.items()
            if agent in acting
        }


def team_of(seating: Seating, agents: Sequence[Any], module: ModuleChoice) -> Lineup | None:
    """A checkpoint's players for some seats, unless it lacks one."""
    chosen = {agent: seating.player_for(agent, module) for agent in agents}
    found = {agent: name for agent, name in chosen.items() if name}
    return seating.lineup(found) if len(found) == len(agents) else None


class OwnMapping:
    """The checkpoint fills every seat, as its evaluation does.

    With `as_loaded`, it fills them as `predict` does.
    """

    def __init__(
        self, inference: Inference, options: EvaluationOptions, *, as_loaded: bool = False
    ) -> None:
        seating = self._seating = inference.seating
        self._player = ModulePlayer(
            inference, not options.deterministic, bool(options.episode_metrics)
        )
        choose = seating.for_acting if as_loaded else seating.for_evaluation
        self.lineup = choose(options.module)
        is_training = self.lineup.mapping is seating.training
        drawn = seating.training_seats if is_training else seating.evaluation_seats
        named = {agent: [module] for agent, module in self.lineup.modules.items()}
        self._seats = {agent: sorted(counts) for agent, counts in drawn.items()} | named
        self._possible = sorted({module for each in self._seats.values() for module in each})
        self.can_draw = all(self._seats.values())

    @property
    def meets_untrained(self) -> bool:
        return 0 < len(self._learners) < len(self._possible)

    @property
    def _learners(self) -> list[str]:
        return [name for name in self._possible if name in self._seating.trained]

    @property
    def are_all_networks(self) -> bool:
        return all(_has_weights(self._seating.modules.get(name)) for name in self._possible)

    @property
    def metric(self) -> str:
        return f"modules/{'+'.join(self._learners)}/{RETURN}" if self.meets_untrained else RETURN

    def participants(self) -> Participants:
        marks = {}
        for name in self._possible:
            if name in self._seating.modules:
                agents = [agent for agent, seat in self._seats.items() if name in seat]
                marks[name] = f"{agents} {_weights_hash(self._seating.modules[name])}"
        return Participants(self.metric, marks, self._seating.trained)

    def draw(self, seed: int) -> dict[Any, str]:
        """An episode's modules by agent. One without a trained module would measure nothing."""
        seed_global_generators(seed)
        for attempt in range(_MOST_REDRAWS):
            episode = blank_episode(f"{seed} {attempt}", self.lineup)
            drawn = {agent: str(episode.module_for(agent)) for agent in self._seats}
            if not self._learners or set(drawn.values()) & set(self._learners):
                break
        return drawn

    def sides(self, seed: int, leg: int) -> list[Side]:
        if self.can_draw and any(len(seat) > 1 for seat in self._seats.values()):
            return [Side(self._player, Lineup(self.draw(seed), None, self.lineup.aliases))]
        return [Side(self._player, self.lineup)]


class HostsMapping:
    """The checkpoint meets the opponents of another one, the host.

    It takes the place of the host's learner. If `subject` is a metric of an agent or a module, it
    takes the place of that one instead.
    """

    def __init__(
        self,
        inference: Inference,
        host: Inference,
        options: EvaluationOptions,
        subject: Metric | None,
    ) -> None:
        self._own, self._host = inference.seating, host.seating
        self._players = [
            ModulePlayer(each, not options.deterministic) for each in (inference, host)
        ]
        self._mapping = OwnMapping(host, options)
        self._subject = subject

    @property
    def are_all_networks(self) -> bool:
        return self._mapping.are_all_networks

    def participants(self) -> Participants:
        return Participants(self._mapping.metric)

    def _is_ours(self, agent: Any, module: str) -> bool:
        if self._subject is None:
            return module in self._host.trained
        if self._subject.namespace == AGENTS:
            return str(agent) == self._subject.part
        return module in modules_in(self._subject.part)

    def sides(self, seed: int, leg: int) -> list[Side]:
        drawn, ours = self._mapping.draw(seed), {}
        for agent in [agent for agent, module in drawn.items() if self._is_ours(agent, module)]:
            module = drawn.pop(agent)
            if module not in self._own.modules:  # A league gains learners as it goes.
                module = self._own.player_for(agent, None) or module
            self._own.require(module)
            ours[agent] = module
        lineups = self._own.lineup(ours), self._host.lineup(drawn)
        pairs = zip(self._players, lineups, strict=True)
        return [Side(player, lineup) for player, lineup in pairs if lineup.modules]


class AgainstOpponent:
    """The checkpoint takes each seat in turn, against one opponent."""

    def __init__(
        self,
        inference: Inference,
        opponent: Rule | CheckpointOpponent,
        rival: Inference | None,
        options: EvaluationOptions,
    ) -> None:
        self._seating, self._module = inference.seating, options.module
        self._opponent, self._rival = opponent, rival
        self._player = ModulePlayer(inference, not options.deterministic)
        self._other: Player
        if isinstance(opponent, Rule):
            self._other = SimplePlayer(inference.action_space, opponent)
        else:
            assert rival
            self._other = ModulePlayer(rival, not options.deterministic)
            if rival.seating.spaces.keys() != self._seating.spaces.keys():
                raise ArgumentError(
                    f"The two checkpoints are of different games: their agents are "
                    f"{list(self._seating.spaces)} and {list(rival.seating.spaces)}."
                )
        self.are_all_networks = rival is not None and all(
            _has_weights(rival.seating.modules[module])
            for _, *others in self.seatings
            for side in others
            for module in side.lineup.modules.values()
        )

    @cached_property
    def seatings(self) -> list[list[Side]]:
        teams, found = self._seating.sides, []
        for team in teams:
            own = team_of(self._seating, team, self._module)
            others = [self._opponents_team(other) for other in teams if other != team]
            if own and others and all(others):
                rest = (Side(self._other, lineup, True) for lineup in others if lineup)
                found.append([Side(self._player, own), *rest])
        if not found:
            raise ArgumentError(
                f"There is no seat on which the checkpoint can meet {self._opponent.name}: the "
                f"agents are {list(self._seating.spaces)}, and each needs a module that was made "
                "for its spaces. Choose with module= and opponent=, or pass opponent='random'."
            )
        return found

    def _opponents_team(self, agents: Sequence[Any]) -> Lineup | None:
        if isinstance(self._opponent, Rule):
            return Lineup(dict.fromkeys(agents, OPPONENT))
        assert self._rival
        return team_of(self._rival.seating, agents, self._opponent.module)

    def participants(self) -> Participants:
        return Participants()

    def sides(self, seed: int, leg: int) -> list[Side]:
        return self.seatings[(seed + leg) % len(self.seatings)]


class RuleInItsPlace:
    """A baseline takes the seats that the checkpoint has in another plan."""

    are_all_networks = False

    def __init__(
        self, plan: OwnMapping | HostsMapping | AgainstOpponent, player: SimplePlayer
    ) -> None:
        self._plan, self._player = plan, player

    def participants(self) -> Participants:
        return self._plan.participants()

    def sides(self, seed: int, leg: int) -> list[Side]:
        if isinstance(self._plan, OwnMapping):
            return [Side(self._player, Lineup(self._plan.draw(seed)))]
        own, *others = self._plan.sides(seed, leg)
        return [own._replace(player=self._player), *others]


SeatPlan = OwnMapping | HostsMapping | AgainstOpponent | RuleInItsPlace


def _has_weights(module: Any) -> bool:
    return hasattr(module, "parameters") and next(module.parameters(), None) is not None


def _weights_hash(module: Any) -> str:
    total = hashlib.sha256(type(module).__qualname__.encode())
    state: Mapping[str, Any] = module.get_state() if _has_weights(module) else {}
    for leaf in tree.flatten(dict(state)):
        total.update(np.asarray(leaf).tobytes())
    return total.hexdigest()[:12]
