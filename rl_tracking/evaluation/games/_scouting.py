"""What kind of game an env is. Random play shows that, and shows the same for any checkpoint."""

import time
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import tree

from rl_tracking.evaluation.episodes._env_groups import Envs
from rl_tracking.evaluation.episodes._episode import Episode, GameKind, Rules, are_competitive
from rl_tracking.evaluation.episodes._rollout import play_side_by_side
from rl_tracking.evaluation.games._casting import OwnMapping, team_of
from rl_tracking.evaluation.games._game import Fixture, Game, Side, choose
from rl_tracking.evaluation.games._players import SimplePlayer
from rl_tracking.policy import Inference, Lineup
from rl_tracking.scores import have_one_prize

_FEWEST_GAMES, _MOST_GAMES = 4, 16
_PATIENCE = 8  # Where a draw pays nothing, it takes more games to show a contest.
_REPLAYS = 2  # Of each of the first games, with the same moves and other seeds
_LONGEST_GAME, _LONGEST_BOARD_GAME = 3000, 500
_LONGEST_OPENING = 4
_ROUNDING = 1e-6


class _StopScouting(Exception):
    """The answer is known, or no time is left for it."""


class _Scout:
    """Plays random games. With `board_games_only`, it gives up at the first sign of another."""

    def __init__(
        self,
        inference: Inference,
        envs: Envs,
        rules: Rules,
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
        steps = min(rules.max_episode_steps, longest)
        self._rules = rules._replace(episode_metrics={}, max_episode_steps=steps)
        # Each team goes under a name of its own, so that its return can be told apart.
        teams = enumerate(inference.seating.sides)
        lineup = Lineup({agent: str(number) for number, team in teams for agent in team})
        self._sides = [Side(SimplePlayer(inference.action_space), lineup)]
        # An env without a mask may raise at an illegal move. Then it gets no random opening.
        try:
            self._explore(most_games)
        except Exception as error:
            self.is_deterministic &= isinstance(error, _StopScouting) and not board_games_only

    def _explore(self, most_games: int) -> None:
        for number in range(_PATIENCE * most_games):
            returns = ((game.sides[0][1], game.sides[1][1]) for game in self.games if game.sides)
            if number >= most_games and not have_one_prize(returns):
                return
            episode, course = self._play(number, number)
            self.games.append(episode)
            if number < _FEWEST_GAMES and (self.is_deterministic or not number):
                for replay in range(1, _REPLAYS + 1):
                    self.is_deterministic = self._play(number + 100 * replay, number)[1] == course
                    if not self.is_deterministic:
                        break
            if self._board_games_only and (episode.capped or not self.is_deterministic):
                raise _StopScouting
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
                raise _StopScouting
            course.append([np.asarray(x).tolist() for x in tree.flatten(list(acting.values()))])
            turns[:] = [(game, list(acting))]
            return choose(games)

        fixture = Fixture(seed, self._sides, players_seed=players_seed)
        begin = partial(Game, self._inference, fixture, self._rules)
        (episode,) = play_side_by_side(self._envs, {0: seed}, {0: begin}, note_and_choose)
        note_the_pay()
        return episode, course

    @property
    def opening_moves(self) -> int:
        """About a third of a game, so that the players decide it."""
        length = median(game.length for game in self.games) if self.is_deterministic else 0
        return min(_LONGEST_OPENING, int(length + 1) // 3) if length >= 3 else 0


def board_game_opening(inference: Inference, envs: Envs, rules: Rules) -> int:
    """The random moves that vary a deterministic, turn-based game that pays only at its end.

    Any other env gets none, since they would take a part of the return that is being measured.
    """
    scout = _Scout(inference, envs, rules, board_games_only=True)
    return scout.opening_moves if are_competitive(scout.games) else 0


def find_teams(
    inference: Inference,
    envs: Envs,
    rules: Rules,
    seconds: float = np.inf,
) -> None:
    """Where the mapping shows no teams, take agents that are always paid alike for one."""
    seating = inference.seating
    if len(seating.sides) <= 2 or len(seating.sides) % 2 or seating.has_sought_teams:
        return
    scout = _Scout(inference, envs, rules, seconds=seconds, most_games=_FEWEST_GAMES)
    teams: dict[tuple[float, ...], list[Any]] = {}
    for agent in seating.spaces:
        pay = tuple(game.agent_returns.get(str(agent), 0.0) for game in scout.games)
        teams.setdefault(pay, []).append(agent)
    if [2 * len(team) for team in teams.values()] == [len(seating.spaces)] * 2:
        seating.sides = [tuple(team) for team in teams.values()]
    seating.has_sought_teams = True


def game_kind(inference: Inference, envs: Envs, rules: Rules, seconds: float) -> GameKind:
    """Play random games for about `seconds`, and say what kind of game they show."""
    seating, mapping = inference.seating, OwnMapping(inference, rules._replace(module=None))
    find_teams(inference, envs, rules, seconds / 2)
    scout = _Scout(inference, envs, rules, seconds=seconds)
    totals = [game.total_reward for game in scout.games]
    shares = {tuple(sorted(game.agent_returns.items())) for game in scout.games}
    scale = max((abs(value) for share in shares for _, value in share), default=0)
    trained = set(seating.trained)
    return GameKind(
        _why_no_matches(inference, rules),
        are_competitive(scout.games),
        len(shares) > 1 and bool(np.ptp(totals) <= _ROUNDING * scale),
        scout.is_deterministic,
        scout.opening_moves,
        all(trained & set(counts) for counts in seating.training_seats.values()),
        mapping.meets_untrained and mapping.can_draw,
        seating.trained,
    )


def _why_no_matches(inference: Inference, rules: Rules) -> str | None:
    sides = inference.seating.sides
    if len(sides) != 2:
        return f"a match needs two sides, and this env has {len(sides)}"
    for team in sides:
        if team_of(inference.seating, team, rules.module) is None:
            return f"the roles differ, and its player was not made for that of {team[0]!r}"
    return None
