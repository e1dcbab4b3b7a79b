"""The long-lived process that plays batches of episodes."""

import sys
import tempfile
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
from rl_tracking.evaluation._options import Rules
from rl_tracking.evaluation._watchdog import Hung, Watchdog
from rl_tracking.flavor import CODE_FOLDER, checkpoint_in
from rl_tracking.policy import load_inference


@dataclass(frozen=True)
class Batch:
    """All that a worker needs to play some seeds."""

    files: Files
    env: EnvChoice
    seeds: range
    rules: Rules
    step_timeout: float


class Worker:
    """The Ray actor that plays batches."""

    def ready(self) -> None:
        """Import what playing needs. That takes seconds, so it precedes any batch's timeout."""
        import torch

        import rl_tracking.evaluation._rollout  # noqa: F401

        torch.set_num_threads(1)

    def play(self, batch: Batch) -> Played:
        from rl_tracking.evaluation._rollout import play_episodes

        with tempfile.TemporaryDirectory(prefix="rl_tracking_") as folder, _own_code(folder):
            try:
                write_files(batch.files, Path(folder))
                checkpoint = checkpoint_in(Path(folder))
                inference = load_inference(checkpoint)
                make_env, env, task = env_factory(batch.env, checkpoint, batch.rules.env_config)
                with Watchdog(batch.step_timeout) as watchdog:
                    episodes = play_episodes(
                        inference, make_env, batch.seeds, batch.rules, watchdog.feed
                    )
            except RLTrackingError as error:
                return Played([], error=without_folder(str(error), folder))
            except Hung as error:
                return Played([], error=str(error), worth_retrying=True)
            except (Exception, SystemExit) as error:
                return Played([], error=_with_place(error), worth_retrying=True)
        return Played(episodes, env, task.to_tag())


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
