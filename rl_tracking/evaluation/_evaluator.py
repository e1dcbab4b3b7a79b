"""Plays candidates on shared seeds: what is already known comes from disk, the rest from Ray."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rl_tracking import __version__
from rl_tracking._notices import logger
from rl_tracking._progress import progress_bar
from rl_tracking._secrets import masked
from rl_tracking.errors import ArgumentError, RLTrackingError
from rl_tracking.evaluation._child import ChildPool
from rl_tracking.evaluation._envs import EnvChooser
from rl_tracking.evaluation._episode import Episode, Played
from rl_tracking.evaluation._episode_cache import EpisodeCache
from rl_tracking.evaluation._files import content_hash, read_files
from rl_tracking.evaluation._fingerprint import fingerprint
from rl_tracking.evaluation._loaded_code import installed_packages
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation._pool import Job, Pool
from rl_tracking.evaluation._sources import Candidate
from rl_tracking.evaluation._worker import Batch, without_folder
from rl_tracking.flavor import checkpoint_in
from rl_tracking.policy import require_new_stack
from rl_tracking.scores import Task, merit
from rl_tracking.selection import EpisodeScores

_DOWNLOADS_AT_ONCE = 8


class Evaluator:
    """Plays candidates, which go by their position. One that fails is out, with its reason.

    In a playoff, the `pool` is the caller's, all play `options.env_config` as the whole config,
    and no episode is kept on disk.
    """

    def __init__(
        self,
        candidates: Sequence[Candidate],
        env: Any,
        options: EvaluationOptions,
        expected_episodes: int,
        pool: Pool | ChildPool | None = None,
    ) -> None:
        self.candidates, self.options = candidates, options
        self.episodes: list[list[Episode]] = [[] for _ in candidates]
        self.errors: dict[int, str] = {}
        self.envs: dict[int, str] = {}
        self.tasks: dict[int, Task] = {}
        self.on_own_task: set[int] = set()
        self._rules = options.rules
        _require_picklable(env=env, **self._rules._asdict())
        self._chooser = EnvChooser(env, inherits_config=pool is None)
        self._rules_key = fingerprint((__version__, installed_packages(), tuple(self._rules)))
        self._cache = EpisodeCache(Path(options.work_dir).expanduser().absolute())
        self._pool, self._is_playoff = pool or Pool(options.max_concurrent), pool is not None
        self._expected_episodes = expected_episodes
        self._reused = 0
        self._results: dict[tuple[int, range], Played] = {}

    def __enter__(self) -> "Evaluator":
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rl_tracking_")))
            downloads = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
            stack.callback(downloads.shutdown, cancel_futures=True)
            self._folders = [
                downloads.submit(_fetch, candidate, scratch / str(index))
                for index, candidate in enumerate(self.candidates)
            ]
            if not self._is_playoff:
                stack.callback(self._pool.close)
            bar = progress_bar("Episodes", self._expected_episodes, self.options.progress)
            self._advance = stack.enter_context(bar)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, error: Any, *_: Any) -> None:
        self._cleanup.close()
        if self._reused:
            logger.warning(
                "rl_tracking: reused %d finished episodes from %s; resume=False (--no-resume) "
                "plays them again",
                *(self._reused, self._cache.folder),
            )

    def play(
        self,
        indexes: Sequence[int],
        seeds: range,
        deadline: float = math.inf,
        batch_size: int | None = None,
    ) -> dict[int, EpisodeScores]:
        """Play seeds, and return the scores of those that did not fail. Higher is better."""
        # The batches never depend on the workers: they decide rounding and sampled actions.
        size = batch_size or self.options.batch_size
        batches = [seeds[start : start + size] for start in range(0, len(seeds), size)]
        self._results = {}
        self._batches_left = len(indexes) * len(batches)
        jobs = (job for index in indexes for job in self._jobs(index, batches))
        self._pool.run(jobs, lambda: self._batches_left, deadline)

        scores = {}
        for index in indexes:
            played = [self._results[index, batch] for batch in batches]
            if error := next((batch.error for batch in played if batch.error), None):
                self.errors[index] = masked(error)
                continue
            episodes = [episode for batch in played for episode in batch.episodes]
            self.episodes[index] += episodes
            self.envs[index], self.tasks[index] = played[0].env, Task.from_tag(played[0].task)
            if played[0].is_own_task:
                self.on_own_task.add(index)
            scores[index] = self.scores(index)[-len(episodes) :]
        return scores

    def seconds_an_episode(self) -> float | None:
        """How long a worker took for an episode, in the last call of `play`."""
        played = [batch for batch in self._results.values() if batch.episodes]
        timed = [batch for batch in played if batch.is_warm] or played
        count = sum(len(batch.episodes) for batch in timed)
        return sum(batch.seconds for batch in timed) / count if count else None

    def scores(self, index: int) -> EpisodeScores:
        """A candidate's scores so far. Higher is better."""
        values = [episode.score(self.options.metric) for episode in self.episodes[index]]
        scores: EpisodeScores = merit(np.array(values, float), self.options.mode)
        return scores

    def _jobs(self, index: int, batches: list[range]) -> Iterator[Job]:
        folder = None
        try:
            folder = self._folders[index].result()
            checkpoint = checkpoint_in(folder)
            require_new_stack(checkpoint)
            env, files = self._chooser.choose(checkpoint), read_files(folder)
        except Exception as error:
            kind = "" if isinstance(error, RLTrackingError) else f"{type(error).__name__}: "
            reason = without_folder(f"{kind}{error}", folder) if folder else f"{kind}{error}"
            for seeds in batches:
                self._record(index, seeds, Played([], error=reason))
            return

        rules = env.fingerprint, env.inherits_config, self._rules_key
        key = None if self._is_playoff else fingerprint((content_hash(files), *rules))
        known = self._cache.read(key) if key and self.options.resume else {}
        for seeds in batches:
            if index in self.errors:  # An earlier batch failed, so the rest would be wasted.
                self._record(index, seeds, Played([], error=self.errors[index]))
            elif seeds in known:
                self._reused += len(seeds)
                self._record(index, seeds, known[seeds])
            else:
                batch = Batch(files, env, seeds, self._rules, self.options.step_timeout)
                yield Job(batch, partial(self._keep, key, index, seeds))

    def _keep(self, key: str | None, index: int, seeds: range, played: Played) -> None:
        if key and not played.error:
            self._cache.add(key, played)
        self._record(index, seeds, played)

    def _record(self, index: int, seeds: range, played: Played) -> None:
        metric = self.options.metric
        for episode in played.episodes:
            if not math.isfinite(score := episode.score(metric)):
                played = Played([], error=f"The {metric} on seed {episode.seed} is {score}.")
                break
        if played.error:
            self.errors.setdefault(index, played.error)
        self._results[index, seeds] = played
        self._batches_left -= 1
        self._advance(len(seeds))


def _fetch(candidate: Candidate, scratch: Path) -> Path:
    scratch.mkdir()
    return candidate.fetch(scratch)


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
