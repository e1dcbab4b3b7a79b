"""The one way to play: candidates, their files and envs, and the workers that they play on."""

import json
import math
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

from rl_tracking.errors import ArgumentError, CheckpointError, NotFoundError, RLTrackingError
from rl_tracking.evaluation._options import EvaluationOptions
from rl_tracking.evaluation._sources import Candidate, Fetched, Finder
from rl_tracking.evaluation.episodes._env_choice import EnvChoice, EnvChooser, name_of
from rl_tracking.evaluation.episodes._episode import (
    Episode,
    GameKind,
    Participants,
    PlayedEnv,
    are_competitive,
    modules_in,
    scores_of,
)
from rl_tracking.evaluation.episodes._rules import Rule
from rl_tracking.evaluation.workers._batch import (
    Batch,
    BorrowedOpponents,
    CheckpointFiles,
    CheckpointOpponent,
    Failure,
    Habits,
    Opponent,
    Played,
    files_to_play,
    without_folder,
)
from rl_tracking.evaluation.workers._processes import new_pool
from rl_tracking.evaluation.workers._scheduler import Assignment, Round, Scheduler, Unfinished
from rl_tracking.evaluation.workers._timing import Stopwatch
from rl_tracking.flavor import checkpoint_in, code_in, require_permission, with_secrets
from rl_tracking.policy import MODULES, read_settings, read_spaces_only, require_new_stack
from rl_tracking.results import AGENTS, CUSTOM, RATES, RETURN, Metric, PlainConfig
from rl_tracking.scores import Limit, merit
from rl_tracking.selection import EpisodeScores
from rl_tracking.utils.notices import warn
from rl_tracking.utils.progress import progress_bar
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import digest, error_text

_DOWNLOADS_AT_ONCE = 8
_MOST_BYTES_KEPT = 300e6
_RANDOM_PLAY_S = 10
_MOST_HOSTS_TRIED = 3  # If so many fail, it is the env.
# The options that decide an episode, besides its checkpoint, env and seed
_DECISIVE = (
    "env_config",
    "deterministic",
    "episode_metrics",
    "max_episode_steps",
    "module",
    "opening_moves",
)
T = TypeVar("T")


