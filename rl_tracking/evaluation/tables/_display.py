"""A leaderboard for a terminal and for a notebook."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rl_tracking.evaluation.tables._standings import Row
from rl_tracking.evaluation.tables._table import ROWS_SHOWN, UNPAIRED, Layout, layout_of
from rl_tracking.scores import actions_word, direction
from rl_tracking.utils.student import what_is_unseen
from rl_tracking.utils.text import interval_text, number_text

_MOST_MODULES = 3


def leaderboard_layout(rows: Sequence[Row], settings: Mapping[str, Any]) -> Layout:
    played = [row for row in rows if not row.error]
    shown = played[:ROWS_SHOWN]
    others = _other_columns(shown)
    header = ["mean", "95% interval", "std", "q10", "episodes", "vs best"]
    cells = [
        [
            number_text(row.mean),
            interval_text(row.ci_low, row.ci_high),
            number_text(row.std),
            number_text(row.q10),
            str(row.episodes),
            f"{number_text(row.diff)} {interval_text(row.diff_low, row.diff_high)}"
            if row is not shown[0]
            else "",
            *(number_text(row.metrics.get(name, math.nan)) for name in others),
        ]
        for row in shown
    ]
    short = [re.sub("^(custom_metrics|agents|modules)/", "", name) for name in others]
    notes = _about_the_scores(played, settings) if played else []
    return layout_of(rows, header + short, cells, notes)


def _other_columns(rows: Sequence[Row]) -> list[str]:
    """The further metrics that a terminal has room for. A league has four for each module."""
    names = list(dict.fromkeys(name for row in rows for name in row.metrics))
    modules = [name for name in names if re.fullmatch("modules/.+/return_mean", name)]
    is_shown = "win_rate" not in names and 1 < len(modules) <= _MOST_MODULES
    return [n for n in names if not n.startswith("modules/") or (is_shown and n in modules)]


def _about_the_scores(rows: Sequence[Row], settings: Mapping[str, Any]) -> list[str]:
    better = direction(settings["mode"])
    actions = actions_word(sampled=not settings["deterministic"])
    against = f", against {settings['opponent']}" if "opponent" in settings else ""
    paired = [row for row in rows[1:] if row.opponents == rows[0].opponents]
    notes = [
        f"Ranked by {settings['metric']} ({better} is better) on {settings['env']}, "
        f"with {actions} actions{against}.",
        *_about_the_games(rows, settings),
    ]
    if rows[0].selection_episodes:
        notes.append(
            f"The winner's score is from {rows[0].episodes} seeds unused in selection, where it "
            f"had {number_text(rows[0].selection_mean)}. Other rows show their selection episodes."
        )
    elif ties := sum(not _is_apart(row) for row in paired):
        notes.append(
            f"{ties} other(s) cannot be told from the first, whose score is partly luck. "
            "select_best() or --budget measures the winner again."
        )
    if not settings.get("paired", True):
        notes.append(UNPAIRED)
    varied = [row for row in rows if not _repeats(row)]
    if repeating := sum(_repeats(row) and not row.distinct_games for row in rows):
        notes.append(
            f"The seeds had no effect: {repeating} checkpoint(s) played one and the same episode "
            "every time, so their number adds no certainty, and they have no interval."
        )
    if steady := [row.episodes for row in varied if not row.std > 1e-12 * abs(row.mean)]:
        notes.append(
            f"{len(steady)} checkpoint(s) scored the same in every episode. That is no certainty: "
            f"{steady[0]} episode(s) {what_is_unseen(steady[0])}."
        )
    if capped := sum(row.capped for row in rows):
        notes.append(f"{capped} episode(s) were cut at {settings['max_episode_steps']} steps.")
    return notes


def _repeats(row: Row) -> bool:
    return row.episodes > 1 and math.isnan(row.ci_low)


def _is_apart(row: Row) -> bool:
    if _repeats(row) and math.isnan(row.diff_low):
        return row.diff != 0
    return row.diff_high < 0 or row.diff_low > 0


def _about_the_games(rows: Sequence[Row], settings: Mapping[str, Any]) -> Iterator[str]:
    if strangers := sum(row.opponents != rows[0].opponents for row in rows):
        yield (
            f"{strangers} checkpoint(s) met other opponents than the first, so their scores do not "
            "compare with it. opponent= (--opponent) gives all the same."
        )
    if settings.get("returns_cancel"):
        yield (
            "The agents' returns cancel, so their sum ranks nothing. Pass opponent= (--opponent), "
            "or let the checkpoints play each other with rate_checkpoints (rl-tracking rate)."
        )
    games, distinct = (sum(row[name] for row in rows) for name in ("episodes", "distinct_games"))
    if moves := settings.get("opening_moves"):
        yield f"Each game began with {moves} random move(s); {distinct} of {games} were distinct."
    elif distinct and any(map(_repeats, rows)):
        yield (
            f"The seeds had no effect. Only {distinct} of {games} games were distinct, and repeats "
            "give no interval. deterministic=False (--sample) or opening_moves (--opening-moves) "
            "varies them."
        )
