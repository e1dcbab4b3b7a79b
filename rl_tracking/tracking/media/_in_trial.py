"""What runs in a trial's own process, whatever its trainable."""

import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_tracking.rllib import after_results_and_stop, worker_logs
from rl_tracking.tracking.media import _mailbox as mailbox
from rl_tracking.tracking.media._load import LoadSampler
from rl_tracking.tracking.media._logging import open_loops, tell_the_user


@dataclass
class TrialProcess:
    """The actor process that a trial ran in, from one start until it stopped or paused."""

    node: str
    group: str
    actor: str
    logs: dict[str, tuple[str, int]]  # For "stdout" and "stderr", Ray's file and where it begins
    log_ends: dict[str, int] | None = None  # Once the actor has gone on to another trial


class _Watch:
    """Looks at the process after each result, and as the trial stops."""

    def __init__(self) -> None:
        self.is_installed = False
        self.sampler: LoadSampler | None = None
        self.is_first_result = True

    def __call__(self) -> None:
        with suppress(Exception):
            if self.sampler and self.is_first_result:  # A trial may end within a second.
                self.is_first_result = False
                self.sampler.sample()
            if _has_a_run_of_its_own() and not open_loops:
                tell_the_user(
                    "A trial has opened an MLflow run of its own, as mlflow.log_figure() and "
                    "similar calls do. What they log is not on the trial's run. Use "
                    "rl_tracking.log_artifact(name, value) for files, and report metrics in the "
                    "result.",
                    "stray run",
                )


_watch = _Watch()


def _has_a_run_of_its_own() -> bool:
    # `mlflow.active_run` sees only its own thread, and a function trains on another.
    stack = getattr(sys.modules.get("mlflow.tracking.fluent"), "_active_run_stack", None)
    return stack is not None and any(stack.get_all_thread_values().values())


def watch_trial(trainable: Any, samples_load: bool) -> TrialProcess:
    """Begin to watch a starting trial, and tell the driver where it is."""
    if not _watch.is_installed:
        after_results_and_stop(_watch)
    is_reused, _watch.is_installed = _watch.is_installed, True
    if _watch.sampler:
        _watch.sampler.stop()
    _watch.sampler = LoadSampler(mailbox.post) if samples_load else None
    _watch.is_first_result = True
    logs = {
        stream: (path, Path(path).stat().st_size if is_reused else 0)
        for stream, path in worker_logs().items()
        if Path(path).is_file()
    }
    node = sys.modules["ray"].get_runtime_context().get_node_id()
    return TrialProcess(node, *mailbox.own_address(), logs)