class Evaluator:
    """Plays candidates, which go by their position. One that fails is out, with its reason.

    Episode n of each has the seed `seed + n`. With a `host`, all play that candidate's env. A
    `scheduler` that is passed in outlives it. If it is `resumable`, episodes are kept on disk.
    Each seed is played in every scenario. Some candidates may have `rules` that act for them.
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
        resumable: bool = True,
        of_training: bool = False,
        rules: Mapping[int, Rule] | None = None,
    ) -> None:
        if not all(candidate.is_own_work for candidate in candidates):
            require_permission()
        self.candidates, self.options, self.seed, self.host = candidates, options, seed, host
        self.named_env = env
        self.errors: dict[int, str] = {}
        self.episodes: list[list[Episode]] = [[] for _ in candidates]  # By seed, then by scenario
        self.info_names: set[str] = set()  # That any episode had, if a metric is read from infos
        self._rules, self._configs = rules or {}, options.env_configs
        self.scenarios = list(self._configs)
        self.places: dict[int, PlayedEnv] = {}
        self.participants: dict[int, Participants] = {}
        self.slots = 0  # The most envs that played side by side

        self._sent_options = options.for_a_worker()
        decisive = {name: getattr(self._sent_options, name) for name in _DECISIVE}
        function = options.opponent if callable(options.opponent) else None
        decisive["scenarios"] = options.scenarios
        require_picklable(env=env, opponent=function, **decisive)
        self._chooser = EnvChooser(env, options.secrets, of_training=of_training)
        self.secrets = self._chooser.secrets  # Of the envs, whose errors may quote them
        self._expected_episodes = expected_episodes
        self._envs: dict[tuple[int, str], EnvChoice] = {}
        self._files: dict[tuple[int, Any], CheckpointFiles] = {}  # The latest last
        self._unfinished = self._open_unfinished(decisive) if resumable else None
        self._cleanup = ExitStack()
        if scheduler is None:
            most = options.max_concurrent
            scheduler = Scheduler(new_pool(most, Stopwatch(), may_queue=most is not None))
            self._cleanup.callback(scheduler.pool.close)
        self.scheduler: Scheduler = scheduler

    def _open_unfinished(self, decisive: dict[str, Any]) -> Unfinished:
        call = {
            "candidates": [candidate.label for candidate in self.candidates],
            "env": self.named_env and name_of(self.named_env),
            "rules": decisive,
            "batch_size": self.options.batch_size,
        }
        name = digest(json.dumps(PlainConfig(call, in_full=True).data), 24)
        folder = Path(self.options.work_dir).expanduser().absolute()
        return Unfinished(folder / f"{name}.unfinished", resume=self.options.resume)

    def __enter__(self) -> "Evaluator":
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rl_tracking_")))
            downloads = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
            stack.callback(downloads.shutdown, cancel_futures=True)
            self._folders = [
                downloads.submit(self._fetch, candidate, scratch / str(index))
                for index, candidate in enumerate(self.candidates)
            ]
            bar = progress_bar("Episodes", self._expected_episodes, self.options.progress)
            self._advance = stack.enter_context(bar)
            self._cleanup.push(stack.pop_all())
        return self

    def _fetch(self, candidate: Candidate, scratch: Path) -> Path:
        scratch.mkdir()
        folder, secrets = with_secrets(candidate.fetch(scratch), scratch, self.options.env_config)
        self.secrets.update(secrets)
        return folder

    def __exit__(self, error: Any, *_: Any) -> None:
        self._cleanup.close()
        if self._unfinished and error is None:
            self._unfinished.remove()
        if self._unfinished and self._unfinished.reused:
            warn(
                f"reused {self._unfinished.reused} episodes of an interrupted evaluation, after a "
                "few had come out the same again; resume=False (--no-resume) plays them all"
            )

    def read(self, index: int, function: Callable[[Path, Path], T]) -> T:
        """`function(folder, checkpoint)` of a candidate. Any error becomes a CheckpointError."""
        folder = None
        try:
            folder = self._folders[index].result()
            checkpoint = checkpoint_in(folder)
            require_new_stack(checkpoint)
            if checkpoint != folder:  # A model, which may be anybody's
                require_permission()
            return function(folder, checkpoint)
        except Exception as error:
            reason = error_text(error, plain=RLTrackingError)
            raise CheckpointError(without_folder(reason, folder) if folder else reason) from error

    def config_of(self, index: int) -> Mapping[str, Any]:
        """A candidate's config, read without running its code."""
        return self.read(index, lambda _, path: read_settings(path, read_spaces_only))

    def host_of(self, index: int) -> int:
        return index if self.host is None else self.host

    def env_of(self, index: int, scenario: str = "") -> EnvChoice:
        """A candidate's own env, or the one that was named for all; by default in any scenario."""
        scenario = scenario or self.scenarios[0]
        if (index, scenario) not in self._envs:
            choose = partial(self._chooser.choose, env_config=self._configs[scenario])
            env = self.read(index, lambda folder, path: choose(path, code_in(folder)))
            self._envs[index, scenario] = replace(env, scenario=scenario)
        return self._envs[index, scenario]

    def files(
        self, index: int, modules: Callable[[Path], set[str] | None] | None = None
    ) -> CheckpointFiles:
        """A candidate's files. `modules(checkpoint)` may name the only ones that are needed."""
        key = index, modules
        files = self._files.pop(key, None)
        if files is None:
            files = self.read(
                index,
                lambda folder, path: files_to_play(folder, modules(path) if modules else None),
            )
            while sum(each.size for each in self._files.values()) > _MOST_BYTES_KEPT:
                del self._files[next(iter(self._files))]
        self._files[key] = files
        return files

    def batch(self, player: CheckpointFiles, index: int, scenario: str = "") -> Batch:
        """A batch on the env that the candidate `index` plays. The scheduler gives it seeds."""
        host = self.host_of(index)
        env_files, env = self.files(host).config_only, self.env_of(host, scenario)
        options = replace(self._sent_options, env_config=self._configs[env.scenario])
        return Batch(player, env_files, env, options, env_seed=self.seed)

    def put_out(self, index: int, reason: object) -> None:
        self.errors[index] = masked(str(reason), self.secrets)

    def run(self, assignments: Sequence[Assignment], deadline: float) -> None:
        """Give each its result. After an OutOfTimeError, those that had ended have theirs."""
        round_ = Round(deadline, self.options.batch_size, self._unfinished, self._advance)
        self.scheduler.play(assignments, round_)

    def find_game_kind(
        self, index: int, deadline: float = math.inf, seconds: float = _RANDOM_PLAY_S
    ) -> GameKind | None:
        """The kind of game that a candidate plays. One that cannot play is out."""
        try:
            batch = self.batch(self.files(index), index)
        except CheckpointError as error:
            self.put_out(index, error)
            return None
        assignment = Assignment("", batch.env, range(0), 0, lambda: batch)
        result = self.scheduler.find_game_kind(assignment, seconds, deadline, len(self.candidates))
        if isinstance(result, Failure):
            self.put_out(index, result.error)
            return None
        return result

    def find_host(
        self, order: Sequence[int], deadline: float = math.inf, seconds: float = _RANDOM_PLAY_S
    ) -> tuple[int, GameKind]:
        """The first of some candidates that can play, and its kind of game."""
        for index in order[:_MOST_HOSTS_TRIED]:
            kind = self.find_game_kind(index, deadline, seconds)
            if kind:
                return index, kind
        first = order[0]
        raise CheckpointError(
            f"{self.candidates[first].label} could not play. {self.errors[first]}"
        )

    @cached_property
    def opponent(self) -> Opponent | None:
        """Whom all candidates meet. It may be set, before the first episode."""
        given = self.options.opponent
        if given is None:
            return None
        if callable(given):
            return Rule(getattr(given, "__name__", type(given).__name__), given)
        if given == "random":  # Also where a module has that name: RLlib's own ignores masks.
            return Rule(given)
        known: set[str] = set()
        if isinstance(given, str):
            for index in reversed(range(len(self.candidates))):
                with suppress(CheckpointError):
                    known |= self.read(index, lambda _, checkpoint: _module_ids(checkpoint))
                    if given in known:  # The last that has it, since each has its own weights.
                        name = f"{given} of {self.candidates[index].label}"
                        return CheckpointOpponent(name, self.files(index), given)
        return _named_checkpoint(self.options, known)

    def play(
        self, indexes: Sequence[int], numbers: range, deadline: float = math.inf
    ) -> dict[int, EpisodeScores]:
        """Play these episodes, and return the scores of all that did not fail. Higher is better."""
        seeds = range(self.seed + numbers.start, self.seed + numbers.stop)
        assignments: dict[int, list[Assignment]] = {}
        for index in indexes:
            try:
                assignments[index] = [self._assign(index, each, seeds) for each in self.scenarios]
            except CheckpointError as error:
                self.put_out(index, error)
        try:
            self.run([each for own in assignments.values() for each in own], deadline)
        finally:
            for index, own in assignments.items():
                for each in reversed(own):
                    if reason := self._why_it_failed(each.result):
                        where = (
                            f"In the scenario {each.env.scenario}: " if each.env.scenario else ""
                        )
                        self.put_out(index, where + reason)
        scores = {}
        for index, own in assignments.items():
            played = {e.env.scenario: e.result for e in own if isinstance(e.result, Played)}
            if index not in self.errors and len(played) == len(own):
                self._keep(index, played)
                scores[index] = self.scores(index, last=len(seeds))
        return scores

    def _assign(self, index: int, scenario: str, seeds: range) -> Assignment:
        def batch() -> Batch:
            own = self.batch(self.files(index), index, scenario)
            rule, are_kept = self._rules.get(index), self.host is not None
            return replace(own, opponent=self.opponent, rule=rule, keeps_players=are_kept)

        name = f"{index} {self.opponent.name if self.opponent else ''}{scenario}"
        env = self.env_of(self.host_of(index), scenario)
        return Assignment(name, env, seeds, seeds.start - self.seed, batch)

    def _keep(self, index: int, played: Mapping[str, Played]) -> None:
        for on_a_seed in zip(*(each.episodes for each in played.values()), strict=True):
            for scenario, episode in zip(played, on_a_seed, strict=True):
                self.info_names.update(episode.infos)
                self.episodes[index].append(episode._replace(scenario=scenario, infos=()))
        first = played[self.scenarios[0]]
        self.places[index], self.participants[index] = first.place, first.participants
        if self.options.scenarios:
            places = {scenario: each.place for scenario, each in played.items()}
            self.places[index] = PlayedEnv.of_scenarios(places, self.options.aggregate)
        self.slots = max(self.slots, first.slots)

    def _why_it_failed(self, result: Played | Failure | None) -> str | None:
        if not isinstance(result, Played):
            return result.error if result else None
        metric = self.options.metric or Metric.asked_for(result.participants.metric)
        for episode in result.episodes:
            score = episode.score(metric)
            if not math.isfinite(score):
                return f"The {metric} on seed {episode.seed} is {score}.{_hint(metric, episode)}"
        return None

    @property
    def is_paired(self) -> bool:
        """Whether all candidates had the same luck."""
        pairs = product(self.places, self.scenarios)
        return all(self.habits_of(*pair).is_paired for pair in pairs)

    def habits_of(self, index: int, scenario: str = "") -> Habits:
        """What the env that a candidate plays has been seen to do."""
        return self.scheduler.habits_of(self.env_of(self.host_of(index), scenario))

    def metric_of(self, index: int) -> Metric:
        return self.options.metric or Metric.asked_for(self.participants[index].metric)

    @property
    def metric(self) -> str:
        """What ranks the candidates, in words. Each may have its own name for its learner."""
        names = dict.fromkeys(str(self.metric_of(index)) for index in sorted(self.participants))
        return " or ".join(names) or str(self.options.metric or RETURN)

    def latest(self, index: int, last: int = 0) -> list[Episode]:
        """A candidate's episodes on its `last` seeds, or on all."""
        return self.episodes[index][-last * len(self.scenarios) :]

    def seeds(self, index: int) -> list[int]:
        return [episode.seed for episode in self.episodes[index][:: len(self.scenarios)]]

    def table(self, index: int, metric: Metric, last: int = 0) -> EpisodeScores:
        """A metric, with a row for each of a candidate's seeds and a column for each scenario."""
        return scores_of(self.latest(index, last), metric).reshape(-1, len(self.scenarios))

    def values(self, index: int, last: int = 0) -> EpisodeScores:
        """What ranks a candidate, for each seed. Where the worst scenario does, it is a table."""
        table = self.table(index, self.metric_of(index), last)
        is_by_worst = self.options.aggregate == "worst" and len(self.scenarios) > 1
        return table if is_by_worst else table.mean(axis=1)

    def scores(self, index: int, last: int = 0) -> EpisodeScores:
        """The same, turned so that higher is better."""
        scores: EpisodeScores = merit(self.values(index, last), self.options.mode)
        return scores

    def limited(self, index: int, limit: Limit) -> EpisodeScores:
        """The `table` of a limit's metric."""
        return self.table(index, self.options.metric_under(limit))

    def aside(
        self,
        beside: int,
        players: Sequence[Candidate | Rule | None],
        options: EvaluationOptions,
        expected_episodes: int = 0,
    ) -> "Evaluator":
        """One for other players, on the env, the seeds and the opponents of a candidate.

        None stands for that candidate, and a rule acts in its place. Use it while this one is open.
        """
        own, host = (
            Fetched(self.candidates[index].label, self.read(index, lambda folder, _: folder))
            for index in (beside, self.host_of(beside))
        )
        other = Evaluator(
            [*(each if isinstance(each, Candidate) else own for each in players), host],
            self.named_env,
            replace(options, opening_moves=self.participants[beside].opening_moves),
            seed=self.seed,
            expected_episodes=expected_episodes,
            host=len(players),
            scheduler=self.scheduler,
            resumable=False,
            rules={at: each for at, each in enumerate(players) if isinstance(each, Rule)},
        )
        other.opponent, other.info_names = self.opponent, self.info_names
        other.secrets.update(self.secrets)
        if self.opponent is None and any(players) and self.opponents_of(beside):
            subject = self.options.metric if self.participants[beside].metric == RETURN else None
            name = f"the opponents of {own.label}"
            other.opponent = BorrowedOpponents(name, self.files(beside), subject)
        return other

    def opponents_of(self, index: int) -> str:
        """Whom a candidate met. The text is the same only if their weights and seats are too."""
        if self.opponent:
            return self.opponent.name
        participants, metric = self.participants[index], self.metric_of(index)
        own = set(participants.trained)
        if metric.part and are_competitive(self.episodes[index]):  # Its other modules oppose it.
            if metric.namespace != AGENTS:
                own = set(modules_in(metric.part))
            elif len(participants.modules) == 1:
                own = set()
            else:
                own = {episode.modules.get(metric.part, "") for episode in self.episodes[index]}
        others = {name: mark for name, mark in participants.modules.items() if name not in own}
        return f"{', '.join(others)} ({digest(repr(others))})" if others else ""


