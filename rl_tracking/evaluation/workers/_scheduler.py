"""Deals episodes out to the workers as the env's habits allow, and keeps them for resuming.

If a batch shows a new habit, the round is dealt out again. No fingerprint can see a data file or a
simulator, so nothing is cached across evaluations, and kept episodes are proved by playing a few.
"""

import json
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean

from rl_tracking.errors import CheckpointError
from rl_tracking.evaluation.episodes._env_choice import EnvChoice
from rl_tracking.evaluation.episodes._episode import Episode, GameKind, Participants, PlayedEnv
from rl_tracking.evaluation.workers._batch import (
    STOCK_BATCH_SIZE,
    Batch,
    Failure,
    FindGameKind,
    FindHabits,
    Habits,
    Played,
    PlaySeeds,
    Result,
    files_of,
)
from rl_tracking.evaluation.workers._pool import Job, Pool
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.text import digest

_ATTEMPTS = 3  # The last one is alone, in a new process.
_MOST_SURVEYS = 3  # If so many players fail, it is the env.
_NEW_PROCESSES_TRIED = 2  # The first survey may have had a used one.
_LARGEST_BUNDLE, _FEWEST_BUNDLES = 16, 50
_ALONE = "alone"


class Unfinished:
    """The episodes of an evaluation that has not ended, on disk: a line for each batch."""

    def __init__(self, file: Path, *, resume: bool) -> None:
        self.file, self.reused = file, 0
        self.verified: set[Hashable] = set()  # The kinds of env whose episodes came out the same
        self._notices = Notices()
        self._kept: dict[str, tuple[str, Played]] = {}
        if not resume:
            self.remove()
        with suppress(OSError):
            for line in file.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # Torn by a kill, so it is played again
                    name, files, episodes, place, participants, slots = json.loads(line)
                    episodes = [Episode(*fields) for fields in episodes]
                    self._kept[name] = (
                        files,
                        Played(episodes, PlayedEnv(*place), Participants(*participants), slots),
                    )

    def find(self, name: str, batch: Callable[[], Batch]) -> Played | None:
        """What was played under this name, if the checkpoints are still the same."""
        kept = self._kept.get(digest(name, 24))
        if kept is None:
            return None
        try:
            return kept[1] if kept[0] == _hash_of(batch()) else None
        except CheckpointError:
            return None

    def verify(self, samples: Sequence[tuple[Played, Result | None]]) -> bool:
        """Whether some batches began the same when they were played again. If not, all go."""
        are_the_same = all(
            isinstance(again, Played)
            and json.dumps(again.episodes) == json.dumps(kept.episodes[: len(again.episodes)])
            for kept, again in samples
        )
        if not are_the_same:
            self._kept = {}
            self.remove()
        return are_the_same

    def add(self, name: str, batch: Batch, played: Played) -> None:
        facts = played.episodes, played.place, played.participants, played.slots
        line = json.dumps([digest(name, 24), _hash_of(batch), *facts])
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with self.file.open("a", encoding="utf-8") as file:
                file.write(f"\n{line}")  # The break comes first, to end a torn line.
        except OSError as error:
            self._notices.warn(f"finished episodes cannot be kept for resuming: {error}", "write")

    def remove(self) -> None:
        with suppress(OSError):
            self.file.unlink()


def _hash_of(batch: Batch) -> str:
    files = batch.player, batch.env_files, files_of(batch.opponent)
    return digest(" ".join(each.key for each in files if each), 24)


@dataclass(eq=False)
class Assignment:
    """One player's next episodes, or one match. `batch` reads the files, so it is called late."""

    name: str  # The same in a repeat of the evaluation
    env: EnvChoice
    seeds: range
    first: int  # How many episodes came before
    batch: Callable[[], Batch]
    is_match: bool = False
    result: Played | Failure | None = None


@dataclass(frozen=True, eq=False)
class _Piece:
    """The part of an assignment that one worker plays at once, as the runner `index`."""

    assignment: Assignment
    index: int
    seeds: range
    first: int
    request: PlaySeeds | FindHabits | FindGameKind = PlaySeeds()  # noqa: RUF009

    def name(self, habits: Habits) -> str:
        """The same wherever it would give the same episodes."""
        way = habits.takes_seeds, habits.needs_order(self.assignment.is_match)
        return f"{self.assignment.name} {self.index} {self.seeds} {self.first} {way}"


@dataclass(frozen=True)
class Round:
    """How some assignments are to be played."""

    deadline: float = math.inf
    batch_size: int | None = None  # The user's
    unfinished: Unfinished | None = None
    advance: Callable[[int], None] = lambda count: None


class _HabitsChanged(Exception):
    """A batch has shown that the episodes were dealt out wrongly."""


