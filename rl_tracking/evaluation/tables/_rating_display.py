"""Ratings for a terminal and a notebook, and their win matrix as a picture."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rl_tracking.evaluation.tables._rating_rows import RatedRow
from rl_tracking.evaluation.tables._table import (
    ROWS_SHOWN,
    UNPAIRED,
    Layout,
    layout_of,
    shared_folder,
)
from rl_tracking.scores import actions_word
from rl_tracking.utils.drawing import GREY, rendered
from rl_tracking.utils.text import interval_text, printable_line

if TYPE_CHECKING:
    import pandas as pd

_MOST_LABELS, _MOST_NUMBERED = 40, 12


def ratings_layout(
    rows: Sequence[RatedRow], settings: Mapping[str, Any], only_repeats: bool
) -> Layout:
    played = [row for row in rows if not row.error]
    folder = shared_folder([row.checkpoint for row in rows])
    header = ["rating", "95% interval", "wins", "draws", "losses", "distinct", "worst matchup"]
    cells = [
        [
            f"{row.rating:.0f}",
            interval_text(round(row.ci_low), round(row.ci_high)),
            *map(str, (row.wins, row.draws, row.losses, row.distinct_games)),
            f"{row.worst_score:.0%} vs {(row.worst_opponent or '').removeprefix(folder)}",
        ]
        for row in played[:ROWS_SHOWN]
    ]
    notes = _about_the_games(played, settings, only_repeats) if played else []
    return layout_of(rows, header, cells, notes)


def _about_the_games(
    rows: Sequence[RatedRow], settings: Mapping[str, Any], only_repeats: bool
) -> list[str]:
    games, distinct = (sum(row[name] for row in rows) // 2 for name in ("games", "distinct_games"))
    actions = actions_word(sampled=not settings["deterministic"])
    notes = [
        f"Rated on {games} games of {settings['env']}, {distinct} of them distinct, with {actions} "
        "actions. The mean rating is 1500."
    ]
    if moves := settings["opening_moves"]:
        notes.append(f"Each pair of games began with the same {moves} random move(s).")
    if not settings.get("paired", True):
        notes.append(UNPAIRED)
    if only_repeats:
        notes.append(
            "Each match repeated one pair of games, which counts once. deterministic=False "
            "(--sample) or opening_moves (--opening-moves) varies them."
        )
    if ties := sum(row.ci_high >= rows[0].ci_low for row in rows[1:]):
        notes.append(f"The first one's interval overlaps {ties} other(s); more games may decide.")
    return notes


def win_matrix_picture(matrix: "pd.DataFrame") -> bytes:
    """A PNG of each row's score against each column."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    count, folder = len(matrix), shared_folder(list(matrix.index))
    picture = Figure(figsize=(9, 6.5), layout="constrained")
    axes = picture.add_subplot()
    colours = colormaps["RdBu"].with_extremes(bad=GREY)
    image = axes.imshow(matrix.to_numpy(float), cmap=colours, vmin=0, vmax=1)
    picture.colorbar(image, format=PercentFormatter(1), label="The row's share of the points")
    ticks = range(0, count, math.ceil(count / _MOST_LABELS))
    names = [printable_line(matrix.index[tick].removeprefix(folder))[-40:] for tick in ticks]
    labels = [f"#{tick + 1}: {name}" for name, tick in zip(names, ticks, strict=True)]
    axes.set_yticks(ticks, labels, fontsize=8, parse_math=False)
    axes.set_xticks(
        ticks, [f"#{tick + 1}" for tick in ticks], fontsize=8, rotation=90 * (count > 20)
    )
    axes.set_xlabel("Its opponent, by rank", fontsize=9)
    axes.set_title("Strongest first; grey did not meet", loc="left", fontsize=10)
    for row, scores in enumerate(matrix.to_numpy(float) if count <= _MOST_NUMBERED else ()):
        for column, score in enumerate(scores):
            if not math.isnan(score):
                shade = "white" if abs(score - 0.5) > 0.3 else "black"
                axes.text(column, row, f"{score:.0%}", ha="center", va="center", color=shade)
    return rendered(picture, "png")
