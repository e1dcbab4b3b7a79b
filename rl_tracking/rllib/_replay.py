"""Has a replay buffer pass on what reward shaping needs: the infos, and each of n steps."""

from typing import Any

from rl_tracking.rllib._ray_internals import stored_episode

REPLAYED_STEPS = "rl_tracking_steps"  # In a transition's `custom_data`, with their discount


def replay_in_full(*, algorithm: Any, **_: Any) -> None:
    """An `on_algorithm_init` callback. Checkpoints name it, so its path stays."""
    buffer = algorithm.local_replay_buffer
    if not hasattr(buffer, "episode_id_to_index"):
        return

    def sample(*arguments: Any, **options: Any) -> Any:
        sampled = type(buffer).sample(buffer, *arguments, **options | {"include_infos": True})
        for index, transition in enumerate(sampled if isinstance(sampled, list) else ()):
            first, count = transition.t_started, steps_in(transition)
            stored = stored_episode(buffer, transition, index) if count > 1 else None
            if stored is not None:  # Else shaping sees the n steps as one, and warns of it.
                steps = stored.slice(slice(first, first + count), len_lookback_buffer=0)
                transition.custom_data[REPLAYED_STEPS] = steps, options["gamma"]
        return sampled

    buffer.sample = sample


def steps_in(episode: Any) -> int:
    """How many steps each of a replayed episode's stands for, or 0 if it is not replayed."""
    n_step = episode.extra_model_outputs.get("n_step")
    return 0 if n_step is None else int(n_step[0])