def _hint(metric: Metric, episode: Episode) -> str:
    if metric.part:
        return (
            f" Its agents and modules were: {episode.seats or 'one agent'}. Name one that plays in "
            "every episode, or fix the seats with module={AGENT: MODULE}."
        )
    if metric.name in RATES and metric.namespace != CUSTOM:
        return f" It needs an opponent=; without one, name a module: 'modules/ID/{metric}'."
    return ""


def _module_ids(checkpoint: Path) -> set[str]:
    return {entry.name for entry in (checkpoint / MODULES).iterdir() if entry.is_dir()}


def _named_checkpoint(options: EvaluationOptions, modules: set[str]) -> Opponent:
    """The opponent, if it is none of the candidates' `modules`."""
    given = options.opponent
    try:
        found = Finder(options.tracking_uri, options.registry_uri).find(given)
    except (NotFoundError, ArgumentError) as error:
        is_path = isinstance(given, str | os.PathLike) and {"/", os.sep} & set(os.fspath(given))
        listed = f" ({', '.join(sorted(modules))})" if modules else ""
        cause = f" {error}" if is_path else ""
        raise ArgumentError(
            f"opponent={masked(repr(given))} is not valid: give 'random', a module id{listed}, a "
            f"checkpoint's path, a model URI, or func(observation) -> action.{cause}"
        ) from None
    if len(found) > 1:
        raise ArgumentError(
            f"opponent={masked(repr(given))} names {len(found)} checkpoints. Name one, such as "
            f"{found[-1].label!r}, or let them all play each other with rate_checkpoints."
        )
    require_permission()
    with tempfile.TemporaryDirectory(prefix="rl_tracking_") as scratch:
        folder = found[0].fetch(Path(scratch))
        checkpoint = checkpoint_in(folder)
        require_new_stack(checkpoint)
        # It plays as the checkpoints do, if it has their module.
        has_it = isinstance(options.module, str) and options.module in _module_ids(checkpoint)
        return CheckpointOpponent(
            found[0].label, files_to_play(folder), options.module if has_it else None
        )


def require_picklable(**values: Any) -> None:
    from ray import cloudpickle

    for name, value in values.items():
        try:
            cloudpickle.dumps(value)
        except Exception as error:
            raise ArgumentError(
                f"{name} cannot be sent to the workers ({error}). Open files, locks and "
                "connections inside the env or the function, not outside it."
            ) from error
