"""Adds the metrics callback to an algorithm that is already built.

The config stays as it is, so checkpoints know nothing of this package. Importing this module
imports neither RLlib nor torch.
"""

from concurrent.futures import Future
from typing import Any

from rl_tracking.rllib._ray_internals import call_in_trial
from rl_tracking.rllib._remote import Reply, cannot_attach, portable
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.text import error_text


def is_rllib_trial(trial: Any) -> bool:
    ancestors = getattr(trial.get_trainable_cls(), "__mro__", ())
    return any(
        cls.__name__ == "Algorithm" and cls.__module__.startswith("ray.rllib.") for cls in ancestors
    )


def attach_to_trial(trial: Any, *, metric: str | None, notices: Notices) -> None:
    """Add the callback to a starting trial. It returns at once, and acts before training."""

    def report(reply: "Future[Reply]") -> None:
        # If the actor died, Tune reports why.
        if not reply.cancelled() and reply.exception() is None:
            _warn(reply.result(), notices)

    try:
        call_in_trial(trial, portable("_callback", "attach", metric)).add_done_callback(report)
    except Exception as error:
        _warn((None, error_text(error)), notices)


def attach_to_algorithm(algo: Any, *, metric: str | None, notices: Notices) -> None:
    _warn(portable("_callback", "attach", metric, notices)(algo), notices)


def _warn(reply: Reply, notices: Notices) -> None:
    refusal, problem = reply
    if refusal or problem:
        notices.warn(cannot_attach(problem) if problem else refusal, "attach")
