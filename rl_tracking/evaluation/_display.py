"""A leaderboard for a terminal and for a notebook."""

import html
import io
import math
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rl_tracking._student import what_is_unseen
from rl_tracking._text import interval_text, number_text, printable_line
from rl_tracking.evaluation._standings import Row
from rl_tracking.scores import actions_word, direction

ROWS_SHOWN = 20
_NARROWEST_COLUMN = 12
_MOST_MODULES = 3

Layout = tuple[list[str], list[list[str]], list[str]]  # The header, the cells and the notes


def as_text(layout: Layout) -> str:
    header, cells, notes = layout
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for name in header:
        is_label = name == "checkpoint"
        table.add_column(Text(name), justify="left" if is_label else "right", overflow="fold")
    for line in cells:
        table.add_row(*map(Text, line))
    width = max(shutil.get_terminal_size((120, 0)).columns, _NARROWEST_COLUMN * len(header))
    buffer = io.StringIO()
    if cells:
        Console(file=buffer, width=width, color_system=None, force_jupyter=False).print(table)
    return "\n".join([*map(str.rstrip, buffer.getvalue().splitlines()), *notes])


def as_html(layout: Layout) -> str:
    def line(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    header, cells, notes = layout
    body = "".join(f"<tr>{line('td', row)}</tr>" for row in cells)
    head = f"<thead><tr>{line('th', header)}</tr></thead>"
    return f"<table>{head}<tbody>{body}</tbody></table>{line('p', notes)}"


def layout_of(
    rows: Sequence[Any], header: list[str], cells: list[list[str]], notes: list[str]
) -> Layout:
    """A table of the leading rows' `cells`, with each one's name, and notes on the other rows."""
    played = [row for row in rows if not row.error]
    folder = shared_folder([row.checkpoint for row in rows])
    lines = [
        [str(place), row.checkpoint.removeprefix(folder), *own]
        for place, (row, own) in enumerate(zip(played, cells, strict=False), 1)
    ]
    if more := len(played) - len(lines):
        notes = [f"{more} more rows are in to_pandas(), --csv and --json.", *notes]
    notes = [f"Checkpoints are in {folder}", *notes] if folder else list(notes)
    failed = defaultdict(list)
    for row in rows[len(played) :]:
        failed[row.error].append(row.checkpoint.removeprefix(folder))
    for error, (first, *rest) in list(failed.items())[:ROWS_SHOWN]:
        notes.append(f"Failed: {first}{f' and {len(rest)} more' if rest else ''}: {error}")
    (header, notes, *lines) = (
        list(map(printable_line, texts)) for texts in (["#", "checkpoint", *header], notes, *lines)
    )
    return header, lines, notes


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
    """Those that a terminal has room for. A league has many modules, and each has four."""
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
    elif ties := sum(not (row.diff_high < 0 or row.diff_low > 0) for row in paired):
        notes.append(
            f"{ties} other(s) cannot be told from the first, whose score is partly luck. "
            "select_best() or --budget measures the winner again."
        )
    varied = [row for row in rows if not _repeats(row)]
    if steady := [row.episodes for row in varied if not row.std > 1e-12 * abs(row.mean)]:
        notes.append(
            f"{len(steady)} checkpoint(s) scored the same in every episode. That is no certainty: "
            f"{steady[0]} episode(s) {what_is_unseen(steady[0])}."
        )
    if capped := sum(row.capped for row in rows):
        notes.append(f"{capped} episode(s) were cut at {settings['max_episode_steps']} steps.")
    return notes


def _repeats(row: Row) -> bool:
    return bool(row.distinct_games) and row.episodes > 1 and math.isnan(row.ci_low)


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
    elif any(map(_repeats, rows)):
        yield (
            f"Only {distinct} of {games} games were distinct, and repeats give no interval. "
            "deterministic=False (--sample) or opening_moves (--opening-moves) varies them."
        )


def shared_folder(labels: list[str]) -> str:
    if any(label.startswith(("models:/", "runs:/")) for label in labels):
        return ""
    first = labels[0].partition("?")[0]
    ends = (index + 1 for index, char in enumerate(first) if index and char in ("/", os.sep))
    shared = (first[:end] for end in ends if all(label.startswith(first[:end]) for label in labels))
    return max(shared, key=len, default="")
