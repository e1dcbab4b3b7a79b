"""From played matches to the rows of a table of ratings."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rl_tracking.evaluation.episodes._episode import Episode, distinct_games
from rl_tracking.evaluation.games._arena import Arena, Meeting
from rl_tracking.selection import fit_ratings


@dataclass(frozen=True)
class RatedRow:
    """One checkpoint's line of the ratings. `row.rating` and `row["rating"]` are the same."""

    checkpoint: str
    rating: float = math.nan
    ci_low: float = math.nan
    ci_high: float = math.nan
    games: int = 0
    wins: int = 0
    draws: int = 0
    losses: int = 0
    distinct_games: int = 0
    worst_opponent: str | None = None
    worst_score: float = math.nan
    trial: str = ""
    iteration: int | None = None
    error: str | None = None

    def __getitem__(self, column: str) -> Any:
        return vars(self)[column]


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


def rated_rows(arena: Arena, origins: Sequence[tuple[str, int | None]]) -> list[RatedRow]:
    """A row for each candidate, best first, and then those that failed."""
    meetings, labels = arena.counted_meetings(), [each.label for each in arena.roster.candidates]
    records, rows = records_of(meetings), []
    # A game that is played again tells nothing new.
    pairs = [each.pairs[0] for each in meetings] if arena.only_repeats else arena.pairs()
    fit = fit_ratings(pairs) if pairs else None
    for index, label in enumerate(labels):
        trial, iteration = origins[index]
        if fit is None or index not in records:
            failed = (why for players, why in arena.failures.items() if index in players)
            error = arena.roster.errors.get(index) or next(
                failed, "None of its opponents could play."
            )
            rows.append(RatedRow(label, trial=trial, iteration=iteration, error=error))
            continue
        own = records[index]
        worst = min(own, key=lambda other: (own[other].score, fit.rating(other).mean))
        names = "games", "wins", "draws", "losses", "distinct_games"
        totals: dict[str, Any] = {n: sum(getattr(r, n) for r in own.values()) for n in names}
        rows.append(
            RatedRow(
                label,
                *fit.rating(index),
                **totals,
                worst_opponent=labels[worst],
                worst_score=own[worst].score,
                trial=trial,
                iteration=iteration,
            )
        )
    return sorted(rows, key=lambda row: math.inf if row.error else -round(row.rating, 3))
