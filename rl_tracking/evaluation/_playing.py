"""A loaded checkpoint that is ready to play, alone or in a game."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace

from rl_tracking.errors import ArgumentError
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation.episodes._env_groups import Envs
from rl_tracking.evaluation.episodes._episode import Episode, Participants
from rl_tracking.evaluation.episodes._making import EnvRecipe, WatchedIndex
from rl_tracking.evaluation.episodes._rollout import play_alone, require_fit
from rl_tracking.evaluation.episodes._rules import Rule
from rl_tracking.evaluation.games._game import (
    GameSetup,
    board_game_opening,
    find_teams,
    play_games,
    require_agents,
)
from rl_tracking.evaluation.games._players import (
    AgainstOpponent,
    HostsMapping,
    OwnMapping,
    RuleInItsPlace,
    SeatPlan,
    SimplePlayer,
)
from rl_tracking.evaluation.workers._batch import BorrowedOpponents, Opponent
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
    A `rule` acts in the checkpoint's place.
    """

    def __init__(
        self,
        inference: Inference,
        envs: Envs,
        options: EvaluationOptions,
        opponent: Opponent | None = None,
        rival: Inference | None = None,
        *,
        is_match: bool = False,
        as_loaded: bool = False,
        rule: Rule | None = None,
    ) -> None:
        self._inference, self._rival, self._options = inference, rival, options
        self._rule = rule
        self._seat_plan: SeatPlan | None = None
        self._opening = options.opening_moves or 0
        check_module(options.module, inference.multi_agent)
        if not (inference.multi_agent or opponent):
            require_fit(inference, envs)
            return
        require_a_game(inference)
        if rival:
            require_a_game(rival, "The opponent")
        require_agents(envs)
        if opponent is None:
            self._seat_plan = OwnMapping(inference, options, as_loaded=as_loaded)
        elif isinstance(opponent, BorrowedOpponents):
            assert rival
            self._seat_plan = HostsMapping(inference, rival, options, opponent.subject)
        else:
            find_teams(inference, envs, options)
            self._seat_plan = AgainstOpponent(inference, opponent, rival, options)
            if is_match and len(self._seat_plan.seatings) != 2:
                raise ArgumentError("A match needs two sides, and players that can take either.")
        if rule:
            player = SimplePlayer(inference.action_space, rule)
            self._seat_plan = RuleInItsPlace(self._seat_plan, player)
        if (
            options.opening_moves is None
            and options.deterministic
            and self._seat_plan.are_all_networks
        ):
            if envs.opening_moves is None:
                envs.opening_moves = board_game_opening(inference, envs, options)
            if envs.opening_moves and self._players_repeat(self._seat_plan, envs):
                self._opening = envs.opening_moves

    @property
    def participants(self) -> Participants:
        """Who takes part."""
        if self._seat_plan is None:
            return Participants()
        return self._seat_plan.participants()._replace(opening_moves=self._opening)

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
            if self._seat_plan is None:
                own = {slot: seed for slot, (seed, _) in by_slot.items()}
                yield from play_alone(self._inference, envs, own, self._options, self._rule)
            else:
                setups = {
                    slot: GameSetup(seed, self._seat_plan.sides(seed, leg), self._opening, leg)
                    for slot, (seed, leg) in by_slot.items()
                }
                yield from self._play_games(envs, setups, self._options)

    def _play_games(
        self, envs: Envs, setups: dict[int, GameSetup], options: EvaluationOptions
    ) -> list[Episode]:
        for each in (self._inference, self._rival):
            _seed_spaces(each, next(iter(setups.values())).seed)
        return play_games(self._inference, envs, setups, options)

    def _players_repeat(self, seat_plan: SeatPlan, envs: Envs) -> bool:
        """Whether the players repeat their games. A module may draw when asked for its best."""
        lineups = [seat_plan.sides(seed, 0) for seed in range(_TRIAL_GAMES)]
        options = replace(self._options, episode_metrics={})
        moves = [
            self._play_games(envs, {0: GameSetup(seed, sides)}, options)[0].moves
            for seed, sides in enumerate(2 * lineups)
        ]
        return moves[:_TRIAL_GAMES] == moves[_TRIAL_GAMES:]


def _seed_spaces(inference: Inference | None, seed: int) -> None:
    """Seed the action spaces, which RLlib's random module samples with their own generator."""
    for number, module in enumerate(inference.seating.modules.values() if inference else ()):
        if module.action_space is not None and not hasattr(module, "parameters"):
            module.action_space.seed(seed + (1 + number) * 2**32)


def play_here(
    recipe: EnvRecipe, seat: Callable[[Envs], Playing], seeds: range, watch: Callable[[Envs], None]
) -> Generator[Episode, None, None]:
    """Play seeds one at a time in a runner's envs, or in each runner's if they read its index."""
    indices, count = recipe.runners.indices, recipe.envs_to_a_runner
    envs, is_shared_out = recipe.make(indices[0], count, seeds.start), False
    try:
        playing = seat(envs)
        for offset, index in enumerate(indices[: len(seeds)]):
            if offset or envs.resets:
                envs.close()
                envs = recipe.make(index, count, seeds.start)
            watch(envs)
            yield from playing.play(envs, seeds[offset : offset + 1], slots=envs.size)
            is_shared_out |= WatchedIndex.was_read
            step = len(indices) if is_shared_out else 1
            for number, seed in enumerate(seeds[offset + step :: step], 1):
                yield from playing.play(envs, [seed], slots=envs.size, first=number)
            if not is_shared_out:
                return
    finally:
        envs.close()