class Scheduler:
    """Plays rounds on a pool, and remembers what each env is seen to do."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.most_busy = math.inf  # How many workers the last env allowed at once
        self.seconds_an_episode: float | None = None  # Of one worker, in the last round
        self._habits: dict[Hashable, Habits] = {}

    def habits_of(self, env: EnvChoice) -> Habits:
        return self._habits.get(_kind(env), Habits())

    def find_game_kind(
        self, assignment: Assignment, seconds: float, deadline: float, workers: int
    ) -> GameKind | Failure:
        """What random play shows of an assignment's env. So many `workers` come up meanwhile."""
        result = self._ask(assignment, FindGameKind(seconds), Round(deadline), workers)
        assert isinstance(result, GameKind | Failure)
        return result

    def play(self, assignments: Sequence[Assignment], round_: Round) -> None:
        """Give each its result. After an OutOfTimeError, those that had ended have theirs."""
        self.seconds_an_episode, costs = None, list[float]()
        by_env: dict[Hashable, list[Assignment]] = {}
        for assignment in assignments:
            by_env.setdefault(_kind(assignment.env), []).append(assignment)
        for kind, alike in by_env.items():
            workers = sum(math.ceil(len(each.seeds) / STOCK_BATCH_SIZE) for each in alike)
            for assignment in alike[:_MOST_SURVEYS]:
                if kind not in self._habits:
                    found = self._survey(assignment, round_, workers)
                    if isinstance(found, Failure):
                        assignment.result = found
            playable = [each for each in alike if each.result is None]
            while playable:
                try:
                    costs += self._play_assignments(playable, round_)
                    self.seconds_an_episode = fmean(costs) if costs else None
                    break
                except _HabitsChanged:
                    for assignment in playable:
                        assignment.result = None

    def _survey(self, assignment: Assignment, round_: Round, workers: int) -> Result:
        """Find an env's habits. If a second one is unlike the first, see what new processes do."""
        found, beginnings = self._ask(assignment, FindHabits(), round_, workers), list[str]()
        while isinstance(found, Habits) and found.differs_when_remade:
            if found.beginning in beginnings:
                found = replace(found, is_alike_in_a_new_process=True)
                self._habits[_kind(assignment.env)] = found
                break
            if len(beginnings) == _NEW_PROCESSES_TRIED:
                break
            beginnings.append(found.beginning)
            self.pool.renew()
            found = self._ask(assignment, FindHabits(), round_, workers)
        return found

    def _ask(
        self,
        assignment: Assignment,
        request: FindHabits | FindGameKind,
        round_: Round,
        workers: int,
    ) -> Result:
        piece = _Piece(assignment, assignment.env.runners.indices[0], assignment.seeds, 0, request)
        results: list[Result] = []
        self._play_pieces([piece], round_, lambda _, result: results.append(result), workers)
        return results[0]

    def _play_assignments(self, assignments: list[Assignment], round_: Round) -> list[float]:
        """Play those of one kind of env. Returns the seconds of each episode that was timed."""
        habits, size = self.habits_of(assignments[0].env), self._piece_size(assignments, round_)
        pieces = [piece for each in assignments for piece in _pieces(each, habits, size)]
        counts, timed = Counter(piece.assignment for piece in pieces), list[Played]()
        parts: dict[Assignment, list[Played]] = {each: [] for each in assignments}

        def take(piece: _Piece, result: Result) -> None:
            assignment = piece.assignment
            if isinstance(result, Failure):
                assignment.result = result
            elif isinstance(result, Played):
                round_.advance(len(result.episodes))
                parts[assignment].append(result)
                if len(parts[assignment]) == counts[assignment]:
                    episodes = [each for part in parts[assignment] for each in part.episodes]
                    episodes.sort(key=lambda episode: episode.seed)
                    assignment.result = result._replace(episodes=episodes)

        def keep_and_take(piece: _Piece, result: Result) -> None:
            if isinstance(result, Played):
                timed.append(result)
                if round_.unfinished:
                    round_.unfinished.add(piece.name(habits), piece.assignment.batch(), result)
            take(piece, result)

        kept = self._kept(pieces, habits, round_)
        for piece, played in kept.items():
            take(piece, played)
        self._play_pieces([each for each in pieces if each not in kept], round_, keep_and_take)
        timed = [each for each in timed if each.is_warm] or timed
        return [each.seconds / len(each.episodes) for each in timed for _ in each.episodes]

    def _piece_size(self, assignments: list[Assignment], round_: Round) -> int:
        """How many episodes go together. It decides sampled actions and rounding."""
        env = assignments[0].env
        at_once = env.runners.envs if env.is_own and not self.habits_of(env).is_stock else 1
        size = round_.batch_size or at_once * math.ceil(STOCK_BATCH_SIZE / at_once)
        if assignments[0].is_match:  # Each seed is two games.
            return max(1, size // 2)
        if round_.deadline < math.inf:  # Then keeping every worker busy matters more.
            total = sum(len(each.seeds) for each in assignments)
            size = min(size, math.ceil(total / max(1, self.pool.workers_up)))
        return size

    def _kept(self, pieces: list[_Piece], habits: Habits, round_: Round) -> dict[_Piece, Played]:
        """The pieces that an interrupted call has played, if a few come out the same again."""
        unfinished, kept = round_.unfinished, {}
        if unfinished is None:
            return {}
        for piece in pieces:
            played = unfinished.find(piece.name(habits), piece.assignment.batch)
            if played:
                kept[piece] = played
        if kept and (kind := _kind(pieces[0].assignment.env)) not in unfinished.verified:
            samples, again = {}, dict[_Piece, Result]()
            for piece in dict.fromkeys([next(iter(kept)), next(reversed(kept))]):
                # In order, only the last episodes show whether the later days are still the same.
                is_whole = habits.needs_order(piece.assignment.is_match)
                seeds = piece.seeds if is_whole else piece.seeds[: max(2, kept[piece].slots)]
                samples[replace(piece, seeds=seeds)] = kept[piece]
            self._play_pieces(list(samples), round_, again.__setitem__)
            if not unfinished.verify([(was, again.get(new)) for new, was in samples.items()]):
                return {}
            unfinished.verified.add(kind)
        unfinished.reused += sum(len(played.episodes) for played in kept.values())
        return kept

    def _play_pieces(
        self,
        pieces: list[_Piece],
        round_: Round,
        take: Callable[[_Piece, Result], None],
        workers: int = 0,
    ) -> None:
        """Play each piece until it ends or its assignment has failed for good."""
        if pieces:
            self.pool.require(pieces[0].assignment.env.runners.resources)
        failures = Counter[_Piece]()
        while pieces:
            kind, habits = _kind(pieces[0].assignment.env), self.habits_of(pieces[0].assignment.env)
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
                        failed.add(piece.assignment)
                        take(piece, result)
                elif now and kind in self._habits:
                    self._habits[kind] = replace(self._habits[kind], must_be_alone=True)
            pieces = [
                piece
                for piece in pieces
                if piece.assignment not in failed and isinstance(results.get(piece), Failure | None)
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
        """Try each piece once. After a failure the rest of its assignment waits, as futile."""
        results: dict[_Piece, Result] = {}
        halted: set[Assignment] = set()
        uses_up = habits.needs_a_new_process(pieces[0].assignment.is_match)
        if uses_up:
            self.pool.renew()

        def deliver(together: list[_Piece], replies: list[Result]) -> None:
            for piece, result in zip(together, replies, strict=True):
                results[piece] = result
                if isinstance(result, Played | GameKind):
                    take(piece, result)
                else:
                    halted.add(piece.assignment)
                if isinstance(result, Habits):
                    halted.update(each.assignment for each in pieces)

        def batches(own: list[_Piece]) -> Iterator[tuple[_Piece, Batch]]:
            for piece in own:
                try:
                    if piece.assignment not in halted:
                        yield piece, _batch(piece, habits)
                except CheckpointError as error:
                    deliver([piece], [Failure(str(error))])

        def jobs(own: list[_Piece]) -> Iterator[Job]:
            # Many matches are each shorter than their trip to a worker.
            is_bundled = may_bundle and own[0].assignment.is_match and not uses_up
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
    return env.name, env.is_own, env.runners, env.scenario


def _lane(piece: _Piece, habits: Habits) -> Hashable:
    """An index is a port or a folder to some envs, so two workers must not have it at once."""
    if habits.must_be_alone:
        return _ALONE
    is_free = isinstance(piece.request, PlaySeeds) and not habits.reads_index
    return None if is_free and not habits.must_be_shared else piece.index


def _pieces(assignment: Assignment, habits: Habits, size: int) -> Iterator[_Piece]:
    """An assignment by runner, and then in batches unless it must be played in order."""
    indices = (
        assignment.env.runners.indices if habits.reads_index else assignment.env.runners.indices[:1]
    )
    in_order = habits.needs_order(assignment.is_match)
    number = assignment.first if in_order else assignment.seeds.start
    for offset in range(min(len(indices), len(assignment.seeds))):
        first, runner = divmod(number + offset, len(indices))
        seeds = assignment.seeds[offset :: len(indices)]
        step = len(seeds) if in_order else size
        for start in range(0, len(seeds), step):
            yield _Piece(assignment, indices[runner], seeds[start : start + step], first + start)


def _batch(piece: _Piece, habits: Habits) -> Batch:
    return replace(
        piece.assignment.batch(),
        seeds=piece.seeds,
        first=piece.first,
        request=piece.request,
        habits=habits,
        index=piece.index,
    )
