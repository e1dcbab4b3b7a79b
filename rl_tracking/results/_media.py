"""Which values are shown, and not summed up as numbers. It imports none of their libraries."""

from typing import Any

_CHANNELS = (1, 3, 4)


def is_a(value: Any, library: str, *names: str) -> bool:
    return any(
        kind.__name__ in names and kind.__module__.partition(".")[0] == library
        for kind in type(value).__mro__
    )


def is_pixels(value: Any) -> bool:
    """Whether an array is an image (3-D), a batch of them (4-D) or of videos (5-D).

    That is the convention of Ray's W&B and TensorBoard loggers. Channels come first or last.
    """
    shape: tuple[int, ...] = getattr(value, "shape", ())
    has_channels = len(shape) in (3, 4, 5) and (shape[-3] in _CHANNELS or shape[-1] in _CHANNELS)
    return has_channels and 0 not in shape


def is_table(value: Any) -> bool:
    return is_a(value, "pandas", "DataFrame")


def is_picture(value: Any) -> bool:
    return (
        is_a(value, "PIL", "Image")
        or is_a(value, "mlflow", "Image")
        or is_a(value, "matplotlib", "Figure", "Axes")
        or is_a(value, "plotly", "BaseFigure")
    )


def is_media(value: Any) -> bool:
    """Whether a value is to be shown. RLlib gathers such values in lists."""
    first = value[0] if isinstance(value, list | tuple) and value else value
    if first is None or isinstance(first, int | float | str):
        return False
    return is_pixels(first) or is_table(first) or is_picture(first)
