"""The look that all pictures share. No pyplot: pictures are drawn on the sender's threads."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from rl_tracking.report.data._trials import Floats
from rl_tracking.utils.drawing import GREY

_WIDTH = 9.0


def literal(text: str, limit: int = 60) -> str:
    """Users' text for a picture: printable, cut in the middle, and not read as a formula."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    if len(text) > limit:
        text = f"{text[: limit // 2]}…{text[-(limit // 2 - 1) :]}"
    return text.replace("$", r"\$")


def panels(count: int, height: float = 3.0, columns: int = 3) -> tuple[Figure, list[Any]]:
    columns = 2 if count == 4 else min(count, columns)
    rows = math.ceil(count / columns)
    picture = Figure(figsize=(_WIDTH, height * rows), layout="constrained")
    every = [picture.add_subplot(rows, columns, place + 1) for place in range(count)]
    for axes in every:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color(GREY)
        axes.tick_params(color=GREY, labelsize=9)
        axes.grid(axis="y", color="#E9ECEF")
        axes.set_axisbelow(True)
    return picture, every


def title(axes: Any, text: str, limit: int = 90) -> None:
    axes.set_label(text)  # In full, for the page
    axes.set_title(literal(text, limit), loc="left", fontsize=10)


def step_axis(axes: Any, unit: str) -> None:
    axes.set_xlabel(unit, fontsize=9)
    axes.xaxis.set_major_locator(
        MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)
    )
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def legend(
    axes: Any, handles: Sequence[Any], labels: Sequence[str], limit: int = 44, most_lines: int = 1
) -> None:
    """Add a legend beside the picture, where it hides nothing."""
    shown = axes.legend(
        handles,
        ["-"] * len(labels),  # Matplotlib would hide a label that starts with "_".
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize=9,
        handlelength=1.2,
    )
    for text, label in zip(shown.get_texts(), labels, strict=True):
        text.set_label(label)  # In full, for the page
        lines = textwrap.wrap(label, limit) if most_lines > 1 else [label]
        lines[most_lines - 1 :] = [" ".join(lines[most_lines - 1 :])]
        text.set_text("\n".join(literal(line, limit) for line in lines if line))


def thinned(values: Floats, most: int = 400) -> Floats:
    """Means of neighbouring rows, if there are more than a picture can show."""
    if len(values) <= most:
        return values
    starts = np.linspace(0, len(values), most, endpoint=False).astype(int)
    sizes = np.diff([*starts, len(values)])
    means: Floats = (np.add.reduceat(values, starts).T / sizes).T
    return means
