"""One policy plays in this process, without Ray, for a caller that watches every step."""

import zlib
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rl_tracking.errors import ArgumentError
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation._sources import Candidate
from rl_tracking.evaluation.episodes._env_groups import Envs, seeded_entropy
from rl_tracking.evaluation.episodes._envs import EnvChooser
from rl_tracking.evaluation.episodes._episode import Episode
from rl_tracking.evaluation.episodes._making import EnvRecipe, WatchedIndex
from rl_tracking.evaluation.games._opponents import find_opponent
from rl_tracking.evaluation.workers._playing import Playing
from rl_tracking.evaluation.workers._roster import Roster
from rl_tracking.evaluation.workers._unpacking import load_parcel
from rl_tracking.flavor import prepare
from rl_tracking.policy import load_inference

_DEFAULT_FPS = 30


class CompressedFrames(Sequence[Any]):
    """A video's frames, compressed: raw, a minute of play can take a gigabyte."""

    def __init__(self) -> None:
        self.fps: float = _DEFAULT_FPS
        self._frames: list[tuple[tuple[int, ...], bytes]] = []

    def film(self, envs: Envs) -> None:
        """Take a frame before each step."""
        self.fps = (getattr(envs.first, "metadata", None) or {}).get("render_fps") or _DEFAULT_FPS
        envs.on_step = lambda: self._add(np.asarray(envs.render()))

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
        with Roster([Candidate(str(folder))], env, replace(options, progress=False)) as roster:
            opponent = find_opponent(options, roster)
    rival = load_parcel(opponent.parcel) if opponent and opponent.parcel else None
    checkpoint, code = prepare(folder)
    inference = load_inference(checkpoint, code=code)
    config = dict(options.env_config or {})
    if frames is not None or window:
        config["render_mode"] = "human" if window else "rgb_array"
    recipe = EnvRecipe(
        EnvChooser(env, config, options.secrets).choose(checkpoint, code), checkpoint, config
    )

    def seat(envs: Envs) -> Playing:
        return Playing(inference, envs, options.rules, opponent, rival, as_loaded=True)

    watch = (lambda envs: None) if frames is None else frames.film
    with seeded_entropy(), closing(play_here(recipe, seat, seeds, watch)) as episodes:
        return sorted(episodes, key=lambda episode: episode.seed)


def play_here(
    recipe: EnvRecipe, seat: Callable[[Envs], Playing], seeds: range, watch: Callable[[Envs], None]
) -> Generator[Episode, None, None]:
    """Play seeds one at a time in a runner's envs, or in each runner's if they read its index."""
    indices, count = recipe.runners.indices, recipe.envs_to_a_runner
    envs, is_shared_out = recipe.make(indices[0], count, seeds.start), False
    try:
        playing = seat(envs)
        for offset, index in enumerate(indices[: len(seeds)]):
            if offset or envs.resets:
                envs.close()
                envs = recipe.make(index, count, seeds.start)
            watch(envs)
            yield from playing.play(envs, seeds[offset : offset + 1], slots=envs.size)
            is_shared_out |= WatchedIndex.was_read
            step = len(indices) if is_shared_out else 1
            for number, seed in enumerate(seeds[offset + step :: step], 1):
                yield from playing.play(envs, [seed], slots=envs.size, first=number)
            if not is_shared_out:
                return
    finally:
        envs.close()
