"""What is logged, as a copy that its owner cannot change. Encoding it comes later."""

import io
import json
import os
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np

from rl_tracking.errors import ArgumentError
from rl_tracking.results import is_a, is_picture, is_pixels, is_table, safe_part
from rl_tracking.utils.files import Files
from rl_tracking.utils.text import shortened, storable

LARGEST_ITEM = 100 * 10**6  # In bytes, before encoding
VIDEO_SUFFIXES = (".mp4", ".gif")
_NUMBER_SUFFIXES = (".npy", ".csv", ".json", ".pt", ".pth")
_MOST_OF_A_LIST = 16
_SUFFIX = re.compile(r"(?s)(.*?[^/])(\.[A-Za-z][A-Za-z\d]{0,9})?")


class Kind(str, Enum):
    """What an item's value is."""

    IMAGE = "image"  # An array of 2 to 4 axes
    VIDEO = "video"  # An array of 5 axes
    FIGURE = "figure"  # Pickled
    TABLE = "table"
    FILES = "files"
    LOAD = "load"  # Metrics of a process
    NOTICE = "notice"
    CLUES = "clues"  # To a runner's trouble

    @property
    def has_step(self) -> bool:
        return self in (Kind.IMAGE, Kind.VIDEO, Kind.FIGURE)


@dataclass
class Item:
    """One thing to log. Its `name` is a path that stays inside a run, or a notice's cause."""

    kind: Kind
    value: Any
    name: str = ""
    suffix: str = ""  # As the user gave it. It asks for a file of exactly that name.
    size: int = 0
    time: float = field(default_factory=time.time)


def _require_room(size: int) -> int:
    if size > LARGEST_ITEM:
        raise ArgumentError(
            f"it has {size / 1e6:,.0f} MB, and the limit is {LARGEST_ITEM / 1e6:.0f} MB. Log fewer "
            "or smaller frames, rows or files"
        )
    return size


def _array(value: Any) -> Any:
    """A copy of an array, a tensor or a list of them."""
    parts = value if isinstance(value, list | tuple) else [value]
    _require_room(sum(part.nbytes for part in parts))
    parts = [_from_tensor(part) if hasattr(part, "detach") else part for part in parts]
    array = np.stack(parts) if isinstance(value, list | tuple) else np.array(parts[0])
    if array.dtype.kind not in "biuf" or not array.size:
        raise ArgumentError(f"an array of {array.size} {array.dtype} values is no image")
    return array


def _from_tensor(tensor: Any) -> Any:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def _pickled_figure(figure: Any) -> bytes:
    from ray import cloudpickle

    # A figure that pyplot knows would open a window where it is unpickled.
    manager, figure.canvas.manager = figure.canvas.manager, None
    try:
        # Ray delivers arrays read-only, and protocol 5 would keep them so. Drawing writes to them.
        pickled: bytes = cloudpickle.dumps(figure, protocol=4)
    finally:
        figure.canvas.manager = manager
    return pickled


def _files(name: str, suffix: str, content: bytes | bytearray | str) -> Item:
    data = storable(content).encode() if isinstance(content, str) else bytes(content)
    return Item(Kind.FILES, {name + suffix: data}, name, size=_require_room(len(data)))


def _numbers(name: str, suffix: str, value: Any) -> Item:
    """An array or a tensor as a file that keeps its values."""
    _require_room(value.nbytes)
    file = io.BytesIO()
    array = _from_tensor(value) if hasattr(value, "detach") else np.asarray(value)
    if suffix.lower() == ".json":
        return _files(name, suffix, json.dumps(array.tolist(), default=str))
    if suffix.lower() == ".npy":
        np.save(file, array, allow_pickle=False)
    elif suffix.lower() == ".csv":
        np.savetxt(file, array, "%s", ",")
    else:
        import torch

        torch.save(torch.as_tensor(value).detach().cpu().clone(), file)
    return _files(name, suffix, file.getvalue())


def _from_disk(name: str, suffix: str, path: Path) -> Item:
    if not path.exists():
        raise ArgumentError(f"there is no file or folder {path.absolute()}")
    if not path.is_dir():
        _require_room(path.stat().st_size)
        return _files(name, suffix or path.suffix, path.read_bytes())
    paths = [each for each in path.rglob("*") if each.is_file()]
    if not paths:
        raise ArgumentError(f"the folder {path.absolute()} has no file")
    size = _require_room(sum(each.stat().st_size for each in paths))
    inside = {each: each.relative_to(path).as_posix() for each in paths}
    files: Files = {f"{name}{suffix}/{inside[each]}": each.read_bytes() for each in paths}
    return Item(Kind.FILES, files, name, size=size)


