"""Whether a version may take over: it must act wherever the working one does."""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from rl_tracking.errors import CheckpointError, RLTrackingError
from rl_tracking.runtime import per_row
from rl_tracking.serving._source import Call
from rl_tracking.utils.text import error_text

if TYPE_CHECKING:
    from rl_tracking.policy import ServedPolicy
    from rl_tracking.runtime import ServedExport

Served: TypeAlias = "ServedPolicy | ServedExport"


def require_same_spaces(new: Served, working: Served) -> None:
    for name, ours in working.spaces.items():
        theirs = new.spaces.get(name)
        if theirs != ours:
            raise CheckpointError(
                f"It has other spaces, with the {name} {theirs} in place of {ours}. To use it, "
                "change its callers and restart."
            )


def require_acting(new: Served, working: "Served | None", latest: Call | None) -> None:
    """Try a version on an example of its space, and on the latest real call if there was one."""
    uri = new.policy.uri
    example: Call = new.example(), {} if new.policy.is_multi_agent else 0.0, {}
    failure = _failure(new, example)
    # A module may refuse a made-up observation with good reason, but should never give NaN.
    counts = isinstance(failure, CheckpointError) or (working and not latest)
    if failure and counts and not (working and _failure(working, example)):
        raise CheckpointError(f"{uri} fails on an example of its space. {_text(failure)}")
    if working and latest:
        failure = _failure(new, latest)
        if failure and not _failure(working, latest):
            raise CheckpointError(f"{uri} fails on what its callers send. {_text(failure)}")


def _failure(served: Served, call: Call) -> Exception | None:
    """Two steps, since only the second reads the memory and the reward."""
    obs, reward, info = call
    try:
        rows, _ = served.rows(obs)
        rewards, infos = per_row("reward", reward, len(rows)), per_row("info", info, len(rows))
        state = None
        for _step in range(2):
            actions, state = served.act(
                rows[:1], state=state, episode_start=not state, reward=rewards[:1], info=infos[:1]
            )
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
