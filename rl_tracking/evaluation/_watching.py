"""One policy plays in this process, without Ray, for a caller that watches every step."""

import zlib
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rl_tracking.errors import ArgumentError
from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation._playing import Playing, play_here
from rl_tracking.evaluation._sources import Candidate
from rl_tracking.evaluation.episodes._env_choice import EnvChooser
from rl_tracking.evaluation.episodes._env_groups import Envs, seeded_entropy
from rl_tracking.evaluation.episodes._episode import Episode
from rl_tracking.evaluation.episodes._making import EnvRecipe
from rl_tracking.evaluation.workers._batch import files_of
from rl_tracking.evaluation.workers._worker import load_player
from rl_tracking.flavor import prepare
from rl_tracking.policy import load_inference
from rl_tracking.utils.tensors import without_torch

_DEFAULT_FPS = 30


class CompressedFrames(Sequence[Any]):
    """A video's frames, compressed: raw, a minute of play can take a gigabyte."""

    def __init__(self) -> None:
        self.fps: float = _DEFAULT_FPS
        self._frames: list[tuple[tuple[int, ...], bytes]] = []

    def film(self, envs: Envs) -> None:
        """Take a frame before each step."""
        self.fps = (getattr(envs.first, "metadata", None) or {}).get("render_fps") or _DEFAULT_FPS
        envs.on_step = lambda: self._add(np.asarray(without_torch(envs.render())))

    def _add(self, frame: Any) -> None:
        if frame.ndim != 3:
            raise ArgumentError(
                "For a video, the env's render() must return an RGB image when its config "
                "has render_mode='rgb_array'."
            )
        self._frames.append((frame.shape, zlib.compress(frame.astype(np.uint8).tobytes(), 1)))

    def __len__(self) -> int:
        return len(self._frames)

    def __getitem__(self, index: Any) -> Any:
        shape, data = self._frames[index]
        return np.frombuffer(zlib.decompress(data), np.uint8).reshape(shape)


def play(
    folder: Path,
    env: Any,
    options: EvaluationOptions,
    seeds: range,
    frames: CompressedFrames | None,
    window: bool,
) -> list[Episode]:
    """Play a local model or checkpoint, one seed after the other."""
    opponent = None
    if options.opponent is not None:
        quiet = replace(options, progress=False)
        with Evaluator([Candidate(str(folder))], env, quiet, resumable=False) as evaluator:
            opponent = evaluator.opponent
    rivals_files = files_of(opponent)
    rival = load_player(rivals_files) if rivals_files else None
    checkpoint, code = prepare(folder)
    inference = load_inference(checkpoint, code=code)
    config = dict(options.env_config or {})
    if frames is not None or window:
        config["render_mode"] = "human" if window else "rgb_array"
    recipe = EnvRecipe(
        EnvChooser(env, options.secrets).choose(checkpoint, code, config), checkpoint, config
    )

    def seat(envs: Envs) -> Playing:
        return Playing(inference, envs, options, opponent, rival, as_loaded=True)

    watch = (lambda envs: None) if frames is None else frames.film
    with seeded_entropy(), closing(play_here(recipe, seat, seeds, watch)) as episodes:
        return sorted(episodes, key=lambda episode: episode.seed)
