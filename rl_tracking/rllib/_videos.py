"""Videos of evaluations: a runner films, the algorithm keeps the frames, and the driver encodes.

A result only says that a video is waiting. The frames travel through Ray's object store, so that
they cross nodes and stay out of the files in which Tune writes results.
"""

import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from rl_tracking.errors import ArgumentError, RLTrackingError
from rl_tracking.results import PAYLOAD
from rl_tracking.rllib._ray_internals import call_in_trial
from rl_tracking.rllib._remote import TIMEOUT_S, call_in_runners, portable
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.tensors import without_torch
from rl_tracking.utils.text import error_text

Video = tuple[str, bytes]
MAX_FRAMES = 300
MAX_SIDE = 320
_MODE = "rgb_array"

_encoder = ThreadPoolExecutor(1, thread_name_prefix="rl_tracking-video")  # Starts on first use.
_pending: "WeakKeyDictionary[Any, list[Future[Video]]]" = WeakKeyDictionary()
_notices = Notices()


@dataclass
class Frames:
    """The images of one episode."""

    images: NDArray[np.uint8]
    fps: float


class Camera:
    """Renders one episode of a runner's first env."""

    def __init__(self, vector_env: Any, notices: Notices) -> None:
        self._vector_env = vector_env.unwrapped
        self._notices = notices
        self._frames: list[NDArray[np.uint8]] = []
        self._fps = 30.0
        self._rolling = self._finished = False

    def start(self) -> None:
        self._rolling = not (self._finished or self._frames)
        self.shoot()

    def stop(self) -> None:
        self._finished |= self._rolling
        self._rolling = False

    def shoot(self) -> None:
        if not self._rolling:
            return
        try:
            self._frames.append(_shrunk(self._render()))
        except Exception as error:  # It runs the user's env.
            self._frames.clear()
            self.stop()
            self._notices.warn(
                f"No video: the env cannot render. {error_text(error)}. If it needs "
                "a render mode, set config.evaluation(evaluation_config={'env_config': "
                "{'render_mode': 'rgb_array'}}).",
                "video",
            )
        if len(self._frames) >= MAX_FRAMES:
            self.stop()

    def frames(self) -> Frames | None:
        return Frames(np.stack(self._frames), self._fps) if self._frames else None

    def _render(self) -> Any:
        if not hasattr(self._vector_env, "envs"):  # They live in other processes, or in one array.
            return self._vector_env.render()[0]
        env = _renderer(self._vector_env.envs[0])
        self._fps = getattr(env, "metadata", {}).get("render_fps") or self._fps
        mode = getattr(env, "render_mode", None)
        if mode is not None or _MODE not in getattr(env, "metadata", {}).get("render_modes", ()):
            return env.render()
        # Most envs read the mode as they render, which spares users a setting.
        env.render_mode = _MODE
        try:
            return env.render()
        finally:
            env.render_mode = None


def _renderer(env: Any) -> Any:
    env = env.unwrapped
    # RLlib's PettingZoo wrappers pass `render` an argument that PettingZoo no longer takes.
    if any(cls.__name__.endswith("PettingZooEnv") for cls in type(env).__mro__):
        return (env.par_env if hasattr(env, "par_env") else env.env).unwrapped
    return env


def _shrunk(frame: Any) -> NDArray[np.uint8]:
    from PIL import Image

    frame = without_torch(frame)
    if np.ndim(frame) != 3:
        raise ValueError(f"render() returned a {type(frame).__name__}, not an RGB image")
    image = Image.fromarray(np.asarray(frame, dtype=np.uint8)).convert("RGB")
    return np.asarray(image.reduce(math.ceil(max(image.size) / MAX_SIDE)))


class Filming:
    """Has one of an algorithm's runners film an evaluation, and keeps the frames for the driver."""

    def __init__(self, algorithm: Any, notices: Notices) -> None:
        self.frames: Frames | None = None
        self._algorithm = algorithm
        self._notices = notices
        self._is_rolling = False

    def start(self) -> None:
        self._on_the_runner("mount_camera")
        self._is_rolling = True

    def finish(self) -> str | None:
        """The name of the video, if this evaluation has given one."""
        was_rolling, self._is_rolling = self._is_rolling, False
        frames = self._on_the_runner("unmount_camera") if was_rolling else None
        if frames is None:
            return None
        self.frames = frames
        return f"iteration_{self._algorithm.iteration + 1:06d}.mp4"

    def _on_the_runner(self, name: str) -> Any:
        call, evaluators = portable("_recorder", name), self._algorithm.eval_env_runner_group
        remote_ids = evaluators.healthy_worker_ids()[:1] if evaluators else []
        if remote_ids:
            replies = call_in_runners(evaluators, call, remote_ids)
        else:
            replies = [call((evaluators or self._algorithm.env_runner_group).local_env_runner)]
        value, problem = replies[0] if replies else (None, "the runner did not answer")
        if problem:
            self._notices.warn(f"No video: {problem}", "video")
        return value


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
        path = Path(folder, "video.mp4")
        encode_video(frames, path, fps)
        return path.read_bytes()


def take_videos(result: Mapping[str, Any], source: Any) -> list[Video]:
    """Start on the frames that this result announces, and return the videos that are ready.

    `source` is the Trial or the Algorithm. Call `finish_videos` when it ends.
    """
    name = result.get(PAYLOAD, {}).get("clip")
    if name:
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
