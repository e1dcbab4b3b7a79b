"""Items as the files that MLflow's UI shows. This runs on a thread of the driver."""

import io
import math
import pickle
import uuid
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from rl_tracking.rllib import has_encoder, mp4_bytes
from rl_tracking.tracking.media._items import VIDEO_SUFFIXES, Item, Kind
from rl_tracking.utils.files import Files
from rl_tracking.utils.spreadsheets import spreadsheet_text
from rl_tracking.utils.text import error_text, storable

_FRAMES_PER_S = 20  # As in Ray's TensorBoard logger
_OWN_FILES = frozenset({"config.json", "packages.txt", "error.txt"})
_THUMBNAIL = 256, 256
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp", ".tif", ".tiff", ".pdf")
_FIGURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".svg", ".pdf")


@dataclass
class Encoded:
    """What one item adds to a run."""

    files: Files = field(default_factory=dict)
    staged: str = ""  # The folder in the journal that has the files instead
    has_image_series: bool = False
    load: dict[str, float] = field(default_factory=dict)
    clues: dict[str, str] = field(default_factory=dict)
    time: float = 0
    warnings: dict[str, str] = field(default_factory=dict)  # By their cause


def _as_uint8(pixels: Any, *, is_map: bool = False) -> Any:
    """Values from 0 to 255. Those up to 1 are shares. A map, or what does not fit, is stretched."""
    if pixels.dtype == np.uint8:
        return pixels
    values = pixels.astype(np.float32)
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    if low >= 0 and high <= (1 if is_map else 255):
        low, high = 0, 1 if high <= 1 else 255
    scaled = (values - low) * (255 / ((high - low) or 1))
    return np.nan_to_num(scaled, posinf=255, neginf=0).clip(0, 255).round().astype(np.uint8)


def _channels_last(pixels: Any) -> Any:
    """Pixels with their channels last. If in doubt, 3 channels beat 1, and 1 beats 4."""
    if pixels.ndim == 2:
        return pixels[..., None]
    likelihood = {3: 3, 1: 2, 4: 1}
    first, last = (likelihood.get(pixels.shape[axis], 0) for axis in (-3, -1))
    return np.moveaxis(pixels, -3, -1) if first >= last else pixels


def _tiled(batch: Any) -> Any:
    """A batch of images or of videos, side by side in one."""
    columns = math.ceil(math.sqrt(len(batch)))
    tiles = [*batch, *[np.zeros_like(batch[0])] * (-len(batch) % columns)]
    rows = [np.concatenate(tiles[i : i + columns], -2) for i in range(0, len(tiles), columns)]
    return np.concatenate(rows, -3)


def _image(pixels: Any) -> Any:
    from PIL import Image

    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _saved(image: Any, suffix: str, **options: Any) -> bytes:
    from PIL import Image

    kind = Image.registered_extensions()[suffix.lower()]
    image = image.convert("RGB") if kind in ("JPEG", "PDF") else image
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@cache
def _separator() -> str:
    """What the installed MLflow puts between the parts of an image's name. Its UI wants that."""
    spec = find_spec("mlflow")
    client = Path(spec.origin).with_name("tracking") / "client.py" if spec and spec.origin else None
    return "%" if client and b"}%step%{" in client.read_bytes() else "+"


def _image_series(image: Any, item: Item, step: int) -> Encoded:
    """An image under the names that give it a chart with a slider for the step."""
    sign = _separator()
    key = item.name.replace("/", "#" if sign == "%" else "~")
    parts = key, "step", step, "timestamp", int(item.time * 1000), f"x{uuid.uuid4().hex[:8]}"
    name = f"images/{sign.join(map(str, parts))}"
    small = image.copy()
    small.thumbnail(_THUMBNAIL)
    files = {
        f"{name}.png": _saved(image, ".png"),
        f"{name}{sign}compressed.webp": _saved(small, ".webp"),
    }
    return Encoded(files, has_image_series=True)


