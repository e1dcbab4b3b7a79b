"""Fetches recorded episodes from a trial and encodes them, on a thread of the driver.

A result only says that a video is waiting. The frames travel through Ray's object store, so that
they cross nodes and stay out of the files in which Tune writes results.
"""

import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from rl_tracking.errors import ArgumentError, RLTrackingError
from rl_tracking.results import PAYLOAD
from rl_tracking.rllib._ray_internals import call_in_trial
from rl_tracking.rllib._remote import portable
from rl_tracking.utils.notices import Notices

Video = tuple[str, bytes]
TIMEOUT_S = 60

_encoder = ThreadPoolExecutor(1, thread_name_prefix="rl_tracking-video")  # Starts on first use.
_pending: "WeakKeyDictionary[Any, list[Future[Video]]]" = WeakKeyDictionary()
_notices = Notices()


def has_encoder() -> bool:
    return bool(find_spec("imageio") and find_spec("imageio_ffmpeg"))


def require_encoder() -> None:
    if not has_encoder():
        raise RLTrackingError("Video needs an encoder: pip install 'rl-tracking[video]'")


def encode_video(
    frames: Sequence[NDArray[Any]] | NDArray[Any], path: str | os.PathLike[str], fps: float
) -> None:
    """Write RGB frames to `path` as an H.264 MP4 that browsers play."""
    require_encoder()
    import imageio.v2 as imageio

    if len(frames) == 0:
        raise ArgumentError("A video needs at least one frame.")
    with imageio.get_writer(
        os.fspath(path),
        format="FFMPEG",
        fps=fps,
        codec="libx264",
        pixelformat="yuv420p",
        macro_block_size=2,
        output_params=["-movflags", "+faststart", "-preset", "veryfast", "-threads", "1"],
    ) as writer:
        for frame in frames:
            height, width = frame.shape[:2]
            even = ((0, height % 2), (0, width % 2), (0, 0))  # yuv420p pairs up pixels.
            writer.append_data(np.pad(frame[..., :3], even, mode="edge"))


def mp4_bytes(frames: NDArray[Any], fps: float) -> bytes:
    """The file that `encode_video` would write."""
    with tempfile.TemporaryDirectory() as folder:
        encode_video(frames, path := Path(folder, "video.mp4"), fps)
        return path.read_bytes()


def take_videos(result: Mapping[str, Any], source: Any) -> list[Video]:
    """Start on the frames that this result announces, and return the videos that are ready.

    `source` is the Trial or the Algorithm. Call `finish_videos` when it ends.
    """
    if name := result.get(PAYLOAD, {}).get("clip"):
        # Asked for here and now, so that it precedes the next iteration or the actor's end.
        fetch = portable("_reporter", "take_frames")
        reply = fetch(source) if hasattr(source, "train") else call_in_trial(source, fetch)
        _pending.setdefault(source, []).append(_encoder.submit(_encoded, name, reply))
    return _collect(source) if _pending else []


def finish_videos(source: Any) -> list[Video]:
    """Wait for the videos of `source` that are still being encoded."""
    wait(_pending.get(source, []), timeout=TIMEOUT_S)
    return _collect(source)


def _collect(source: Any) -> list[Video]:
    videos, unfinished = [], []
    for future in _pending.pop(source, []):
        if future.done():
            with _notices.guard("Making a video"):
                videos.append(future.result())
        else:
            unfinished.append(future)
    if unfinished:
        _pending[source] = unfinished
    return videos


def _encoded(name: str, reply: Any) -> Video:
    frames, problem = reply.result(TIMEOUT_S) if isinstance(reply, Future) else reply
    if frames is None:
        raise RLTrackingError(problem or f"The frames of {name} were replaced by later ones.")
    return name, mp4_bytes(frames.images, frames.fps)
