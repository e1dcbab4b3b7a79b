"""Whether a version may take over: it must act wherever the working one does."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rl_tracking.errors import CheckpointError, RLTrackingError
from rl_tracking.runtime import examples_of, per_row
from rl_tracking.serving._source import Call
from rl_tracking.utils.text import error_text

if TYPE_CHECKING:
    from rl_tracking.policy import ServedPolicy
    from rl_tracking.runtime import ServedExport

Served: TypeAlias = "ServedPolicy | ServedExport"

_ROWS = 64


def require_same_spaces(new: Served, working: Served) -> None:
    for name, ours in working.spaces.items():
        theirs = new.spaces.get(name)
        if theirs != ours:
            raise CheckpointError(
                f"It has other spaces, with the {name} {theirs} in place of {ours}. To use it, "
                "adapt the code that calls the policy, and restart."
            )


def require_acting(new: Served, working: "Served | None", calls: list[Call]) -> None:
    """Try a version on the latest real calls, and on made-up ones for what those leave out."""
    uri = new.policy.uri
    no_reward: Any = {} if new.policy.is_multi_agent else 0.0
    # Where some calls have a reward, the others have begun an episode.
    default = no_reward if any(map(_has_reward, calls)) else None
    for call in calls:
        failure = _failure(new, call, default)
        if failure and not (working and _failure(working, call, default)):
            raise CheckpointError(f"{uri} fails on what its callers send. {_text(failure)}")
    if calls and not new.policy.is_multi_agent:
        return
    examples: list[Call] = [(each, no_reward, {}) for each in examples_of(new.observations)]
    failures = [failure for failure in (_failure(new, each) for each in examples) if failure]
    if len(failures) < len(examples):
        return
    # A module may refuse a made-up observation with good reason, but should not give NaN.
    counts = isinstance(failures[0], CheckpointError) or (working and not calls)
    if counts and not (working and all(_failure(working, each) for each in examples)):
        raise CheckpointError(
            f"{uri} fails on made-up observations, such as all ones. {_text(failures[0])}"
        )


def _has_reward(call: Call) -> bool:
    rewards = call[1] if isinstance(call[1], list) else [call[1]]
    return any(each is not None for each in rewards)


def _failure(served: Served, call: Call, default_reward: Any = None) -> Exception | None:
    """Two steps, since only the second reads the memory and the reward."""
    obs, reward, info = call
    try:
        rows, _ = served.rows(obs)
        rewards = [default_reward if r is None else r for r in per_row("reward", reward, len(rows))]
        step: dict[str, Any] = {
            "reward": rewards[:_ROWS],
            "info": per_row("info", info, len(rows))[:_ROWS],
        }
        state = None
        for _step in range(2):
            actions, state = served.act(rows[:_ROWS], state=state, episode_start=not state, **step)
            if not _is_finite(actions):
                return CheckpointError("Its action is not finite.")
    except Exception as error:  # The user's module and connectors may raise anything.
        return error
    return None


def _is_finite(action: Any) -> bool:
    if isinstance(action, dict | list | tuple):
        return all(map(_is_finite, action.values() if isinstance(action, dict) else action))
    return np.asarray(action).dtype.kind != "f" or bool(np.isfinite(action).all())


def _text(error: Exception) -> str:
    return error_text(error, plain=RLTrackingError)
