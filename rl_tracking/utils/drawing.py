"""What all our pictures share: the colours, which MLflow's charts use too, and the saving."""

import io
import warnings
from typing import Any

# Okabe and Ito's colours, which stay apart for colour-blind readers, and three of Paul Tol's.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00"),
    *("#56B4E9", "#332288", "#999933", "#882255", "#444444"),
)
GREY = "#B8BEC6"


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
