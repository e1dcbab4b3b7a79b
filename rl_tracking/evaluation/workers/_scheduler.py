"""Deals episodes out to the workers, in the way that the env's habits allow."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

from rl_tracking.errors import CheckpointError
from rl_tracking.evaluation.episodes._envs import EnvChoice
from rl_tracking.evaluation.episodes._habits import STOCK_BATCH_SIZE, Habits
from rl_tracking.evaluation.workers._batch import (
    Batch,
    Failure,
    FindGameKind,
    FindHabits,
    Played,
    PlaySeeds,
    Result,
    Scouted,
)
from rl_tracking.evaluation.workers._child import ChildPool
from rl_tracking.evaluation.workers._pool import Job, Pool
from rl_tracking.evaluation.workers._resuming import Unfinished

_ATTEMPTS = 3  # The last one is alone, in a new process.
_MOST_SURVEYS = 3  # If so many players fail, it is the env.
_NEW_PROCESSES_TRIED = 2  # The first survey may have had a used one.
_LARGEST_BUNDLE, _FEWEST_BUNDLES = 16, 50
_ALONE = "alone"


@dataclass(frozen=True, eq=False)
class Stretch:
    """One player's next episodes, or one match. `batch` reads the files, so it is called late."""

    name: str  # The same in a repeat of the evaluation
    env: EnvChoice
    seeds: range
    first: int  # How many episodes came before
    batch: Callable[[], Batch]
    is_match: bool = False


@dataclass(frozen=True, eq=False)
class _Piece:
    """The part of a stretch that one worker plays at once, as the runner `index`."""

    stretch: Stretch
    index: int
    seeds: range
    first: int
    request: PlaySeeds | FindHabits | FindGameKind = PlaySeeds()  # noqa: RUF009

    def name(self, habits: Habits) -> str:
        """The same wherever it would give the same episodes."""
        way = habits.takes_seeds, habits.needs_order(self.stretch.is_match)
        return f"{self.stretch.name} {self.index} {self.seeds} {self.first} {way}"


@dataclass
class Round:
    """Stretches to play, and the result of each that has ended."""

    stretches: Sequence[Stretch]
    deadline: float = math.inf
    batch_size: int | None = None  # The user's
    shares_evenly: bool = False  # Whether batches shrink to keep every worker busy
    unfinished: Unfinished | None = None
    advance: Callable[[int], None] = lambda count: None
    results: dict[Stretch, Played | Failure] = field(default_factory=dict)
    seconds_an_episode: float | None = None  # Of one worker


class _HabitsChanged(Exception):
    """A batch has shown that the episodes were dealt out wrongly."""


