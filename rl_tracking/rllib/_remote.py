"""Calls into trials and env runners, which may run on nodes that lack this package."""

from collections.abc import Callable
from typing import Any

Reply = tuple[Any, str | None]  # A value, or the reason why there is none.
TIMEOUT_S = 60


def portable(module: str, name: str, *args: Any) -> Callable[[Any], Reply]:
    """A function that runs `name(target, *args)` of a module, and never raises.

    It is pickled by value and names none of our globals, so it also unpickles where we are not
    installed. RLlib restarts a runner in which a call raises. `args` must be plain data.
    """
    qualified = module if "." in module else f"{__package__}.{module}"

    def call(target):  # type: ignore[no-untyped-def]
        from importlib import import_module

        try:
            return getattr(import_module(qualified), name)(target, *args), None
        except Exception as error:
            if isinstance(error, ImportError) and (error.name or "").startswith("rl_tracking"):
                return None, "rl-tracking is not installed on one of the cluster's nodes"
            return None, f"{type(error).__name__}: {error}"

    return call


def call_in_runners(
    group: Any, function: Callable[[Any], Reply], remote_ids: list[int] | None = None
) -> list[Reply]:
    """Run `function(runner)` on the given remote runners, else on all of a group."""
    replies: list[Reply] = group.foreach_env_runner(
        function,
        local_env_runner=remote_ids is None,
        remote_worker_ids=remote_ids,
        timeout_seconds=TIMEOUT_S,
    )
    return replies


def cannot_attach(reason: str) -> str:
    return (
        f"Episode, agent and action metrics could not be attached to the running algorithm "
        f"({reason}). RLlib's own metrics are still reported. Install rl-tracking on every node "
        "and add them with config = rl_tracking.instrument(config)."
    )
