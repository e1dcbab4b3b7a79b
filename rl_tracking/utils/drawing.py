"""What all our pictures share: their panels, their saving, and colours that MLflow uses too."""

import io
import math
import warnings
from typing import TYPE_CHECKING, Any

from rl_tracking.utils.text import cut_in_the_middle

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay apart for colour-blind readers, and three of Paul Tol's.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00"),
    *("#56B4E9", "#332288", "#999933", "#882255", "#444444"),
)
GREY = "#B8BEC6"
_WIDTH = 9.0  # In inches


def literal(text: str, limit: int = 60) -> str:
    """Users' text for a picture: printable, cut in the middle, and not read as a formula."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return cut_in_the_middle(text, limit).replace("$", r"\$")


def panels(count: int, height: float = 3.0, columns: int = 3) -> tuple["Figure", list[Any]]:
    from matplotlib.figure import Figure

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


def rendered(picture: Any, kind: str, dpi: int = 110) -> bytes:
    """A Matplotlib figure as PNG or SVG. The same picture gives the same bytes."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        if kind == "svg":
            picture.savefig(file, format=kind, dpi=dpi, metadata={"Date": None, "Creator": None})
        else:  # `savefig` would draw it twice, the first time only for the layout.
            picture.set_dpi(dpi)
            FigureCanvasAgg(picture).print_png(file, metadata={"Software": None})
    return file.getvalue()
