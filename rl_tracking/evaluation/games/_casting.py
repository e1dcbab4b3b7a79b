"""Who sits where in each game of a batch."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tree

from rl_tracking.errors import ArgumentError
from rl_tracking.evaluation.episodes._env_groups import seed_global_generators
from rl_tracking.evaluation.episodes._episode import OPPONENT, Cast, Rules
from rl_tracking.evaluation.episodes._metrics import PART_METRIC, RETURN, modules_in
from rl_tracking.evaluation.games._game import Side
from rl_tracking.evaluation.games._players import ModulePlayer, Player, SimplePlayer
from rl_tracking.evaluation.workers._batch import Opponent
from rl_tracking.policy import Inference, Lineup, ModuleChoice, Seating, blank_episode

_MOST_REDRAWS = 100


def team_of(seating: Seating, agents: Sequence[Any], module: ModuleChoice) -> Lineup | None:
    """A checkpoint's players for some seats, unless it lacks one."""
    chosen = {agent: seating.player_for(agent, module) for agent in agents}
    found = {agent: name for agent, name in chosen.items() if name}
    return seating.lineup(found) if len(found) == len(agents) else None


class OwnMapping:
    """A casting in which the checkpoint fills every seat, as its evaluation does.

    With `as_loaded`, it fills them as `predict` does.
    """

    def __init__(self, inference: Inference, rules: Rules, *, as_loaded: bool = False) -> None:
        seating = self._seating = inference.seating
        self._player = ModulePlayer(inference, not rules.deterministic, bool(rules.episode_metrics))
        choose = seating.for_acting if as_loaded else seating.for_evaluation
        self.lineup = choose(rules.module)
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

    def cast(self) -> Cast:
        seats = self._seats.items()
        marks = {
            name: f"{[agent for agent, seat in seats if name in seat]} {_weights_hash(module)}"
            for name in self._possible
            if (module := self._seating.modules.get(name)) is not None
        }
        return Cast(self.metric, marks, self._seating.trained)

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
    """A casting in which the checkpoint meets the opponents of another one, the host.

    It takes the place of the host's learner. If `subject` is a metric of an agent or a module, it
    takes the place of that one instead.
    """

    def __init__(self, inference: Inference, host: Inference, rules: Rules, subject: str) -> None:
        self._own, self._host = inference.seating, host.seating
        self._players = [ModulePlayer(each, not rules.deterministic) for each in (inference, host)]
        self._mapping = OwnMapping(host, rules)
        self._subject = match.groups()[:2] if (match := PART_METRIC.fullmatch(subject)) else None

    @property
    def are_all_networks(self) -> bool:
        return self._mapping.are_all_networks

    def cast(self) -> Cast:
        return Cast(self._mapping.metric)

    def _is_ours(self, agent: Any, module: str) -> bool:
        if self._subject is None:
            return module in self._host.trained
        kind, name = self._subject
        return str(agent) == name if kind == "agents" else module in modules_in(name)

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
    """A casting in which the checkpoint takes each seat in turn, against one opponent."""

    def __init__(
        self, inference: Inference, opponent: Opponent, rival: Inference | None, rules: Rules
    ) -> None:
        self._seating, self._module = inference.seating, rules.module
        self._opponent, self._rival = opponent, rival
        self._player = ModulePlayer(inference, not rules.deterministic)
        self._other: Player = SimplePlayer(inference.action_space, opponent.function)
        if rival:
            self._other = ModulePlayer(rival, not rules.deterministic)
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
        if self._rival is None:
            return Lineup(dict.fromkeys(agents, OPPONENT))
        return team_of(self._rival.seating, agents, self._opponent.module)

    def cast(self) -> Cast:
        return Cast()

    def sides(self, seed: int, leg: int) -> list[Side]:
        return self.seatings[(seed + leg) % len(self.seatings)]


Casting = OwnMapping | HostsMapping | AgainstOpponent


def _has_weights(module: Any) -> bool:
    return hasattr(module, "parameters") and next(module.parameters(), None) is not None


def _weights_hash(module: Any) -> str:
    total = hashlib.sha256(type(module).__qualname__.encode())
    state: Mapping[str, Any] = module.get_state() if _has_weights(module) else {}
    for leaf in tree.flatten(dict(state)):
        total.update(np.asarray(leaf).tobytes())
    return total.hexdigest()[:12]
