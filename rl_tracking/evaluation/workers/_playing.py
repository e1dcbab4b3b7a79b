"""A loaded checkpoint that is ready to play, alone or in a game."""

from collections.abc import Iterator, Sequence

from rl_tracking.errors import ArgumentError
from rl_tracking.evaluation.episodes._env_groups import Envs
from rl_tracking.evaluation.episodes._episode import Cast, Episode, Rules
from rl_tracking.evaluation.episodes._rollout import play_alone, require_fit
from rl_tracking.evaluation.games._casting import AgainstOpponent, Casting, HostsMapping, OwnMapping
from rl_tracking.evaluation.games._game import Fixture, play_games, require_agents
from rl_tracking.evaluation.games._scouting import board_game_opening, find_teams
from rl_tracking.evaluation.workers._batch import Opponent
from rl_tracking.policy import Inference, check_module

_TRIAL_GAMES = 4


def require_a_game(inference: Inference, who: str = "The checkpoint") -> None:
    if not inference.multi_agent:
        raise ArgumentError(
            f"{who} has one agent, so it can meet no opponent. evaluate_checkpoints "
            "(rl-tracking evaluate) ranks such checkpoints, without opponent=."
        )


class Playing:
    """Seats a checkpoint. To learn the teams and the opening, it may play some games in `envs`.

    `rival` is the opponent's checkpoint. With `as_loaded`, seats are filled as `predict` does.
    """

    def __init__(
        self,
        inference: Inference,
        envs: Envs,
        rules: Rules,
        opponent: Opponent | None = None,
        rival: Inference | None = None,
        *,
        is_match: bool = False,
        as_loaded: bool = False,
    ) -> None:
        self._inference, self._rival, self._rules = inference, rival, rules
        self._casting: Casting | None = None
        self._opening = rules.opening_moves or 0
        check_module(rules.module, inference.multi_agent)
        if not (inference.multi_agent or opponent):
            require_fit(inference, envs)
            return
        require_a_game(inference)
        if rival:
            require_a_game(rival, "The opponent")
        require_agents(envs)
        if opponent is None:
            self._casting = OwnMapping(inference, rules, as_loaded=as_loaded)
        elif rival and opponent.hosts is not None:
            self._casting = HostsMapping(inference, rival, rules, opponent.hosts)
        else:
            find_teams(inference, envs, rules)
            self._casting = AgainstOpponent(inference, opponent, rival, rules)
            if is_match and len(self._casting.seatings) != 2:
                raise ArgumentError("A match needs two sides, and players that can take either.")
        if rules.opening_moves is None and rules.deterministic and self._casting.are_all_networks:
            if envs.opening_moves is None:
                envs.opening_moves = board_game_opening(inference, envs, rules)
            if envs.opening_moves and self._players_repeat(self._casting, envs):
                self._opening = envs.opening_moves

    @property
    def cast(self) -> Cast:
        """Who takes part."""
        if self._casting is None:
            return Cast()
        return self._casting.cast()._replace(opening_moves=self._opening)

    def play(
        self,
        envs: Envs,
        seeds: Sequence[int],
        *,
        slots: int,
        first: int = 0,
        legs: range = range(1),
    ) -> Iterator[Episode]:
        """Play each seed once for each leg, `slots` at a time. Episode n has slot n mod `slots`."""
        games = [(seed, leg) for seed in seeds for leg in legs]
        for start in range(0, len(games), slots):
            together = enumerate(games[start : start + slots], first)
            by_slot = {number % slots: game for number, game in together}
            if (casting := self._casting) is None:
                own = {slot: seed for slot, (seed, _) in by_slot.items()}
                yield from play_alone(self._inference, envs, own, self._rules)
            else:
                fixtures = {
                    slot: Fixture(seed, casting.sides(seed, leg), self._opening, leg)
                    for slot, (seed, leg) in by_slot.items()
                }
                yield from self._play_games(envs, fixtures, self._rules)

    def _play_games(self, envs: Envs, fixtures: dict[int, Fixture], rules: Rules) -> list[Episode]:
        for each in (self._inference, self._rival):
            _seed_spaces(each, next(iter(fixtures.values())).seed)
        return play_games(self._inference, envs, fixtures, rules)

    def _players_repeat(self, casting: Casting, envs: Envs) -> bool:
        """Whether the players repeat their games. A module may draw when asked for its best."""
        lineups = [casting.sides(seed, 0) for seed in range(_TRIAL_GAMES)]
        rules = self._rules._replace(episode_metrics={})
        moves = [
            self._play_games(envs, {0: Fixture(seed, sides)}, rules)[0].moves
            for seed, sides in enumerate(2 * lineups)
        ]
        return moves[:_TRIAL_GAMES] == moves[_TRIAL_GAMES:]


def _seed_spaces(inference: Inference | None, seed: int) -> None:
    """Seed the action spaces, which RLlib's random module samples with their own generator."""
    for number, module in enumerate(inference.seating.modules.values() if inference else ()):
        if module.action_space is not None and not hasattr(module, "parameters"):
            module.action_space.seed(seed + (1 + number) * 2**32)
