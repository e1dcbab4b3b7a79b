"""Where each trial runs, so that what its processes log reaches its run."""

import time
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from ray.tune.experiment import Trial

from rl_tracking.rllib import call_in_trial, portable
from rl_tracking.tracking.media import Inbox, TrialProcess, read_trial_files

_STOPPING_S = 5  # A trial's files are whole only once its actor has stopped.


class TrialProcesses:
    """Follows trials from actor to actor. With `saves_files`, it fetches what they leave there."""

    def __init__(self, inbox: Inbox, *, saves_files: bool) -> None:
        self._inbox = inbox
        self._saves_files = saves_files
        self._running: dict[str, Trial] = {}
        self._asked: dict[str, Future[Any]] = {}
        self._processes: dict[str, list[TrialProcess]] = {}
        self._latest: dict[str, TrialProcess] = {}  # By actor
        self._stopping: list[tuple[float, str, str]] = []  # When, which trial, and its folder

    def started(self, trial: Trial, *, samples_load: bool) -> None:
        if trial.temporary_state.ray_actor is not None:
            watch = portable("rl_tracking.tracking.media._in_trial", "watch_trial", samples_load)
            self._running[trial.trial_id] = trial
            self._asked[trial.trial_id] = call_in_trial(trial, watch)

    def note_pauses(self) -> None:
        """Take what paused trials have logged, before their actors go on to other trials."""
        for trial in list(self._running.values()):
            if trial.temporary_state.ray_actor is None:
                self._left(trial)

    def _left(self, trial: Trial) -> None:
        self._running.pop(trial.trial_id, None)
        if asked := self._asked.get(trial.trial_id):
            wait([asked], 1)  # The reply came before any result, but another thread passes it on.
        self.update()
        self._inbox.release(trial.trial_id)

    def ended(self, trial: Trial) -> None:
        self._left(trial)
        if self._saves_files:
            folder = trial.storage.trial_working_directory
            self._stopping.append((time.monotonic() + _STOPPING_S, trial.trial_id, folder))

    def update(self, *, is_last: bool = False) -> None:
        for trial_id in [each for each, asked in self._asked.items() if asked.done()]:
            asked = self._asked.pop(trial_id)
            # If the actor died, Tune says why. A node without this package has nothing to log.
            if not (asked.cancelled() or asked.exception()):
                process, _ = asked.result()
                if process:
                    self._note(trial_id, process)
        while self._stopping and (is_last or self._stopping[0][0] < time.monotonic()):
            _, trial_id, folder = self._stopping.pop(0)
            processes = self._processes.pop(trial_id, [])
            self._inbox.run(trial_id, partial(read_trial_files, folder, processes))

    def _note(self, trial_id: str, process: TrialProcess) -> None:
        self._inbox.claim(trial_id, [process.group or process.actor])
        if self._saves_files:
            if before := self._latest.get(process.actor):
                before.log_ends = {stream: start for stream, (_, start) in process.logs.items()}
            self._latest[process.actor] = process
            self._processes.setdefault(trial_id, []).append(process)
