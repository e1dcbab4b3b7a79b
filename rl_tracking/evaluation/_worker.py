"""The long-lived process that plays batches of episodes."""

import math
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_tracking.errors import RLTrackingError
from rl_tracking.evaluation._envs import EnvChoice, env_factory
from rl_tracking.evaluation._episode import Played
from rl_tracking.evaluation._files import Files, write_files
from rl_tracking.evaluation._loaded_code import loaded_code
from rl_tracking.evaluation._options import Rules
from rl_tracking.evaluation._watchdog import Hung, Watchdog
from rl_tracking.flavor import CODE_FOLDER, checkpoint_in
from rl_tracking.policy import load_inference

# With a fixed hash seed, sets of agent ids have one order, and so sampled actions have too.
WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}


@dataclass(frozen=True)
class Batch:
    """All that a worker needs to play some seeds."""

    files: Files
    env: EnvChoice
    seeds: range
    rules: Rules
    step_timeout: float


class Worker:
    """The Ray actor, or the child process, that plays batches."""

    _is_warm = False

    def ready(self) -> None:
        """Import what playing needs. That takes seconds, so it precedes any batch's timeout."""
        import torch

        import rl_tracking.evaluation._rollout  # noqa: F401

        torch.set_num_threads(1)

    def play(self, batch: Batch, time_limit: float = math.inf) -> Played:
        """Play a batch. After `time_limit` seconds nobody waits for it, and it is given up."""
        from rl_tracking.evaluation._rollout import play_episodes

        def on_step(_: object) -> None:
            watchdog.feed()
            if time.monotonic() - began > time_limit:
                raise RLTrackingError("The time was up.")

        began = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="rl_tracking_") as folder, _own_code(folder):
            try:
                write_files(batch.files, Path(folder))
                checkpoint = checkpoint_in(Path(folder))
                inference = load_inference(checkpoint)
                make_env, env, task, is_own = env_factory(
                    batch.env, checkpoint, batch.rules.env_config
                )
                with Watchdog(batch.step_timeout) as watchdog:
                    episodes = play_episodes(inference, make_env, batch.seeds, batch.rules, on_step)
            except RLTrackingError as error:
                return Played([], error=without_folder(str(error), folder))
            except Hung as error:
                return Played([], error=str(error), worth_retrying=time_limit == math.inf)
            except (Exception, SystemExit) as error:
                return Played([], error=_with_place(error), worth_retrying=True)
        was_warm, self._is_warm = self._is_warm, True
        code, seconds = loaded_code(folder), time.monotonic() - began
        return Played(
            episodes, env, task.to_tag(), is_own, code=code, seconds=seconds, is_warm=was_warm
        )


@contextmanager
def _own_code(folder: str) -> Iterator[None]:
    """Make a model's code importable for one batch. The next may have the same module names."""
    code, known = str(Path(folder, CODE_FOLDER)), set(sys.modules)
    sys.path.insert(0, code)
    try:
        yield
    finally:
        sys.path.remove(code)
        sys.path_importer_cache.pop(code, None)
        for name in sys.modules.keys() - known:
            if str(getattr(sys.modules[name], "__file__", "")).startswith(code):
                del sys.modules[name]


def without_folder(message: str, folder: Any) -> str:
    """A message without a scratch folder's name, which differs from run to run."""
    return message.replace(f"{folder}/", "").replace(str(folder), "this folder")


def _with_place(error: BaseException) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({place.filename}:{place.lineno})"