def _encode_image(item: Item, step: int) -> Encoded:
    pixels = _as_uint8(_channels_last(item.value), is_map=item.value.ndim == 2)
    image = _image(_tiled(pixels) if pixels.ndim == 4 else pixels)
    encoded = _image_series(image, item, step)
    if item.suffix.lower() in _IMAGE_SUFFIXES:
        encoded.files[item.name + item.suffix] = _saved(image, item.suffix)
    return encoded


def _encode_figure(item: Item, step: int) -> Encoded:
    from PIL import Image

    figure = pickle.loads(item.value)

    def drawn(suffix: str) -> io.BytesIO:
        file = io.BytesIO()
        figure.savefig(file, format=suffix[1:].lower())
        return file

    encoded = _image_series(Image.open(drawn(".png")), item, step)
    if item.suffix.lower() in _FIGURE_SUFFIXES:
        encoded.files[item.name + item.suffix] = drawn(item.suffix).getvalue()
    return encoded


def _encode_video(item: Item, step: int, number: int) -> Encoded:
    frames = _tiled(_as_uint8(_channels_last(item.value)))
    frames = frames.repeat(3, -1) if frames.shape[-1] == 1 else frames[..., :3]
    is_named = item.suffix.lower() in VIDEO_SUFFIXES
    ending = f"_{number}" if number > 1 else ""
    name = item.name if is_named else f"videos/{item.name}/step_{step:012d}{ending}"
    if has_encoder() and item.suffix.lower() != ".gif":
        return Encoded({f"{name}.mp4": mp4_bytes(frames, _FRAMES_PER_S)})
    first, *rest = map(_image, frames)
    animation = {"save_all": True, "append_images": rest, "duration": 1000 / _FRAMES_PER_S}
    return Encoded({f"{name}.gif": _saved(first, ".gif", loop=0, **animation)})


def _encode_table(item: Item) -> Encoded:
    table = item.value
    is_plain = table.index.names == [None] and table.index.dtype.kind in "iu"
    table = table if is_plain else table.reset_index(allow_duplicates=True)
    if item.suffix.lower() == ".json":
        text = table.to_json(orient="split", index=False, date_format="iso", default_handler=str)
        return Encoded({item.name + item.suffix: text.encode()})
    return Encoded({f"{item.name}.csv": storable(spreadsheet_text(table)).encode()})


def encode(item: Item, step: int, number: int = 1) -> Encoded:
    """An item's files, with a warning if one is not where its name said.

    `number` counts the videos of one name and step, so that none replaces another.
    """
    wanted = item.name + item.suffix
    try:
        encoded = _encode(item, step, number)
    except Exception as error:  # Drawing a figure runs the user's code.
        message = f"The artifact {wanted!r} is left out: {error_text(error)}."
        return Encoded(warnings={f"encoding:{type(error).__name__}": message})
    if item.suffix and wanted not in encoded.files:
        kept = next(iter(encoded.files))
        encoded.warnings["unfitting suffix"] = (
            f"The artifact {wanted!r} is saved as {kept!r}: its suffix does not fit its value. For "
            "another format, save it yourself and log the path."
        )
    for own in _OWN_FILES.intersection(encoded.files):
        encoded.files[f"logged/{own}"] = encoded.files.pop(own)
        encoded.warnings["name of our own"] = (
            f"The artifact {own!r} is in 'logged/': the run has a file of that name."
        )
    return encoded


def _encode(item: Item, step: int, number: int) -> Encoded:
    match item.kind:
        case Kind.IMAGE:
            return _encode_image(item, step)
        case Kind.FIGURE:
            return _encode_figure(item, step)
        case Kind.VIDEO:
            return _encode_video(item, step, number)
        case Kind.TABLE:
            return _encode_table(item)
        case Kind.FILES:
            return Encoded(item.value)
        case Kind.LOAD:
            return Encoded(load=item.value, time=item.time)
        case Kind.CLUES:
            return Encoded(clues=item.value)
        case Kind.NOTICE:
            return Encoded(warnings={item.name: item.value})