def _names_a_path(text: str) -> bool:
    """Whether text is meant as a path. A word such as "results" is not, though a folder has it."""
    # Unlike pathlib's, these take text that is too long for a path.
    text = os.path.expanduser(text) if text.startswith("~/") else text  # noqa: PTH111
    return os.path.isfile(text) or (os.sep in text[1:] and os.path.isdir(text))  # noqa: PTH112, PTH113


def is_missing_path(value: Any) -> bool:
    """Whether text looks like a file's path, and names none."""
    is_like_one = isinstance(value, str) and re.fullmatch(r"[\w.~/-]*/[\w.-]+\.[a-z]\w{1,4}", value)
    return bool(is_like_one) and not _names_a_path(value)


def _picture(name: str, suffix: str, value: Any) -> Item:
    if is_a(value, "plotly", "BaseFigure"):
        if suffix.lower() == ".json":
            return _files(name, suffix, value.to_json())
        # As in `mlflow.log_figure`. Plotly's script would add 5 MB to each.
        return replace(_files(name, ".html", value.to_html(include_plotlyjs="cdn")), suffix=suffix)
    if is_a(value, "matplotlib", "Figure", "Axes"):
        pickled = _pickled_figure(value if hasattr(value, "savefig") else value.figure.figure)
        return Item(Kind.FIGURE, pickled, name, suffix, _require_room(len(pickled)))
    image = value.to_pil() if hasattr(value, "to_pil") else value
    image = image if image.mode in ("L", "RGB", "F", "I", "I;16") else image.convert("RGBA")
    pixels = np.atleast_3d(_array(np.asarray(image)))
    return Item(Kind.IMAGE, pixels, name, suffix, pixels.nbytes)


def _is_frames(value: Any) -> bool:
    is_listed = isinstance(value, list | tuple) and bool(value)
    return is_listed and all(is_pixels(each) and len(each.shape) == 3 for each in value)


def item_of(name: str, value: Any) -> Item:
    """A copy of what `log_artifact` was given. Raises ArgumentError if it cannot be logged."""
    match = _SUFFIX.fullmatch(name.strip().strip("/")) if isinstance(name, str) else None
    if not match:
        raise ArgumentError("its name must be text, such as 'plots/q_values'")
    name, suffix = shortened(safe_part(match[1]), 100), match[2] or ""
    if isinstance(value, os.PathLike) or (isinstance(value, str) and _names_a_path(value)):
        return _from_disk(name, suffix, Path(value).expanduser())
    if isinstance(value, io.BytesIO | io.StringIO):
        value = value.getvalue()
    if isinstance(value, str | bytes | bytearray):
        return _files(name, suffix or (".txt" if isinstance(value, str) else ".bin"), value)
    if _is_frames(value):
        frames = _array(value)
        return Item(Kind.VIDEO, frames[None], name, suffix, frames.nbytes)
    if is_table(value) or is_a(value, "pandas", "Series"):
        table = sys.modules["pandas"].DataFrame(value)
        size = _require_room(int(table.memory_usage(deep=True).sum()))
        return Item(Kind.TABLE, table.copy(), name, suffix, size)
    if is_picture(value):
        return _picture(name, suffix, value)
    if suffix.lower() in _NUMBER_SUFFIXES and hasattr(value, "nbytes"):
        return _numbers(name, suffix, value)
    if is_pixels(value) or len(getattr(value, "shape", ())) == 2:
        pixels = _array(value)
        pixels = pixels[None] if pixels.ndim == 4 and suffix.lower() in VIDEO_SUFFIXES else pixels
        kind = Kind.VIDEO if pixels.ndim == 5 else Kind.IMAGE
        return Item(kind, pixels, name, suffix, pixels.nbytes)
    if isinstance(value, dict | list):
        return _files(name, suffix or ".json", json.dumps(value, indent=2, default=_plain))
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise ArgumentError(
        f"it is a {type(value).__name__}{shape}. Give an image or video array with 1, 3 or 4 "
        "channels, a figure, a DataFrame, text, bytes, a dict or a path"
    )


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def items_in_result(name: str, value: Any, step: int) -> Iterator[Item]:
    """A copy of each thing under one key of a result."""
    if _is_frames(value) and len({tuple(each.shape) for each in value}) == 1:
        value = _array(value)
    values = value if isinstance(value, list | tuple) else [value]
    for index, each in enumerate(values[:_MOST_OF_A_LIST]):
        # A key has no suffix, whatever it ends with.
        item = item_of(f"{name}/{index}.x" if len(values) > 1 else f"{name}.x", each)
        item.suffix = ""
        if item.kind is Kind.TABLE:
            item.name = f"tables/{item.name}/step_{step:012d}"
        elif item.kind is Kind.FILES:
            item.value = {f"figures/{item.name}/step_{step:012d}.html": item.value.popitem()[1]}
        yield item
    if len(values) > _MOST_OF_A_LIST:
        raise ArgumentError(
            f"only the first {_MOST_OF_A_LIST} of its {len(values)} items are shown"
        )
