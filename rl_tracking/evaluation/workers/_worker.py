"""The long-lived process that plays batches of episodes."""

import gc
import math
import time
import traceback
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING

from rl_tracking.errors import RLTrackingError
from rl_tracking.evaluation.workers._batch import (
    Batch,
    Failure,
    FindGameKind,
    FindHabits,
    Played,
    Reply,
    Result,
    Scouted,
    TimeIsUp,
)
from rl_tracking.evaluation.workers._stopwatch import seconds_without_a_cpu
from rl_tracking.evaluation.workers._watchdog import Hung, Watchdog
from rl_tracking.utils.text import error_text

if TYPE_CHECKING:
    from rl_tracking.evaluation.workers._keeper import EnvKeeper
    from rl_tracking.evaluation.workers._unpacking import Unpacker

# With a fixed hash seed, sets of agent ids have one order, and so sampled actions have too.
WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}


class _OutOfTime(BaseException):
    """It is no Exception, so that nothing takes it for the env's."""


class Worker:
    """The Ray actor, or the child process, that plays batches."""

    _keeper: "EnvKeeper"
    _unpacker: "Unpacker"

    def ready(self) -> None:
        """Import what playing needs. That takes seconds, so it precedes any batch's timeout."""
        gc.disable()  # Collecting among the imports takes a fifth of their time, and finds nothing.
        import torch

        from rl_tracking.evaluation.workers._keeper import EnvKeeper
        from rl_tracking.evaluation.workers._unpacking import Unpacker

        gc.freeze()
        gc.enable()
        torch.set_num_threads(1)
        self._keeper, self._unpacker, self._is_warm = EnvKeeper(), Unpacker(), False

    def close_envs(self) -> None:
        self._keeper.close()

    def play(self, batches: Sequence[Batch], time_limit: float = math.inf) -> Reply:
        """Play batches, for at most `time_limit` seconds of this process's own time."""
        waited = self._waited()
        deadline = self._now() + time_limit
        return Reply([self._try(batch, deadline) for batch in batches], self._waited() - waited)

    def _waited(self) -> float:
        """The seconds that do not count: the first envs are part of starting, as for a runner."""
        return seconds_without_a_cpu() + self._keeper.starting_s

    def _now(self) -> float:
        return time.monotonic() - self._waited()

    def _try(self, batch: Batch, deadline: float) -> Result:
        result: Result
        with ExitStack() as cleanup:
            try:
                return self._play(batch, deadline, cleanup)
            except _OutOfTime:
                return TimeIsUp()
            except RLTrackingError as error:
                return Failure(str(error))
            except Hung as error:
                result = Failure(str(error), worth_retrying=deadline == math.inf)
            except (Exception, SystemExit) as error:
                result = Failure(_with_place(error), worth_retrying=True)
        with suppress(Hung), Watchdog(batch.step_timeout):
            self._keeper.close()  # Nobody knows what state it is in.
        return result

    def _play(self, batch: Batch, deadline: float, cleanup: ExitStack) -> Result:
        from rl_tracking.evaluation.episodes._env_groups import seeded_entropy
        from rl_tracking.evaluation.games._game import require_agents
        from rl_tracking.evaluation.games._scouting import game_kind
        from rl_tracking.evaluation.workers._playing import Playing, require_a_game

        # Reading the own time is slow, and it is never ahead of the clock.
        began, keeper = self._now(), self._keeper
        check_at = time.monotonic() + deadline - began

        def on_step() -> None:
            nonlocal check_at
            watchdog.feed()
            if time.monotonic() > check_at:
                if (left := deadline - self._now()) < 0:
                    raise _OutOfTime
                check_at = time.monotonic() + left

        inference, rival, recipe = self._unpacker.unpack(batch, cleanup)
        if not self._is_warm:  # The first checkpoint brings the imports of its classes.
            keeper.starting_s += self._now() - began
        if batch.keeps_players:  # Then loading says nothing about the next batch.
            began = self._now()
        cleanup.enter_context(seeded_entropy())
        watchdog = cleanup.enter_context(Watchdog(batch.step_timeout))
        envs = keeper.envs_for(recipe, batch, watchdog, on_step)
        if isinstance(batch.request, FindGameKind):
            require_a_game(inference)
            require_agents(envs)
            kind = game_kind(inference, envs, batch.rules, batch.request.seconds)
            return Scouted(kind, recipe.place)
        if isinstance(batch.request, FindHabits):
            rules = batch.rules._replace(episode_metrics={}, deterministic=True, opening_moves=0)
            playing = Playing(inference, envs, rules, batch.opponent, rival)
            self._is_warm = True
            return keeper.find_habits(playing, recipe, batch)
        playing = Playing(
            inference, envs, batch.rules, batch.opponent, rival, is_match=batch.is_match
        )
        episodes, slots = keeper.play(playing, batch)
        if (habits := keeper.habits_after(batch)) != batch.habits:
            return habits
        if batch.habits.needs_a_new_process(batch.is_match):
            keeper.close()
        was_warm, self._is_warm = self._is_warm, True
        seconds = max(0.0, self._now() - began)  # The two clocks are not read at one instant.
        return Played(episodes, recipe.place, playing.cast, slots, seconds, was_warm)


def _with_place(error: BaseException) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{error_text(error)} ({place.filename}:{place.lineno})"
