"""Records the frames of a runner's first env, for one episode."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rl_tracking.utils.text import error_text

MAX_FRAMES = 300
MAX_SIDE = 320
_MODE = "rgb_array"


@dataclass
class Frames:
    """The images of one episode."""

    images: NDArray[np.uint8]
    fps: float


class Camera:
    """Renders one episode of a runner's first env."""

    def __init__(self, vector_env: Any, notice: Callable[[str, str], None]) -> None:
        self._vector_env = vector_env.unwrapped
        self._notice = notice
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
        except Exception as error:
            self._frames.clear()
            self.stop()
            self._notice(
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

    if np.ndim(frame) != 3:
        raise ValueError(f"render() returned a {type(frame).__name__}, not an RGB image")
    image = Image.fromarray(np.asarray(frame, dtype=np.uint8)).convert("RGB")
    return np.asarray(image.reduce(math.ceil(max(image.size) / MAX_SIDE)))
