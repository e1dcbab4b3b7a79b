"""Pictures for the page. Their titles and legends become HTML, which wraps on any screen."""

import base64
from typing import NamedTuple, cast

import matplotlib
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from rl_tracking.utils.drawing import rendered

# In inches. Each is shown at about this size, so that its text has the size of the page's.
_WIDE, _NARROW = 10.5, 3.6
_NARROW_HEIGHT = 2.7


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
    if (legend := picture.axes[0].get_legend()) is None:
        return []
    legend.remove()
    keys = []
    for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True):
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
    title = x_name or str(axes.get_label())
    axes.set_title("", loc="left")
    keys, height = _take_legend(picture), picture.get_figheight()
    narrow = _data_uri(picture, _NARROW, height if tall else _NARROW_HEIGHT)
    return Chart(title, keys, narrow, _data_uri(picture, _WIDE, height) if wide else "")
