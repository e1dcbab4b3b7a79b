"""The look that all pictures share, and their form on the page.

No pyplot: pictures are drawn on the sender's threads. On the page, titles and legends become HTML,
which wraps on any screen.
"""

import base64
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import matplotlib
import numpy as np
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from rl_tracking.report.data._trials import Floats
from rl_tracking.utils.drawing import literal, rendered

# The page shows a chart at about these sizes, so that its text has the size of the page's.
_WIDE, _NARROW = 10.5, 3.6
_NARROW_HEIGHT = 2.7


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


class Key(NamedTuple):
    """An entry of a legend."""

    label: str
    colour: str
    style: str  # "solid", "dashed" or "area"


class Chart(NamedTuple):
    """One panel as data URIs. Only a chart across the whole page has a wide variant."""

    title: str
    keys: list[Key]
    narrow: str
    wide: str = ""


def _data_uri(picture: Figure, width: float, height: float) -> str:
    picture.set_size_inches(width, height)
    # Text stays text, so the browser draws scripts that matplotlib's font lacks.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rl_tracking"}):
        return f"data:image/svg+xml;base64,{base64.b64encode(rendered(picture, 'svg')).decode()}"


def _take_legend(picture: Figure) -> list[Key]:
    shown = picture.axes[0].get_legend()
    if shown is None:
        return []
    shown.remove()
    keys = []
    for text, handle in zip(shown.get_texts(), shown.legend_handles, strict=True):
        if isinstance(handle, Line2D):
            colour, style = handle.get_color(), "dashed" if handle.is_dashed() else "solid"
        else:
            colour, style = cast(Patch, handle).get_facecolor(), "area"
        keys.append(Key(str(text.get_label()), to_hex(colour), style))
    return keys


def chart(picture: Figure, x_name: str = "", *, wide: bool = False, tall: bool = False) -> Chart:
    """A picture of one panel, which is used up. A `tall` one keeps its height on a phone.

    `x_name` is the full name of the x axis, which then stands above the chart as its title.
    """
    (axes,) = picture.axes
    if x_name:
        axes.set_xlabel("")
    heading = x_name or str(axes.get_label())
    axes.set_title("", loc="left")
    keys, height = _take_legend(picture), picture.get_figheight()
    narrow = _data_uri(picture, _NARROW, height if tall else _NARROW_HEIGHT)
    return Chart(heading, keys, narrow, _data_uri(picture, _WIDE, height) if wide else "")
