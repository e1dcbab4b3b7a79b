"""Candidates play each other, each seed from both seats."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rl_tracking.errors import CheckpointError
from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation.episodes._episode import Episode, GameKind, distinct_games
from rl_tracking.evaluation.workers._batch import Batch, CheckpointOpponent, Played
from rl_tracking.evaluation.workers._scheduler import Assignment
from rl_tracking.policy import has_independent_modules, read_settings, read_spaces_only
from rl_tracking.results import module_ids, trained_modules
from rl_tracking.scores import RATING
from rl_tracking.selection import Match, Pair
from rl_tracking.utils.secrets import masked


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


@dataclass(frozen=True)
class Record:
    """How one player did against another."""

    wins: int
    draws: int
    losses: int
    distinct_games: int

    @property
    def games(self) -> int:
        return self.wins + self.draws + self.losses

    @property
    def score(self) -> float:
        return (self.wins + self.draws / 2) / self.games


def records_of(meetings: Sequence[Meeting]) -> dict[int, dict[int, Record]]:
    """Each player's record against each that it met."""
    games: dict[tuple[int, int], list[Episode]] = defaultdict(list)
    for meeting in meetings:
        games[meeting.first, meeting.second] += meeting.games
    records: dict[int, dict[int, Record]] = defaultdict(dict)
    for first, second in games:
        own, theirs = games[first, second], games.get((second, first), [])
        count = Counter(game.outcome or 0 for game in own)
        count.update(-(game.outcome or 0) for game in theirs)
        distinct = distinct_games(own) + distinct_games(theirs)
        records[first][second] = Record(count[1], count[0], count[-1], distinct)
        records[second][first] = Record(count[-1], count[0], count[1], distinct)
    return dict(records)


class Tournament:
    """Holds matches on the env of one candidate, the `host`. Each pair gets a new seed."""

    def __init__(self, evaluator: Evaluator, host: int, kind: GameKind) -> None:
        self.evaluator, self.kind, self._host = evaluator, kind, host
        self.meetings: list[Meeting] = []
        self.failures: dict[tuple[int, int], str] = {}
        options = self._options = evaluator.options
        opening = kind.opening_moves if options.deterministic else 0
        self.opening_moves = opening if options.opening_moves is None else options.opening_moves
        self._slots = 0  # The most games that were played side by side
        self._seed = evaluator.seed
        self._pairs_played = Counter[frozenset[int]]()

    @property
    def is_paired(self) -> bool:
        """Whether both games of a pair had the same luck."""
        return self.evaluator.habits_of(self._host).is_paired

    def settings(self) -> dict[str, Any]:
        """How the matches were played."""
        options = self._options
        return {
            "env": self.kind.played.env,
            "metric": RATING,
            "mode": "max",
            "deterministic": bool(options.deterministic),
            "opening_moves": int(self.opening_moves),
            "max_episode_steps": int(options.max_episode_steps),
            "batch_size": int(options.batch_size or self._slots),
            **({} if self.is_paired else {"paired": False}),
            **({} if options.module is None else {"module": str(options.module)}),
        }

    def _players_in(self, checkpoint: Path) -> set[str] | None:
        """A checkpoint's modules, less those that sit out. Self-play keeps ever more."""
        if not has_independent_modules(checkpoint):
            return None
        settings, module = read_settings(checkpoint, read_spaces_only), self._options.module
        if callable(settings.get("policies_to_train")):
            return None
        named = [module] if isinstance(module, str) else list((module or {}).values())
        return {*trained_modules(settings, module_ids(settings)), *named}

    def play(self, matches: Sequence[Match], deadline: float = math.inf) -> None:
        """Play matches. At the `deadline`, those that have ended are kept."""
        env, assignments = self.evaluator.env_of(self.evaluator.host_of(self._host)), {}
        for first, second, pairs in matches:
            seeds, players = range(self._seed, self._seed + pairs), frozenset((first, second))
            name, batch = f"{first} {second}", partial(self._batch, first, second)
            assignment = Assignment(
                name, env, seeds, self._pairs_played[players], batch, is_match=True
            )
            assignments[assignment], self._seed = (first, second), seeds.stop
            self._pairs_played[players] += pairs
        try:
            self.evaluator.run(list(assignments), deadline)
        finally:
            for assignment, (first, second) in assignments.items():
                result = assignment.result
                if isinstance(result, Played):
                    self.meetings.append(Meeting(first, second, result.episodes))
                    self._slots = max(self._slots, result.slots)
                elif result:
                    self.failures[first, second] = masked(result.error, self.evaluator.secrets)
            self._find_culprits()

    def _batch(self, first: int, second: int) -> Batch:
        players = []
        for player in (first, second):
            try:
                players.append(self.evaluator.files(player, self._players_in))
            except CheckpointError as error:
                self.evaluator.put_out(player, error)
                raise
        batch = self.evaluator.batch(players[0], self._host)
        return replace(
            batch,
            options=replace(batch.options, opening_moves=self.opening_moves, episode_metrics={}),
            opponent=CheckpointOpponent("the other checkpoint", players[1], self._options.module),
            is_match=True,
            keeps_players=True,
        )

    def _find_culprits(self) -> None:
        """Put out each player that has broken most of its matches. A match blames nobody."""
        errors = self.evaluator.errors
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
        errors = self.evaluator.errors.keys()
        return [each for each in self.meetings if errors.isdisjoint((each.first, each.second))]

    def pairs(self) -> list[Pair]:
        return [pair for meeting in self.counted_meetings() for pair in meeting.pairs]

    @property
    def only_repeats(self) -> bool:
        """Whether nothing varied the games, so that each match is one pair, played many times."""
        is_unvaried = (
            self.kind.is_deterministic and self._options.deterministic and not self.opening_moves
        )
        return is_unvaried and not any(meeting.is_varied for meeting in self.meetings)
