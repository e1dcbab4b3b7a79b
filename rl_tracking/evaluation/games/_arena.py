"""Candidates play each other, each seed from both seats, on the evaluation's workers."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from rl_tracking.errors import CheckpointError
from rl_tracking.evaluation.episodes._episode import Episode, GameKind, distinct_games
from rl_tracking.evaluation.workers._batch import Batch, Failure, Opponent, Played, Scouted
from rl_tracking.evaluation.workers._roster import Roster
from rl_tracking.evaluation.workers._scheduler import Stretch
from rl_tracking.policy import has_independent_modules, read_settings, read_spaces_only
from rl_tracking.results import module_ids, trained_modules
from rl_tracking.selection import Match, Pair
from rl_tracking.utils.secrets import masked

_SCOUTING_S = 10
_MOST_HOSTS_TRIED = 3  # If so many fail, it is the env.


@dataclass(frozen=True)
class Meeting:
    """The games of two candidates, in pairs on one seed. Outcomes are the first's."""

    first: int
    second: int
    games: list[Episode]

    @property
    def pairs(self) -> list[Pair]:
        outcomes = [game.outcome or 0 for game in self.games]
        both = zip(outcomes[::2], outcomes[1::2], strict=True)
        return [Pair(self.first, self.second, (one + two + 2) / 4) for one, two in both]

    @property
    def is_varied(self) -> bool:
        return distinct_games(self.games) > 2


def scout(
    roster: Roster, index: int, deadline: float = math.inf, seconds: float = _SCOUTING_S
) -> Scouted | None:
    """The kind of game that a candidate plays, with its env. One that cannot play is out."""
    host = index if roster.host is None else roster.host
    result: Scouted | Failure
    try:
        batch = roster.batch(roster.parcel(index), host, roster.options.rules)
        stretch = Stretch("", batch.env, range(0), 0, lambda: batch)
        result = roster.scheduler.scout(stretch, seconds, deadline, len(roster.candidates))
    except CheckpointError as error:
        result = Failure(str(error))
    if isinstance(result, Scouted):
        return result
    roster.errors[index] = masked(result.error, roster.secrets)
    return None


def find_host(
    roster: Roster, order: Sequence[int], deadline: float = math.inf, seconds: float = _SCOUTING_S
) -> tuple[int, Scouted]:
    """The first of some candidates that can play, and its kind of game."""
    for index in order[:_MOST_HOSTS_TRIED]:
        if scouted := scout(roster, index, deadline, seconds):
            return index, scouted
    first = order[0]
    raise CheckpointError(
        f"{roster.candidates[first].label} could not play. {roster.errors[first]}"
    )


class Arena:
    """Holds matches on the env of one candidate, the `host`. Each pair gets a new seed."""

    def __init__(self, roster: Roster, host: int, kind: GameKind) -> None:
        options = roster.options
        self.roster, self.meetings = roster, list[Meeting]()
        self.failures: dict[tuple[int, int], str] = {}
        self.slots = 0  # The most games that were played side by side
        opening = kind.opening_moves if options.deterministic else 0
        self.opening_moves = opening if options.opening_moves is None else options.opening_moves
        self._is_deterministic = kind.is_deterministic and options.deterministic
        self._rules = options.rules._replace(opening_moves=self.opening_moves, episode_metrics={})
        self._host = host if roster.host is None else roster.host
        self._seed = roster.seed
        self._pairs_played = Counter[frozenset[int]]()

    @property
    def is_paired(self) -> bool:
        """Whether both games of a pair had the same luck."""
        return self.roster.scheduler.habits_of(self.roster.env_of(self._host)).is_paired

    def _players_in(self, checkpoint: Path) -> set[str] | None:
        """A checkpoint's modules, less those that sit out. Self-play keeps ever more."""
        if not has_independent_modules(checkpoint):
            return None
        settings, module = read_settings(checkpoint, read_spaces_only), self._rules.module
        if callable(settings.get("policies_to_train")):
            return None
        named = [module] if isinstance(module, str) else list((module or {}).values())
        return {*trained_modules(settings, module_ids(settings)), *named}

    def play(self, matches: Sequence[Match], deadline: float = math.inf) -> None:
        """Play matches. At the `deadline`, those that have ended are kept."""
        env, stretches = self.roster.env_of(self._host), {}
        for first, second, pairs in matches:
            seeds, players = range(self._seed, self._seed + pairs), frozenset((first, second))
            name, batch = f"{first} {second}", partial(self._batch, first, second)
            stretch = Stretch(name, env, seeds, self._pairs_played[players], batch, is_match=True)
            stretches[stretch], self._seed = (first, second), seeds.stop
            self._pairs_played[players] += pairs
        round_ = self.roster.round(list(stretches), deadline)
        try:
            self.roster.scheduler.play(round_)
        finally:
            for stretch, (first, second) in stretches.items():
                if isinstance(result := round_.results.get(stretch), Played):
                    self.meetings.append(Meeting(first, second, result.episodes))
                    self.slots = max(self.slots, result.slots)
                elif result:
                    self.failures[first, second] = masked(result.error, self.roster.secrets)
            self._find_culprits()
        self.roster.seconds_an_episode = round_.seconds_an_episode

    def _batch(self, first: int, second: int) -> Batch:
        parcels = []
        for player in (first, second):
            try:
                parcels.append(self.roster.parcel(player, self._players_in))
            except CheckpointError as error:
                self.roster.errors[player] = masked(str(error), self.roster.secrets)
                raise
        opponent = Opponent("the other checkpoint", parcels[1], self._rules.module)
        terms = {"opponent": opponent, "is_match": True, "keeps_players": True}
        return self.roster.batch(parcels[0], self._host, self._rules, **terms)

    def _find_culprits(self) -> None:
        """Put out each player that has broken most of its matches. A match blames nobody."""
        errors = self.roster.errors
        while True:
            failures = {
                key: why for key, why in self.failures.items() if errors.keys().isdisjoint(key)
            }
            failed = Counter(player for key in failures for player in key)
            ended = Counter(
                p for each in self.counted_meetings() for p in (each.first, each.second)
            )
            suspects = [
                player for player, count in failed.items() if count >= max(2, ended[player])
            ]
            if not suspects:
                self.failures = failures
                return
            culprit = max(suspects, key=lambda player: (failed[player], -ended[player]))
            errors[culprit] = next(why for key, why in failures.items() if culprit in key)

    def counted_meetings(self) -> list[Meeting]:
        """The meetings in which neither player is out."""
        errors = self.roster.errors.keys()
        return [each for each in self.meetings if errors.isdisjoint((each.first, each.second))]

    def pairs(self) -> list[Pair]:
        return [pair for meeting in self.counted_meetings() for pair in meeting.pairs]

    @property
    def only_repeats(self) -> bool:
        """Whether nothing varied the games, so that each match is one pair, played many times."""
        is_unvaried = self._is_deterministic and not self.opening_moves
        return is_unvaried and not any(meeting.is_varied for meeting in self.meetings)
