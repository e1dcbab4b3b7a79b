"""A worker's envs, and finding their habits. They stay unless a player needs new ones.

No config says whether an env respects seeds or has a memory, so a noted episode is replayed.

A memory that shows only in rare episodes is missed, unless a whole number in the env counts them.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rl_tracking.evaluation._playing import Playing
from rl_tracking.evaluation.episodes._env_groups import Envs, EpisodeLog, counters_in, mark_of
from rl_tracking.evaluation.episodes._episode import Episode
from rl_tracking.evaluation.episodes._making import EnvRecipe, WatchedIndex
from rl_tracking.evaluation.workers._batch import STOCK_BATCH_SIZE, Batch, Habits, files_of
from rl_tracking.evaluation.workers._timing import Watchdog, own_time

_EPISODES_TO_A_REPLAY = 10
_LEAST_PATIENCE_FOR_MAKING_S = 120  # A simulator may take long to start.


class HeldEnvs:
    """Holds one group of envs at a time, and plays batches in it."""

    def __init__(self) -> None:
        self.starting_s = 0.0  # Spent on loading and making envs before any episode counted
        self._has_played = False
        self._envs: Envs | None = None
        self._key: Any = None
        self._making: Callable[[], Envs] | None = None
        self._log, self._replayed_at = EpisodeLog(), 0
        self._position: Any = None  # Whose episodes the envs have had, and how many

    def close(self) -> None:
        envs, self._envs = self._envs, None
        if envs:
            with suppress(Exception):  # As RLlib does, since the episodes are no worse for it.
                envs.close()

    def envs_for(
        self, recipe: EnvRecipe, batch: Batch, watchdog: Watchdog, on_step: Callable[[], None]
    ) -> Envs:
        count = _envs_to_hold(recipe, batch)
        key = recipe.key, batch.env_files.code.key, batch.index, count, batch.env_seed

        def make() -> Envs:
            self.close()
            began = own_time()
            with watchdog.patient(_LEAST_PATIENCE_FOR_MAKING_S):
                envs = self._envs = recipe.make(batch.index, count, batch.env_seed)
            if not self._has_played:
                self.starting_s += own_time() - began
            envs.takes_seeds, envs.on_step = batch.habits.takes_seeds, on_step
            self._key, self._log, self._replayed_at, self._position = key, EpisodeLog(), 0, None
            envs.listener = self._log
            return envs

        self._making = make
        if self._envs is None or key != self._key:
            return make()
        self._envs.takes_seeds, self._envs.on_step = batch.habits.takes_seeds, on_step
        return self._envs

    def _new_envs(self) -> Envs:
        assert self._envs and self._making
        if not self._envs.resets:
            return self._envs
        opening, envs = self._envs.opening_moves, self._making()
        envs.opening_moves = opening
        return envs

    def play(self, playing: Playing, batch: Batch) -> tuple[list[Episode], int]:
        """The batch's episodes, and how many were played at a time."""
        assert self._envs
        legs, habits, self._has_played = range(2 if batch.is_match else 1), batch.habits, True
        if not habits.needs_order(batch.is_match):
            slots, first = self._envs.size, 0 if habits.is_stock else batch.first
            played = playing.play(self._envs, batch.seeds, slots=slots, first=first, legs=legs)
            return list(played), slots
        follows_seeds = habits.seeds_matter and habits.takes_seeds and not habits.has_memory
        slots = 1 if habits.are_twins and not follows_seeds else self._envs.size
        by_leg = [self._play_in_order(playing, batch, range(n, n + 1), slots) for n in legs]
        return [game for games in zip(*by_leg, strict=True) for game in games], slots

    def _play_in_order(
        self, playing: Playing, batch: Batch, leg: range, slots: int
    ) -> list[Episode]:
        """Play in envs that have had this player's earlier episodes, and no others."""
        assert self._envs
        envs, seeds, rival = self._envs, batch.seeds, files_of(batch.opponent)
        origin = seeds.start - batch.first * seeds.step
        opponent = batch.opponent and batch.opponent.name, rival and rival.key
        who = batch.player.key, batch.rule and batch.rule.name
        player = who, opponent, batch.options.deterministic, leg, origin
        if self._position != (player, batch.first, envs.resets):
            envs = envs if batch.habits.needs_a_new_process(batch.is_match) else self._new_envs()
            envs.listener = None
            earlier = [abs(seed) for seed in range(origin, seeds.start, seeds.step)]
            for _ in playing.play(envs, earlier, slots=slots, legs=leg):
                pass
        episodes = list(playing.play(envs, seeds, slots=slots, first=batch.first, legs=leg))
        self._position = player, batch.first + len(seeds), envs.resets
        return episodes

    def find_habits(self, playing: Playing, recipe: EnvRecipe, batch: Batch) -> Habits:
        """Play two seeds in new envs, and replay them in an order that no cycle of days follows."""
        envs, seed = self._new_envs(), batch.seeds.start
        first = envs.listener = self._log
        beginnings = list(playing.play(envs, [seed] * envs.size, slots=envs.size))
        second = envs.listener = EpisodeLog()
        list(playing.play(envs, [seed + 1], slots=1))
        envs.listener = None
        is_repeated = _repeats(second, envs) and _repeats(first, envs)
        counters = counters_in(envs.first)
        has_memory = not (is_repeated and _repeats(first, envs))
        self._replayed_at = envs.resets
        is_stock = envs.are_stock and recipe.is_plain and not has_memory
        habits = replace(
            self._seen(batch.habits),
            seeds_matter=is_stock or first.marks != second.marks,
            has_memory=has_memory,
            has_counters=counters != counters_in(envs.first),
            is_stock=is_stock,
            are_twins=len({repr(each) for each in beginnings}) == 1,
            beginning=mark_of(first.marks),
        )
        if is_stock or habits.differs_when_remade:
            return habits
        return replace(habits, differs_when_remade=not self._is_alike_when_remade(playing, batch))

    def _is_alike_when_remade(self, playing: Playing, batch: Batch) -> bool:
        """Whether a second env in this process has the first episode that the first had."""
        assert self._envs
        first, takes_seeds = self._log, self._envs.takes_seeds
        try:
            envs = self._new_envs()
            envs.takes_seeds = takes_seeds
            list(playing.play(envs, [batch.seeds.start] * envs.size, slots=envs.size))
        except Exception:
            self.close()
            return False
        return self._log.marks == first.marks

    def habits_after(self, batch: Batch) -> Habits:
        """The habits as they are known now. A memory may show late, so it is sought again."""
        assert self._envs
        envs, habits = self._envs, self._seen(batch.habits)
        envs.listener = None
        is_due = envs.resets - self._replayed_at >= _EPISODES_TO_A_REPLAY
        if is_due and not (habits.is_stock or habits.needs_order(batch.is_match)):
            habits = replace(habits, has_memory=not _repeats(self._log, envs))
            self._replayed_at = envs.resets
        return habits

    def _seen(self, habits: Habits) -> Habits:
        assert self._envs
        reads_index = habits.reads_index or WatchedIndex.was_read
        return replace(habits, takes_seeds=self._envs.takes_seeds, reads_index=reads_index)


def _repeats(log: EpisodeLog, envs: Envs) -> bool:
    try:
        return not log.marks or log.is_repeated_by(envs)
    except Exception:  # An old action may be illegal now.
        return False


def _envs_to_hold(recipe: EnvRecipe, batch: Batch) -> int:
    habits = batch.habits
    if habits.must_be_alone:
        return 1
    usual = STOCK_BATCH_SIZE if habits.is_stock else recipe.envs_to_a_runner
    return batch.options.batch_size or usual
