"""The long-lived process that loads checkpoints and plays batches of episodes."""

import math
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ray import cloudpickle

from rl_tracking.errors import RLTrackingError
from rl_tracking.evaluation._playing import Playing, require_a_game
from rl_tracking.evaluation.episodes._env_groups import seeded_entropy
from rl_tracking.evaluation.episodes._making import EnvRecipe
from rl_tracking.evaluation.games._game import game_kind, require_agents
from rl_tracking.evaluation.workers._batch import (
    Batch,
    CheckpointFiles,
    Failure,
    FindGameKind,
    FindHabits,
    Played,
    Reply,
    Result,
    TimeIsUp,
    files_of,
    without_folder,
)
from rl_tracking.evaluation.workers._held_envs import HeldEnvs
from rl_tracking.evaluation.workers._timing import Hung, Watchdog, seconds_without_a_cpu
from rl_tracking.flavor import checkpoint_in
from rl_tracking.packing import is_code_file, using
from rl_tracking.policy import Inference, load_inference, require_finite_weights
from rl_tracking.utils.files import write_files
from rl_tracking.utils.text import error_text

_MOST_BYTES_KEPT = 300e6


class _OutOfTime(BaseException):
    """It is no Exception, so that nothing takes it for the env's."""


class Worker:
    """Plays batches. It keeps its envs and its checkpoints from one to the next."""

    def __init__(self) -> None:
        self._held, self._loader, self._is_warm = HeldEnvs(), _Loader(), False

    def close_envs(self) -> None:
        self._held.close()

    def play(self, batches: Sequence[Batch], time_limit: float = math.inf) -> Reply:
        """Play batches, for at most `time_limit` seconds of this process's own time."""
        waited = self._waited()
        deadline = self._now() + time_limit
        return Reply([self._try(batch, deadline) for batch in batches], self._waited() - waited)

    def _waited(self) -> float:
        """The seconds that do not count: the first envs are part of starting, as for a runner."""
        return seconds_without_a_cpu() + self._held.starting_s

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
        with suppress(Hung), Watchdog(batch.options.step_timeout):
            self._held.close()  # Nobody knows what state it is in.
        return result

    def _play(self, batch: Batch, deadline: float, cleanup: ExitStack) -> Result:
        # Reading the own time is slow, and it is never ahead of the clock.
        began, held = self._now(), self._held
        check_at = time.monotonic() + deadline - began

        def on_step() -> None:
            nonlocal check_at
            watchdog.feed()
            if time.monotonic() > check_at:
                left = deadline - self._now()
                if left < 0:
                    raise _OutOfTime
                check_at = time.monotonic() + left

        inference, rival, recipe = self._loader.load(batch, cleanup)
        if not self._is_warm:  # The first checkpoint brings the imports of its classes.
            held.starting_s += self._now() - began
        if batch.keeps_players:  # Then loading says nothing about the next batch.
            began = self._now()
        cleanup.enter_context(seeded_entropy())
        watchdog = cleanup.enter_context(Watchdog(batch.options.step_timeout))
        envs = held.envs_for(recipe, batch, watchdog, on_step)
        if isinstance(batch.request, FindGameKind):
            require_a_game(inference)
            require_agents(envs)
            return game_kind(inference, envs, batch.options, batch.request.seconds, recipe.place)
        if isinstance(batch.request, FindHabits):
            options = replace(
                batch.options, episode_metrics={}, deterministic=True, opening_moves=0
            )
            playing = Playing(inference, envs, options, batch.opponent, rival)
            self._is_warm = True
            return held.find_habits(playing, recipe, batch)
        playing = Playing(
            inference,
            envs,
            batch.options,
            batch.opponent,
            rival,
            is_match=batch.is_match,
            rule=batch.rule,
        )
        episodes, slots = held.play(playing, batch)
        habits = held.habits_after(batch)
        if habits != batch.habits:
            return habits
        if batch.habits.needs_a_new_process(batch.is_match):
            held.close()
        was_warm, self._is_warm = self._is_warm, True
        seconds = max(0.0, self._now() - began)  # The two clocks are not read at one instant.
        return Played(episodes, recipe.place, playing.participants, slots, seconds, was_warm)


def _with_place(error: BaseException) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{error_text(error)} ({place.filename}:{place.lineno})"


class _Loader:
    """Loads what batches need, and keeps what the next ones are likely to."""

    def __init__(self) -> None:
        self._players: dict[str, tuple[Inference, int]] = {}  # With their bytes; the latest last
        self._recipe: tuple[Any, EnvRecipe] | None = None

    def load(
        self, batch: Batch, cleanup: ExitStack
    ) -> tuple[Inference, Inference | None, EnvRecipe]:
        """The checkpoint, its opponent's, and the env. They work until the `cleanup`."""
        rivals_files = files_of(batch.opponent)
        rival = self._player(rivals_files) if rivals_files else None
        player = self._player(batch.player)
        while len(self._players) > 2 and (
            not batch.keeps_players or self._bytes_kept() > _MOST_BYTES_KEPT
        ):
            del self._players[next(iter(self._players))]
        # Only now, so that no player is built of it. Each has its own code while it acts.
        cleanup.enter_context(using(batch.env_files.code, alone=True))
        env = batch.env
        config = cloudpickle.dumps(batch.options.env_config)
        key = batch.env_files.key, env.name, env.of_training, env.secrets, config
        if not (self._recipe and self._recipe[0] == key):
            with _unpacked(batch.env_files) as checkpoint:
                self._recipe = key, EnvRecipe(env, checkpoint, batch.options.env_config)
        return player, rival, self._recipe[1]

    def _player(self, checkpoint_files: CheckpointFiles) -> Inference:
        kept = self._players.pop(checkpoint_files.key, None)
        if kept is None:
            like = next((each for each, _ in reversed(self._players.values())), None)
            kept = load_player(checkpoint_files, like), checkpoint_files.size
        self._players[checkpoint_files.key] = kept
        return kept[0]

    def _bytes_kept(self) -> int:
        return sum(size for _, size in self._players.values())


def load_player(checkpoint_files: CheckpointFiles, like: Inference | None = None) -> Inference:
    code = checkpoint_files.code
    with using(code, alone=True), _unpacked(checkpoint_files) as checkpoint:
        require_finite_weights(checkpoint)
        return load_inference(checkpoint, checkpoint_files.only, like, code)


@contextmanager
def _unpacked(checkpoint_files: CheckpointFiles) -> Iterator[Path]:
    """The checkpoint in a folder, whose name is kept out of errors."""
    with tempfile.TemporaryDirectory(prefix="rl_tracking_") as folder:
        files = {
            name: data for name, data in checkpoint_files.files.items() if not is_code_file(name)
        }
        write_files(files, Path(folder))
        with _without_folder(Path(folder)):
            checkpoint = checkpoint_in(Path(folder))
        with _without_folder(checkpoint):
            yield checkpoint


@contextmanager
def _without_folder(folder: Path) -> Iterator[None]:
    try:
        yield
    except RLTrackingError as error:
        raise type(error)(without_folder(str(error), folder)) from error
