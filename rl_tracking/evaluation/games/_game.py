"""Episodes of a multi-agent env, and its kind of game. Random play shows that for any player."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, median
from typing import Any, NamedTuple

import numpy as np
import tree
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rl_tracking.errors import ArgumentError
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation.episodes._env_groups import Envs, core_of, mark_of
from rl_tracking.evaluation.episodes._episode import (
    OPPONENT,
    Episode,
    GameKind,
    PlayedEnv,
    are_competitive,
    returns_by_side,
)
from rl_tracking.evaluation.episodes._rollout import infos_in, measure, play_side_by_side
from rl_tracking.evaluation.episodes._rules import random_actions
from rl_tracking.evaluation.games._players import (
    OwnMapping,
    Player,
    Side,
    SimplePlayer,
    team_of,
)
from rl_tracking.policy import History, Inference, Lineup, Step, episode_id
from rl_tracking.rllib import copied
from rl_tracking.runtime import conform
from rl_tracking.scores import have_one_prize, outcome
from rl_tracking.utils.text import digest

_FEWEST_GAMES, _MOST_GAMES = 4, 16
_PATIENCE = 8  # Where a draw pays nothing, it takes more games to show a contest.
_REPLAYS = 2  # Of each of the first games, with the same moves and other seeds
_LONGEST_GAME, _LONGEST_BOARD_GAME = 3000, 500
_LONGEST_OPENING = 4
_ROUNDING = 1e-6


class GameSetup(NamedTuple):
    """One game to play. Its first `opening_moves` steps are random, and depend on the seed only."""

    seed: int
    sides: Sequence[Side]
    opening_moves: int = 0
    leg: int = 0  # Tells apart the games that share a seed
    players_seed: int | None = None


class Game:
    """One multi-agent episode that is being played."""

    def __init__(
        self,
        inference: Inference,
        setup: GameSetup,
        options: EvaluationOptions,
        observation: Any,
        info: Any,
    ) -> None:
        self.over, self.setup = False, setup
        self._inference, self._options = inference, options
        self._returns: dict[Any, float] = defaultdict(float)
        self._turns: Counter[Any] = Counter()
        self._moves: list[Any] = []
        self._capped = False
        if setup.opening_moves:
            self._chance = np.random.default_rng([setup.seed, 2])

        self._mark = mark_of(observation)
        self.latest = Step(self._conform(observation), {}, {}, {}, copied(info))
        self._playing = set(observation)
        game_id = episode_id(f"{setup.seed} {setup.leg}")
        seed = setup.seed if setup.players_seed is None else setup.players_seed
        self.views = [s.player.begin(s.lineup, self.latest, game_id, seed) for s in setup.sides]
        self._is_kept = bool(options.episode_metrics) or any(view.remembers for view in self.views)
        # As in training, metrics see what the env gave and took, not what connectors made of it.
        self._record = None
        if options.episode_metrics:
            start = self._conform(observation), copied(info), game_id
            self._record = inference.record(*start, lambda agent, _: self._module_of(agent))

    @property
    def asks_the_players(self) -> bool:
        """Whether the players act now. In the opening, they do only to keep their memory."""
        return self._is_kept or len(self._moves) >= self.setup.opening_moves

    def for_the_env(self, actions: dict[Any, Any]) -> dict[Any, Any]:
        if len(self._moves) < self.setup.opening_moves:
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
        self._capped = not is_done and len(self._moves) >= self._options.max_episode_steps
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
        rivals = [side.lineup.modules for side in self.setup.sides if side.is_opponent]
        if rivals:
            own = self.setup.sides[0].lineup.modules
            total = sum(self._returns.get(agent, 0.0) for agent in own)
            best = max(fmean(self._returns.get(agent, 0.0) for agent in team) for team in rivals)
            result = outcome(total / len(own), best)
        return Episode(
            seed=self.setup.seed,
            total_reward=total,
            length=len(self._moves),
            capped=self._capped,
            mark=self._mark,
            agent_returns=returns,
            metrics=measure(self._options, self._record),
            modules={str(agent): self._module_of(agent) for agent in agents},
            turns={str(agent): self._turns[agent] for agent in agents},
            outcome=result,
            moves=digest(repr((self._moves, sorted(returns.items()))), 16),
            infos=infos_in(self._options, self._record),
        )

    def _module_of(self, agent: Any) -> str:
        for side in self.setup.sides:
            if agent in side.lineup.modules:
                return OPPONENT if side.is_opponent else side.lineup.modules[agent]
        view = self.views[0]
        return view.module_for(agent) if isinstance(view, History) else OPPONENT

    def _conform(self, observation: Mapping[Any, Any]) -> dict[Any, Any]:
        known = self._inference.observation_space.spaces
        unknown = observation.keys() - known.keys()
        if unknown:
            raise ArgumentError(f"The checkpoint has agents {list(known)}, not {list(unknown)}.")
        return {agent: conform(known[agent], value) for agent, value in observation.items()}


def _plain(action: Any) -> Any:
    """An action as data that is equal for equal actions, whoever chose them."""
    if isinstance(action, int | np.integer):
        return int(action)
    return [np.asarray(leaf).tolist() for leaf in tree.flatten(action)]


def require_agents(envs: Envs) -> None:
    if not any(isinstance(each, MultiAgentEnv) for each in (envs.first, core_of(envs.first))):
        raise ArgumentError(
            "This checkpoint is multi-agent, so the env must be a MultiAgentEnv. "
            "RLlib's ParallelPettingZooEnv and PettingZooEnv wrap PettingZoo's."
        )


def play_games(
    inference: Inference, envs: Envs, setups: Mapping[int, GameSetup], options: EvaluationOptions
) -> list[Episode]:
    """Play a game in each of some slots."""
    seeds = {slot: setup.seed for slot, setup in setups.items()}
    begin = {slot: partial(Game, inference, setups[slot], options) for slot in setups}
    return play_side_by_side(envs, seeds, begin, choose)


def choose(games: Sequence[Game]) -> list[dict[Any, Any]]:
    """The next actions in each game, with one call of each player."""
    by_player: dict[Player, list[tuple[int, Any]]] = defaultdict(list)
    for row, game in enumerate(games):
        if not game.asks_the_players:
            continue
        acting = game.latest.acting
        for (player, lineup, _), view in zip(game.setup.sides, game.views, strict=True):
            if len(game.views) == 1 or not acting.keys().isdisjoint(lineup.modules):
                by_player[player].append((row, view))
    actions: list[dict[Any, Any]] = [{} for _ in games]
    for player, turns in by_player.items():
        for (row, _), chosen in zip(turns, player.act([view for _, view in turns]), strict=True):
            actions[row] |= chosen
    return [game.for_the_env(chosen) for game, chosen in zip(games, actions, strict=True)]


class _SeenEnough(Exception):
    """The answer is known, or no time is left for it."""


class _RandomPlay:
    """Plays random games. With `board_games_only`, it gives up at the first sign of another."""

    def __init__(
        self,
        inference: Inference,
        envs: Envs,
        options: EvaluationOptions,
        *,
        board_games_only: bool = False,
        seconds: float = np.inf,
        most_games: int = _MOST_GAMES,
    ) -> None:
        self.games: list[Episode] = []
        self.is_deterministic = False
        self._inference, self._envs = inference, envs
        self._board_games_only, self._end = board_games_only, time.monotonic() + seconds
        longest = _LONGEST_BOARD_GAME if board_games_only else _LONGEST_GAME
        steps = min(options.max_episode_steps, longest)
        self._options = replace(options, episode_metrics={}, max_episode_steps=steps)
        # Each team goes under a name of its own, so that its return can be told apart.
        teams = enumerate(inference.seating.sides)
        lineup = Lineup({agent: str(number) for number, team in teams for agent in team})
        self._sides = [Side(SimplePlayer(inference.action_space), lineup)]
        # An env without a mask may raise at an illegal move. Then it gets no random opening.
        try:
            self._explore(most_games)
        except Exception as error:
            self.is_deterministic &= isinstance(error, _SeenEnough) and not board_games_only

    def _explore(self, most_games: int) -> None:
        for number in range(_PATIENCE * most_games):
            if number >= most_games and not have_one_prize(returns_by_side(self.games)):
                return
            episode, course = self._play(number, number)
            self.games.append(episode)
            if number < _FEWEST_GAMES and (self.is_deterministic or not number):
                for replay in range(1, _REPLAYS + 1):
                    self.is_deterministic = self._play(number + 100 * replay, number)[1] == course
                    if not self.is_deterministic:
                        break
            if self._board_games_only and (episode.capped or not self.is_deterministic):
                raise _SeenEnough
            if number + 1 >= _FEWEST_GAMES and are_competitive(self.games):
                return

    def _play(self, seed: int, players_seed: int) -> tuple[Episode, list[Any]]:
        """A game, and all that was seen and paid in it. That omits who began, which is a draw."""
        course: list[Any] = []
        turns: list[tuple[Game, list[Any]]] = []  # Who has just acted

        def note_the_pay() -> None:
            for game, agents in turns:
                course.append([game.latest.reward.get(agent) for agent in agents])

        def note_and_choose(games: list[Game]) -> list[Any]:
            (game,) = games
            note_the_pay()
            acting, paid = game.latest.acting, any(game.latest.reward.values())
            is_other = self._board_games_only and (len(acting) > 1 or paid)
            if is_other or time.monotonic() > self._end:
                raise _SeenEnough
            course.append([np.asarray(x).tolist() for x in tree.flatten(list(acting.values()))])
            turns[:] = [(game, list(acting))]
            return choose(games)

        setup = GameSetup(seed, self._sides, players_seed=players_seed)
        begin = partial(Game, self._inference, setup, self._options)
        (episode,) = play_side_by_side(self._envs, {0: seed}, {0: begin}, note_and_choose)
        note_the_pay()
        return episode, course

    @property
    def opening_moves(self) -> int:
        """About a third of a game, so that the players decide it."""
        length = median(game.length for game in self.games) if self.is_deterministic else 0
        return min(_LONGEST_OPENING, int(length + 1) // 3) if length >= 3 else 0


def board_game_opening(inference: Inference, envs: Envs, options: EvaluationOptions) -> int:
    """The random moves that vary a deterministic, turn-based game that pays only at its end.

    Any other env gets none, since they would take a part of the return that is being measured.
    """
    tried = _RandomPlay(inference, envs, options, board_games_only=True)
    return tried.opening_moves if are_competitive(tried.games) else 0


def find_teams(
    inference: Inference,
    envs: Envs,
    options: EvaluationOptions,
    seconds: float = np.inf,
) -> None:
    """Where the mapping shows no teams, take agents that are always paid alike for one."""
    seating = inference.seating
    if len(seating.sides) <= 2 or len(seating.sides) % 2 or seating.has_sought_teams:
        return
    tried = _RandomPlay(inference, envs, options, seconds=seconds, most_games=_FEWEST_GAMES)
    teams: dict[tuple[float, ...], list[Any]] = {}
    for agent in seating.spaces:
        pay = tuple(game.agent_returns.get(str(agent), 0.0) for game in tried.games)
        teams.setdefault(pay, []).append(agent)
    if [2 * len(team) for team in teams.values()] == [len(seating.spaces)] * 2:
        seating.sides = [tuple(team) for team in teams.values()]
    seating.has_sought_teams = True


def game_kind(
    inference: Inference, envs: Envs, options: EvaluationOptions, seconds: float, played: PlayedEnv
) -> GameKind:
    """Play random games for about `seconds`, and say what kind of game they show."""
    seating, mapping = inference.seating, OwnMapping(inference, replace(options, module=None))
    find_teams(inference, envs, options, seconds / 2)
    tried = _RandomPlay(inference, envs, options, seconds=seconds)
    totals = [game.total_reward for game in tried.games]
    shares = {tuple(sorted(game.agent_returns.items())) for game in tried.games}
    scale = max((abs(value) for share in shares for _, value in share), default=0)
    trained = set(seating.trained)
    return GameKind(
        why_no_matches=_why_no_matches(inference, options),
        is_competitive=are_competitive(tried.games),
        has_constant_sum=len(shares) > 1 and bool(np.ptp(totals) <= _ROUNDING * scale),
        is_deterministic=tried.is_deterministic,
        opening_moves=tried.opening_moves,
        knows_both_seats=all(trained & set(counts) for counts in seating.training_seats.values()),
        meets_untrained=mapping.meets_untrained and mapping.can_draw,
        trained=seating.trained,
        played=played,
    )


def _why_no_matches(inference: Inference, options: EvaluationOptions) -> str | None:
    sides = inference.seating.sides
    if len(sides) != 2:
        return f"a match needs two sides, and this env has {len(sides)}"
    for team in sides:
        if team_of(inference.seating, team, options.module) is None:
            return f"the roles differ, and its player was not made for that of {team[0]!r}"
    return None
