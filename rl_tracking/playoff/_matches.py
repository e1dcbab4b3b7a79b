"""A playoff by matches."""

from collections.abc import Sequence

from rl_tracking.evaluation import (
    Arena,
    Ratings,
    Scouted,
    match_settings,
    rated_rows,
    ratings_files,
    records_of,
    remeasurement,
)
from rl_tracking.playoff._clock import Clock
from rl_tracking.playoff._verdict import Verdict
from rl_tracking.scores import MATCH_SCORE
from rl_tracking.selection import Match, Pair, eliminate_by_matches


class _TimedArena:
    """An arena against the clock."""

    def __init__(self, arena: Arena, clock: Clock, budget: int) -> None:
        self._arena, self._clock, self._left = arena, clock, budget

    def play(self, matches: Sequence[Match], is_final: bool) -> None:
        self._left -= 2 * sum(match.pairs for match in matches)
        self._arena.play(matches, self._clock.end_of_round(is_final))
        self._clock.note_cost(self._arena.roster.seconds_an_episode, self._left)

    def pairs(self) -> list[Pair]:
        return self._arena.pairs()

    def has_failed(self, player: int) -> bool:
        return player in self._arena.roster.errors


def verdict_by_matches(
    arena: Arena,
    scouted: Scouted,
    clock: Clock,
    by_need: Sequence[int],
    defender: int | None,
    budget: int,
) -> Verdict | None:
    """Hold a playoff by matches, and return its verdict, or None if no match ended.

    Each score is a share of the points against all the others.
    """
    timed = _TimedArena(arena, clock, budget)
    standings = eliminate_by_matches(
        timed, by_need, budget, defender=defender, affordable=clock.affordable
    )
    if standings is None:
        return None
    (winner, *others), fit = standings.order, standings.fit
    settings = match_settings(arena, scouted.place.env)
    field = f"the other {len(others)} candidates" if len(others) > 1 else "the other candidate"
    measured = settings | {"metric": MATCH_SCORE, "opponent": field}
    records = records_of(arena.meetings)
    games = {index: sum(each.games for each in records[index].values()) for index in fit.places}
    scores = {
        index: remeasurement(fit.against_the_field(index), games[index], measured)
        for index in standings.order
    }
    if standings.score:
        scores[winner] = remeasurement(standings.score, standings.final_games, measured)
    rows = rated_rows(arena, [("", None)] * len(arena.roster.candidates))
    rows = [row for row in rows if row.games or row.error in arena.roster.errors.values()]
    ratings = Ratings(rows, arena, settings, scouted.place.played_task)
    return Verdict(
        scores=scores,
        is_fresh=standings.score is not None,
        is_paired=arena.is_paired,
        tied=[index for index in others if fit.lead(winner, index).low <= 0],
        errors=arena.roster.errors,
        episodes=sum(len(meeting.games) for meeting in arena.meetings),
        was_shortened=standings.was_shortened,
        files=ratings_files(ratings),
    )
