"""Calls into trials and env runners, which may run on nodes that lack this package.

The first such call adds the metrics callback to a built algorithm. Its config stays as it is, so
checkpoints know nothing of this package. This imports neither RLlib nor torch.
"""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from rl_tracking.rllib._ray_internals import call_in_trial
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.text import error_text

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


def is_rllib_trial(trial: Any) -> bool:
    ancestors = getattr(trial.get_trainable_cls(), "__mro__", ())
    return any(
        cls.__name__ == "Algorithm" and cls.__module__.startswith("ray.rllib.") for cls in ancestors
    )


def attach_to_trial(
    trial: Any, *, metric: str | None, notices: Notices, alarm: Any = None, options: Any = None
) -> None:
    """Add the callback to a starting trial. It returns at once, and acts before training.

    `alarm` is a portable function, which a runner calls with the clues to its trouble.
    """

    def report(reply: "Future[Reply]") -> None:
        # If the actor died, Tune reports why.
        if not reply.cancelled() and reply.exception() is None:
            warn_unless_attached(reply.result(), notices)

    try:
        attach = portable("_callback", "attach", metric, alarm, None, options)
        call_in_trial(trial, attach).add_done_callback(report)
    except Exception as error:  # It rests on private names of Tune.
        warn_unless_attached((None, error_text(error)), notices)


def attach_to_algorithm(
    algo: Any, *, metric: str | None, notices: Notices, alarm: Any = None, options: Any = None
) -> None:
    attach = portable("_callback", "attach", metric, alarm, notices, options)
    warn_unless_attached(attach(algo), notices)


def warn_unless_attached(reply: Reply, notices: Notices) -> None:
    refusal, problem = reply
    if problem:
        notices.warn(
            f"Episode, agent and action metrics could not be attached to the running algorithm "
            f"({problem}). RLlib's own metrics are still reported. Install rl-tracking on every "
            "node and add them with config = rl_tracking.instrument(config).",
            "attach",
        )
    elif refusal:
        notices.warn(refusal, "attach")
