"""A leaderboard for a terminal and for a notebook."""

import html
import io
import math
import os
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rl_tracking._student import what_is_unseen
from rl_tracking._text import interval_text, number_text, printable_line
from rl_tracking.evaluation._standings import Row
from rl_tracking.scores import actions_word, direction

_ROWS_SHOWN = 20
_NARROWEST_COLUMN = 12


def as_text(rows: Sequence[Row], settings: Mapping[str, Any]) -> str:
    header, cells, notes = _layout(rows, settings)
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


def as_html(rows: Sequence[Row], settings: Mapping[str, Any]) -> str:
    def line(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    header, cells, notes = _layout(rows, settings)
    body = "".join(f"<tr>{line('td', row)}</tr>" for row in cells)
    head = f"<thead><tr>{line('th', header)}</tr></thead>"
    return f"<table>{head}<tbody>{body}</tbody></table>{line('p', notes)}"


def _layout(
    rows: Sequence[Row], settings: Mapping[str, Any]
) -> tuple[list[str], list[list[str]], list[str]]:
    played = [row for row in rows if not row.error]
    shown = played[:_ROWS_SHOWN]
    folder = _shared_folder([row.checkpoint for row in rows])
    others = list(dict.fromkeys(name for row in shown for name in row.metrics))
    header = ["#", "checkpoint", "mean", "95% interval", "std", "q10", "episodes", "vs best"]
    cells = [
        [
            str(place),
            printable_line(row.checkpoint.removeprefix(folder)),
            number_text(row.mean),
            interval_text(row.ci_low, row.ci_high),
            number_text(row.std),
            number_text(row.q10),
            str(row.episodes),
            f"{number_text(row.diff)} {interval_text(row.diff_low, row.diff_high)}"
            if place > 1
            else "",
            *(number_text(row.metrics.get(name, math.nan)) for name in others),
        ]
        for place, row in enumerate(shown, 1)
    ]
    notes = [f"Checkpoints are in {folder}"] if folder else []
    if len(played) > len(shown):
        notes.append(f"{len(played) - len(shown)} more rows are in to_pandas(), --csv and --json.")
    if played:
        notes += _about_the_scores(played, settings)
    failed = defaultdict(list)
    for row in rows[len(played) :]:
        failed[row.error].append(row.checkpoint.removeprefix(folder))
    for error, (first, *rest) in list(failed.items())[:_ROWS_SHOWN]:
        notes.append(f"Failed: {first}{f' and {len(rest)} more' if rest else ''}: {error}")
    short = [name.removeprefix("custom_metrics/").removeprefix("agents/") for name in others]
    return [*header, *map(printable_line, short)], cells, [printable_line(note) for note in notes]


def _about_the_scores(rows: Sequence[Row], settings: Mapping[str, Any]) -> list[str]:
    better = direction(settings["mode"])
    actions = actions_word(sampled=not settings["deterministic"])
    notes = [
        f"Ranked by {settings['metric']} ({better} is better) on {settings['env']}, "
        f"with {actions} actions."
    ]
    if rows[0].selection_episodes:
        notes.append(
            f"The winner's score is from {rows[0].episodes} seeds unused in selection, where it "
            f"had {number_text(rows[0].selection_mean)}. Other rows show their selection episodes."
        )
    elif ties := sum(not (row.diff_high < 0 or row.diff_low > 0) for row in rows[1:]):
        notes.append(
            f"{ties} other(s) cannot be told from the first, whose score is partly luck. "
            "select_best() or --budget measures the winner again."
        )
    if steady := [row.episodes for row in rows if not row.std > 1e-12 * abs(row.mean)]:
        notes.append(
            f"{len(steady)} checkpoint(s) scored the same in every episode. That is no certainty: "
            f"{steady[0]} episode(s) {what_is_unseen(steady[0])}."
        )
    if capped := sum(row.capped for row in rows):
        notes.append(f"{capped} episode(s) were cut at {settings['max_episode_steps']} steps.")
    return notes


def _shared_folder(labels: list[str]) -> str:
    if any(label.startswith(("models:/", "runs:/")) for label in labels):
        return ""
    first = labels[0].partition("?")[0]
    ends = (index + 1 for index, char in enumerate(first) if index and char in ("/", os.sep))
    shared = (first[:end] for end in ends if all(label.startswith(first[:end]) for label in labels))
    return max(shared, key=len, default="")