class Scheduler:
    """Plays rounds on a pool, and remembers what each env is seen to do."""

    def __init__(self, pool: Pool | ChildPool) -> None:
        self.pool = pool
        self.most_busy = math.inf  # How many workers the last env allowed at once
        self._habits: dict[Hashable, Habits] = {}

    def habits_of(self, env: EnvChoice) -> Habits:
        return self._habits.get(_kind(env), Habits())

    def scout(
        self, stretch: Stretch, seconds: float, deadline: float, workers: int
    ) -> Scouted | Failure:
        """The kind of game in a stretch's env. So many `workers` come up meanwhile."""
        result = self._ask(stretch, FindGameKind(seconds), Round([stretch], deadline), workers)
        assert isinstance(result, Scouted | Failure)
        return result

    def play(self, round_: Round) -> None:
        """Fill in the results. After an OutOfTimeError, those that had ended are there."""
        by_env: dict[Hashable, list[Stretch]] = {}
        for stretch in round_.stretches:
            by_env.setdefault(_kind(stretch.env), []).append(stretch)
        for kind, stretches in by_env.items():
            workers = sum(math.ceil(len(each.seeds) / STOCK_BATCH_SIZE) for each in stretches)
            for stretch in stretches[:_MOST_SURVEYS]:
                if kind not in self._habits:
                    found = self._survey(stretch, round_, workers)
                    if isinstance(found, Failure):
                        round_.results[stretch] = found
            playable = [each for each in stretches if each not in round_.results]
            while playable:
                try:
                    self._play_stretches(playable, round_)
                    break
                except _HabitsChanged:
                    for stretch in playable:
                        round_.results.pop(stretch, None)

    def _survey(self, stretch: Stretch, round_: Round, workers: int) -> Result:
        """Find an env's habits. If a second one is unlike the first, see what new processes do."""
        found, beginnings = self._ask(stretch, FindHabits(), round_, workers), list[str]()
        while isinstance(found, Habits) and found.differs_when_remade:
            if found.beginning in beginnings:
                found = replace(found, is_alike_in_a_new_process=True)
                self._habits[_kind(stretch.env)] = found
                break
            if len(beginnings) == _NEW_PROCESSES_TRIED:
                break
            beginnings.append(found.beginning)
            self.pool.renew()
            found = self._ask(stretch, FindHabits(), round_, workers)
        return found

    def _ask(
        self, stretch: Stretch, request: FindHabits | FindGameKind, round_: Round, workers: int
    ) -> Result:
        piece = _Piece(stretch, stretch.env.runners.indices[0], stretch.seeds, 0, request)
        results: list[Result] = []
        self._play_pieces([piece], round_, lambda _, result: results.append(result), workers)
        return results[0]

    def _play_stretches(self, stretches: list[Stretch], round_: Round) -> None:
        habits, size = self.habits_of(stretches[0].env), self._piece_size(stretches, round_)
        pieces = [piece for each in stretches for piece in _pieces(each, habits, size)]
        counts, timed = Counter(piece.stretch for piece in pieces), list[Played]()
        parts: dict[Stretch, list[Played]] = {each: [] for each in stretches}

        def take(piece: _Piece, result: Result) -> None:
            stretch = piece.stretch
            if isinstance(result, Failure):
                round_.results[stretch] = result
            elif isinstance(result, Played):
                round_.advance(len(result.episodes))
                parts[stretch].append(result)
                if len(parts[stretch]) == counts[stretch]:
                    episodes = [each for part in parts[stretch] for each in part.episodes]
                    episodes.sort(key=lambda episode: episode.seed)
                    round_.results[stretch] = result._replace(episodes=episodes)

        def keep_and_take(piece: _Piece, result: Result) -> None:
            if isinstance(result, Played):
                timed.append(result)
                if round_.unfinished:
                    round_.unfinished.add(piece.name(habits), piece.stretch.batch(), result)
            take(piece, result)

        kept = self._kept(pieces, habits, round_)
        for piece, played in kept.items():
            take(piece, played)
        self._play_pieces([each for each in pieces if each not in kept], round_, keep_and_take)
        if timed := [each for each in timed if each.is_warm] or timed:
            episodes = sum(len(each.episodes) for each in timed)
            round_.seconds_an_episode = sum(each.seconds for each in timed) / episodes

    def _piece_size(self, stretches: list[Stretch], round_: Round) -> int:
        """How many episodes go together. It decides sampled actions and rounding."""
        env = stretches[0].env
        at_once = env.runners.envs if env.is_own and not self.habits_of(env).is_stock else 1
        size = round_.batch_size or at_once * math.ceil(STOCK_BATCH_SIZE / at_once)
        if round_.shares_evenly and not stretches[0].is_match:
            total = sum(len(each.seeds) for each in stretches)
            size = min(size, math.ceil(total / max(1, self.pool.workers_up)))
        return max(1, size // 2) if stretches[0].is_match else size

    def _kept(self, pieces: list[_Piece], habits: Habits, round_: Round) -> dict[_Piece, Played]:
        """The pieces that an interrupted call has played, if a few come out the same again."""
        unfinished, kept = round_.unfinished, {}
        if unfinished is None:
            return {}
        for piece in pieces:
            if played := unfinished.find(piece.name(habits), piece.stretch.batch):
                kept[piece] = played
        if kept and not unfinished.is_verified:
            samples, again = {}, dict[_Piece, Result]()
            for piece in dict.fromkeys([next(iter(kept)), next(reversed(kept))]):
                # In order, only the last episodes show whether the later days are still the same.
                is_whole = habits.needs_order(piece.stretch.is_match)
                seeds = piece.seeds if is_whole else piece.seeds[: max(2, kept[piece].slots)]
                samples[replace(piece, seeds=seeds)] = kept[piece]
            self._play_pieces(list(samples), round_, again.__setitem__)
            if not unfinished.verify([(was, again.get(new)) for new, was in samples.items()]):
                return {}
        unfinished.reused += sum(len(played.episodes) for played in kept.values())
        return kept

    def _play_pieces(
        self,
        pieces: list[_Piece],
        round_: Round,
        take: Callable[[_Piece, Result], None],
        workers: int = 0,
    ) -> None:
        """Play each piece until it ends or its stretch has failed for good."""
        if pieces:
            self.pool.require(pieces[0].stretch.env.runners.resources)
        failures = Counter[_Piece]()
        while pieces:
            kind, habits = _kind(pieces[0].stretch.env), self.habits_of(pieces[0].stretch.env)
            now = [each for each in pieces if failures[each] == _ATTEMPTS - 1]
            if now:  # An env may fail because of another, in its process or on its machine.
                self.pool.renew()
                habits = replace(habits, must_be_alone=True)
            results = self._run(now or pieces, habits, round_, workers, not failures, take)
            failed = set()
            for piece, result in results.items():
                if isinstance(result, Habits):
                    self._habits[kind] = result
                    if isinstance(piece.request, PlaySeeds):
                        self.pool.close_envs()
                        raise _HabitsChanged
                    take(piece, result)
                elif isinstance(result, Failure):
                    failures[piece] += 1
                    if not result.worth_retrying or failures[piece] == _ATTEMPTS:
                        failed.add(piece.stretch)
                        take(piece, result)
                elif now and kind in self._habits:
                    self._habits[kind] = replace(self._habits[kind], must_be_alone=True)
            pieces = [
                piece
                for piece in pieces
                if piece.stretch not in failed and isinstance(results.get(piece), Failure | None)
            ]

    def _run(
        self,
        pieces: list[_Piece],
        habits: Habits,
        round_: Round,
        workers: int,
        may_bundle: bool,
        take: Callable[[_Piece, Result], None],
    ) -> dict[_Piece, Result]:
        """Try each piece once. After a failure the rest of its stretch waits: it may be futile."""
        results: dict[_Piece, Result] = {}
        halted: set[Stretch] = set()
        if uses_up := habits.needs_a_new_process(pieces[0].stretch.is_match):
            self.pool.renew()

        def deliver(together: list[_Piece], replies: list[Result]) -> None:
            for piece, result in zip(together, replies, strict=True):
                results[piece] = result
                if isinstance(result, Played | Scouted):
                    take(piece, result)
                else:
                    halted.add(piece.stretch)
                if isinstance(result, Habits):
                    halted.update(each.stretch for each in pieces)

        def batches(own: list[_Piece]) -> Iterator[tuple[_Piece, Batch]]:
            for piece in own:
                try:
                    if piece.stretch not in halted:
                        yield piece, _batch(piece, habits, round_.batch_size)
                except CheckpointError as error:
                    deliver([piece], [Failure(str(error))])

        def jobs(own: list[_Piece]) -> Iterator[Job]:
            # Many matches are each shorter than their trip to a worker.
            is_bundled = may_bundle and own[0].stretch.is_match and not uses_up
            size = min(_LARGEST_BUNDLE, len(own) // _FEWEST_BUNDLES) if is_bundled else 1
            waiting = batches(own)
            while bundle := dict(islice(waiting, max(1, size))):
                yield Job(list(bundle.values()), partial(deliver, list(bundle)), uses_up)

        lanes: dict[Hashable, list[_Piece]] = {}
        for piece in pieces:
            lanes.setdefault(_lane(piece, habits), []).append(piece)
        self.most_busy = math.inf if None in lanes else len(lanes)
        workers = workers or int(min(self.most_busy, len(pieces)))
        self.pool.run({lane: jobs(own) for lane, own in lanes.items()}, workers, round_.deadline)
        return results


def _kind(env: EnvChoice) -> Hashable:
    """Shared by the envs that are taken to have the same habits."""
    return env.name, env.is_own, env.runners


def _lane(piece: _Piece, habits: Habits) -> Hashable:
    """An index is a port or a folder to some envs, so two workers must not have it at once."""
    if habits.must_be_alone:
        return _ALONE
    is_free = isinstance(piece.request, PlaySeeds) and not habits.reads_index
    return None if is_free and not habits.must_be_shared else piece.index


def _pieces(stretch: Stretch, habits: Habits, size: int) -> Iterator[_Piece]:
    """A stretch by runner, and then in batches unless it must be played in order."""
    indices = stretch.env.runners.indices if habits.reads_index else stretch.env.runners.indices[:1]
    in_order = habits.needs_order(stretch.is_match)
    number = stretch.first if in_order else stretch.seeds.start
    for offset in range(min(len(indices), len(stretch.seeds))):
        first, runner = divmod(number + offset, len(indices))
        seeds = stretch.seeds[offset :: len(indices)]
        step = len(seeds) if in_order else size
        for start in range(0, len(seeds), step):
            yield _Piece(stretch, indices[runner], seeds[start : start + step], first + start)


def _batch(piece: _Piece, habits: Habits, batch_size: int | None) -> Batch:
    return replace(
        piece.stretch.batch(),
        seeds=piece.seeds,
        first=piece.first,
        request=piece.request,
        habits=habits,
        index=piece.index,
        batch_size=batch_size,
    )
