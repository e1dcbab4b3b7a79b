"""Seeds the replay buffer, which RLlib leaves to chance, so that a seeded DQN or SAC repeats.

A config from `load_config` names `seed_replay` in its checkpoints, so its path stays.
"""

from typing import Any

import numpy as np

_STREAM = 1  # Keeps its numbers apart from those of an env with the same seed


def seed_replay(*, algorithm: Any, **_: Any) -> None:
    """An `on_algorithm_init` callback. A buffer that someone has seeded stays as it is."""
    buffer, seed = getattr(algorithm, "local_replay_buffer", None), algorithm.config.seed
    generator = getattr(buffer, "rng", None)
    if buffer is None or seed is None or not isinstance(generator, np.random.Generator):
        return
    entropy = getattr(getattr(generator.bit_generator, "seed_seq", None), "entropy", None)
    if isinstance(entropy, int) and entropy >= 2**64:  # The system gave it 128 bits.
        buffer.rng = np.random.default_rng([int(seed), _STREAM])
