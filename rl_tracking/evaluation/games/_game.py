"""Episodes of a multi-agent env, in which each side may be another player's."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import tree

from rl_tracking.errors import ArgumentError
from rl_tracking.evaluation.episodes._env_groups import Envs, core_of
from rl_tracking.evaluation.episodes._episode import OPPONENT, Episode, Rules
from rl_tracking.evaluation.episodes._rollout import measure, play_side_by_side
from rl_tracking.evaluation.episodes._tape import mark_of
from rl_tracking.evaluation.games._players import Player, random_actions
from rl_tracking.policy import History, Inference, Lineup, Step, episode_id
from rl_tracking.rllib import copied
from rl_tracking.runtime import conform
from rl_tracking.scores import outcome
from rl_tracking.utils.text import digest


class Side(NamedTuple):
    """A player, and who it fields for which agents."""

    player: Player
    lineup: Lineup
    is_opponent: bool = False


class Fixture(NamedTuple):
    """One game to play. Its first `opening_moves` steps are random, and depend on the seed only."""

    seed: int
    sides: Sequence[Side]
    opening_moves: int = 0
    leg: int = 0  # Tells apart the games that share a seed
    players_seed: int | None = None


class Game:
    """One multi-agent episode that is being played."""

    def __init__(
        self, inference: Inference, fixture: Fixture, rules: Rules, observation: Any, info: Any
    ) -> None:
        self.over, self.fixture = False, fixture
        self._inference, self._rules = inference, rules
        self._returns: dict[Any, float] = defaultdict(float)
        self._turns: Counter[Any] = Counter()
        self._moves: list[Any] = []
        self._capped = False
        if fixture.opening_moves:
            self._chance = np.random.default_rng([fixture.seed, 2])

        self._mark = mark_of(observation)
        self.latest = Step(self._conform(observation), {}, {}, {}, copied(info))
        self._playing = set(observation)
        game_id = episode_id(f"{fixture.seed} {fixture.leg}")
        seed = fixture.seed if fixture.players_seed is None else fixture.players_seed
        self.views = [s.player.begin(s.lineup, self.latest, game_id, seed) for s in fixture.sides]
        self._is_kept = bool(rules.episode_metrics) or any(view.remembers for view in self.views)
        # As in training, metrics see what the env gave and took, not what connectors made of it.
        self._record = None
        if rules.episode_metrics:
            start = self._conform(observation), copied(info), game_id
            self._record = inference.record(*start, lambda agent, _: self._module_of(agent))

    @property
    def asks_the_players(self) -> bool:
        """Whether the players act now. In the opening, they do only to keep their memory."""
        return self._is_kept or len(self._moves) >= self.fixture.opening_moves

    def for_the_env(self, actions: dict[Any, Any]) -> dict[Any, Any]:
        if len(self._moves) < self.fixture.opening_moves:
            space = self._inference.action_space
            actions = random_actions(space, self.latest.acting, self.latest.info, self._chance)
        self._turns.update(actions.keys())
        self._moves.append([(agent, _plain(actions[agent])) for agent in sorted(actions, key=str)])
        self._actions = actions
        # An env may change its action in place, and write each step into the same arrays and dicts.
        return copied(actions) if self._is_kept else actions

    def observe(self, step: Step) -> None:
        observation, *rest = step
        step = Step(self._conform(observation), *(copied(rest) if self._is_kept else rest))
        self.latest = step
        for agent, reward in step.reward.items():
            self._returns[agent] += float(reward)
        if self._record is not None:
            (first, *others) = self.views
            outputs = first.outputs if isinstance(first, History) and not others else {}
            self._record.choose(self._actions, outputs)
            self._record.observe(Step(self._conform(observation), *copied(rest)))

        ended = step.ended
        self._playing = (self._playing | observation.keys()) - ended
        is_done = "__all__" in ended or not self._playing
        self._capped = not is_done and len(self._moves) >= self._rules.max_episode_steps
        self.over = is_done or self._capped
        if self.over:
            self._mark = mark_of((self._mark, observation))
        else:
            for view in self.views:
                view.observe(step)

    def result(self) -> Episode:
        paid = (agent for agent, value in self._returns.items() if value)
        agents = sorted({*self._turns, *paid} - {"__all__"}, key=str)
        returns = {str(agent): value for agent, value in self._returns.items()}
        total, result = sum(self._returns.values(), 0.0), None
        if rivals := [side.lineup.modules for side in self.fixture.sides if side.is_opponent]:
            own = self.fixture.sides[0].lineup.modules
            total = sum(self._returns.get(agent, 0.0) for agent in own)
            best = max(fmean(self._returns.get(agent, 0.0) for agent in team) for team in rivals)
            result = outcome(total / len(own), best)
        return Episode(
            self.fixture.seed,
            total,
            len(self._moves),
            self._capped,
            self._mark,
            returns,
            measure(self._rules, self._record),
            {str(agent): self._module_of(agent) for agent in agents},
            {str(agent): self._turns[agent] for agent in agents},
            result,
            digest(repr((self._moves, sorted(returns.items()))), 16),
        )

    def _module_of(self, agent: Any) -> str:
        for side in self.fixture.sides:
            if agent in side.lineup.modules:
                return OPPONENT if side.is_opponent else side.lineup.modules[agent]
        view = self.views[0]
        return view.module_for(agent) if isinstance(view, History) else OPPONENT

    def _conform(self, observation: Mapping[Any, Any]) -> dict[Any, Any]:
        known = self._inference.observation_space.spaces
        if unknown := observation.keys() - known.keys():
            raise ArgumentError(f"The checkpoint has agents {list(known)}, not {list(unknown)}.")
        return {agent: conform(known[agent], value) for agent, value in observation.items()}


def _plain(action: Any) -> Any:
    """An action as data that is equal for equal actions, whoever chose them."""
    if isinstance(action, int | np.integer):
        return int(action)
    return [np.asarray(leaf).tolist() for leaf in tree.flatten(action)]


def require_agents(envs: Envs) -> None:
    from ray.rllib.env.multi_agent_env import MultiAgentEnv

    if not any(isinstance(each, MultiAgentEnv) for each in (envs.first, core_of(envs.first))):
        raise ArgumentError(
            "This checkpoint is multi-agent, so the env must be a MultiAgentEnv. "
            "RLlib's ParallelPettingZooEnv and PettingZooEnv wrap PettingZoo's."
        )


def play_games(
    inference: Inference, envs: Envs, fixtures: Mapping[int, Fixture], rules: Rules
) -> list[Episode]:
    """Play a game in each of some slots."""
    seeds = {slot: fixture.seed for slot, fixture in fixtures.items()}
    begin = {slot: partial(Game, inference, fixtures[slot], rules) for slot in fixtures}
    return play_side_by_side(envs, seeds, begin, choose)


def choose(games: Sequence[Game]) -> list[dict[Any, Any]]:
    """The next actions in each game, with one call of each player."""
    by_player: dict[Player, list[tuple[int, Any]]] = defaultdict(list)
    for row, game in enumerate(games):
        if not game.asks_the_players:
            continue
        acting = game.latest.acting
        for (player, lineup, _), view in zip(game.fixture.sides, game.views, strict=True):
            if len(game.views) == 1 or not acting.keys().isdisjoint(lineup.modules):
                by_player[player].append((row, view))
    actions: list[dict[Any, Any]] = [{} for _ in games]
    for player, turns in by_player.items():
        for (row, _), chosen in zip(turns, player.act([view for _, view in turns]), strict=True):
            actions[row] |= chosen
    return [game.for_the_env(chosen) for game, chosen in zip(games, actions, strict=True)]
