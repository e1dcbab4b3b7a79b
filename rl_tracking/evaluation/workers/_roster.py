"""The candidates of one evaluation: their files, their envs and their workers."""

import json
import math
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from rl_tracking.errors import ArgumentError, CheckpointError, RLTrackingError
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation._sources import Candidate
from rl_tracking.evaluation.episodes._envs import EnvChoice, EnvChooser, name_of
from rl_tracking.evaluation.episodes._episode import Rules
from rl_tracking.evaluation.workers._batch import Batch
from rl_tracking.evaluation.workers._files import Parcel, parcel_of, without_folder
from rl_tracking.evaluation.workers._pool import Pool
from rl_tracking.evaluation.workers._resuming import Unfinished
from rl_tracking.evaluation.workers._scheduler import Round, Scheduler, Stretch
from rl_tracking.flavor import checkpoint_in, code_in, require_permission, with_secrets
from rl_tracking.policy import require_new_stack
from rl_tracking.results import PlainConfig
from rl_tracking.utils.notices import logger
from rl_tracking.utils.progress import progress_bar
from rl_tracking.utils.text import digest, error_text

_DOWNLOADS_AT_ONCE = 8
_MOST_BYTES_KEPT = 300e6
T = TypeVar("T")
AnyRoster = TypeVar("AnyRoster", bound="Roster")


class Roster:
    """Candidates, which go by their position. One that fails is out, with its reason.

    Episode n of each has the seed `seed + n`. With a `host`, all play that candidate's env. A
    caller that has a `scheduler` owns the checkpoints, and gets no episodes kept on disk.
    """

    def __init__(
        self,
        candidates: Sequence[Candidate],
        env: Any,
        options: EvaluationOptions,
        *,
        seed: int = 0,
        expected_episodes: int = 0,
        host: int | None = None,
        scheduler: Scheduler | None = None,
        of_training: bool = False,
    ) -> None:
        self.candidates, self.options, self.seed, self.host = candidates, options, seed, host
        self.named_env = env
        self.errors: dict[int, str] = {}
        self.seconds_an_episode: float | None = None  # Of one worker, in the last round
        self._has_own_workers = scheduler is None
        if scheduler is None:
            require_permission()
            workers = options.max_concurrent
            scheduler = Scheduler(Pool(workers, may_queue=workers is not None))
        self.scheduler = scheduler
        function = options.opponent if callable(options.opponent) else None
        _require_picklable(env=env, opponent=function, **options.rules._asdict())
        self._chooser = EnvChooser(
            env, options.env_config, options.secrets, of_training=of_training
        )
        self.secrets = self._chooser.secrets  # Of the envs, whose errors may quote them
        self._expected_episodes = expected_episodes
        self._envs: dict[int, EnvChoice] = {}
        self._parcels: dict[tuple[int, Any], Parcel] = {}  # The latest last

    def __enter__(self: AnyRoster) -> AnyRoster:
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rl_tracking_")))
            downloads = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
            stack.callback(downloads.shutdown, cancel_futures=True)
            self._folders = [
                downloads.submit(self._fetch, candidate, scratch / str(index))
                for index, candidate in enumerate(self.candidates)
            ]
            if self._has_own_workers:
                stack.callback(self.scheduler.pool.close)
            bar = progress_bar("Episodes", self._expected_episodes, self.options.progress)
            self._advance = stack.enter_context(bar)
            self._cleanup = stack.pop_all()
        return self

    def _fetch(self, candidate: Candidate, scratch: Path) -> Path:
        scratch.mkdir()
        folder, secrets = with_secrets(candidate.fetch(scratch), scratch, self.options.env_config)
        self.secrets.update(secrets)
        return folder

    def __exit__(self, error: Any, *_: Any) -> None:
        self._cleanup.close()
        if unfinished := vars(self).get("_unfinished"):
            if error is None:
                unfinished.remove()
            if unfinished.reused:
                logger.warning(
                    "rl_tracking: reused %d episodes of an interrupted evaluation, after a few had "
                    "come out the same again; resume=False (--no-resume) plays them all",
                    unfinished.reused,
                )

    @cached_property
    def _unfinished(self) -> Unfinished | None:
        if not self._has_own_workers:
            return None
        options = self.options
        call = {
            "candidates": [candidate.label for candidate in self.candidates],
            "env": self.named_env and name_of(self.named_env),
            "rules": options.rules._asdict(),
            "batch_size": options.batch_size,
        }
        name = digest(json.dumps(PlainConfig(call, in_full=True).data), 24)
        folder = Path(options.work_dir).expanduser().absolute()
        return Unfinished(folder / f"{name}.unfinished", resume=options.resume)

    def read(self, index: int, function: Callable[[Path, Path], T]) -> T:
        """`function(folder, checkpoint)` of a candidate. Any error becomes a CheckpointError."""
        folder = None
        try:
            folder = self._folders[index].result()
            require_new_stack(checkpoint := checkpoint_in(folder))
            if checkpoint != folder:  # A playoff's own checkpoints are this program's work.
                require_permission()
            return function(folder, checkpoint)
        except Exception as error:
            reason = error_text(error, plain=RLTrackingError)
            raise CheckpointError(without_folder(reason, folder) if folder else reason) from error

    def env_of(self, index: int) -> EnvChoice:
        """A candidate's own env, or the one that was named for all."""
        if index not in self._envs:
            self._envs[index] = self.read(
                index, lambda folder, path: self._chooser.choose(path, code_in(folder))
            )
        return self._envs[index]

    def parcel(
        self, index: int, modules: Callable[[Path], set[str] | None] | None = None
    ) -> Parcel:
        """A candidate's files. `modules(checkpoint)` may name the only ones that are needed."""
        key = index, modules
        if (parcel := self._parcels.pop(key, None)) is None:
            parcel = self.read(
                index, lambda folder, path: parcel_of(folder, modules(path) if modules else None)
            )
            while sum(each.size for each in self._parcels.values()) > _MOST_BYTES_KEPT:
                del self._parcels[next(iter(self._parcels))]
        self._parcels[key] = parcel
        return parcel

    def batch(self, parcel: Parcel, host: int, rules: Rules, **terms: Any) -> Batch:
        """A batch on the env of the candidate `host`, which the scheduler gives its seeds."""
        venue, timeout = self.parcel(host).config_only, self.options.step_timeout
        env = self.env_of(host)
        return Batch(parcel, venue, env, rules, timeout, range(0), env_seed=self.seed, **terms)

    def round(self, stretches: Sequence[Stretch], deadline: float = math.inf) -> Round:
        return Round(
            stretches,
            deadline,
            batch_size=self.options.batch_size,
            shares_evenly=deadline < math.inf,
            unfinished=self._unfinished,
            advance=self._advance,
        )


def _require_picklable(**values: Any) -> None:
    from ray import cloudpickle

    for name, value in values.items():
        try:
            cloudpickle.dumps(value)
        except Exception as error:
            raise ArgumentError(
                f"{name} cannot be sent to the workers ({error}). Open files, locks and "
                "connections inside the env or the function, not outside it."
            ) from error
