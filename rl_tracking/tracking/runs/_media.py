"""Images, files, text and the load of a process become a run's events, each at its step."""

import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rl_tracking.delivery import Annotate, Log, Upload
from rl_tracking.errors import ArgumentError
from rl_tracking.results import Flattener
from rl_tracking.tracking._recording import Recording
from rl_tracking.tracking.media import LOAD_METRICS, Encoded, Inbox, items_in_result
from rl_tracking.tracking.runs._health import HealthLog
from rl_tracking.utils.files import write_files
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import shortened, storable

_REMEMBERED_RESULTS = 1000
_LONGEST_TEXT = 100_000
_FIRST_TEXT_S = _LONGEST_LOAD_WAIT_S = 30


@dataclass
class _Recent:
    """What an open trial has reported lately."""

    results: deque[tuple[float, int]] = field(
        default_factory=lambda: deque(maxlen=_REMEMBERED_RESULTS)
    )
    texts: dict[str, str] = field(default_factory=dict)  # The last under each name
    unsent_since: int | None = None  # The first step of the text that waits in the journal
    began: float = field(default_factory=time.monotonic)
    text_due: float = field(default_factory=lambda: time.monotonic() + _FIRST_TEXT_S)


class MediaLog:
    """Passes a result's media to the inbox, and what that has encoded to the journal."""

    def __init__(
        self, inbox: Inbox, recording: Recording, flatten: Flattener, health: HealthLog
    ) -> None:
        self.wants_load = any(map(flatten.wants, LOAD_METRICS))
        self._inbox = inbox
        inbox.finish = self._prepare
        self._trials = recording.state.trials
        self._recording = recording
        self._flatten = flatten
        self._health = health
        self._notices = recording.notices
        self._open: dict[str, _Recent] = {}
        self._with_images: set[str] = set()
        self._loads: list[Log] = []
        self._loads_due = 0.0

    def start(self, trial_id: str) -> None:
        self._open.setdefault(trial_id, _Recent())

    def on_result(self, trial_id: str, step: int, values: Iterable[tuple[str, Any]]) -> None:
        self._open[trial_id].results.append((time.time(), step))
        if self._loads:
            self._send_loads(self._trials[trial_id].run)
        for name, value in values:
            with self._notices.guard("saving a result's images, tables and text"):
                if isinstance(value, str):
                    self._add_text(trial_id, step, name, value)
                else:
                    self._add_media(trial_id, step, name, value)

    def _send_loads(self, run: str | None = None) -> None:
        """Samples wait for a run's next result, with which they share a request."""
        for event in (each for each in self._loads if run in (None, each.run)):
            self._recording.append(event)
        self._loads = [each for each in self._loads if run not in (None, each.run)]
        if run is None:
            self._loads_due = time.monotonic() + _LONGEST_LOAD_WAIT_S

    def _add_media(self, trial_id: str, step: int, name: str, value: Any) -> None:
        try:
            for item in items_in_result(name, value, step):
                self._inbox.encode_now(trial_id, item, step)
        except ArgumentError as error:
            message = f"A result's value at {name!r} is not all logged: {error}."
            self._notices.warn(message, f"media {str(error)[:6]}")

    def _add_text(self, trial_id: str, step: int, name: str, text: str) -> None:
        """Note text whenever it changes. It is sent ever less often, as histograms are."""
        recent = self._open[trial_id]
        text = text[:_LONGEST_TEXT]
        if recent.texts.get(name, "") != text:
            recent.texts[name] = text
            recent.unsent_since = step if recent.unsent_since is None else recent.unsent_since
            path = f"text/{shortened(name, 100)}/from_step_{recent.unsent_since:012d}.txt"
            entry = f"[step {step}] {masked(storable(text), self._notices.secrets)}\n"
            self._recording.writer.append_text(self._trials[trial_id].run, path, entry)

    def _send_text(self, trial_id: str, recent: _Recent) -> None:
        now, recent.unsent_since = time.monotonic(), None
        recent.text_due = now + max(_FIRST_TEXT_S, (now - recent.began) / 4)
        self._recording.writer.send_text(self._trials[trial_id].run)

    def _step_at(self, trial_id: str, moment: float, can_wait: bool) -> int | None:
        """What is logged shortly before a result gets its step, and else the last one's."""
        recent, step = self._open.get(trial_id), None
        for when, its_step in reversed(recent.results if recent else ()):
            if when < moment:
                break
            step = its_step
        if step is not None or (recent and can_wait):
            return step
        return max(self._trials[trial_id].step, 0)

    def collect(self, *, is_last: bool = False) -> None:
        """Start on what has come, and log what is ready."""
        self._inbox.fetch(afresh=is_last, is_last=is_last)
        self._inbox.sort(self._step_at)
        if is_last:
            self._inbox.close()
        for trial_id, encoded in self._inbox.take():
            with self._notices.guard("saving an artifact"):
                self._log(trial_id, encoded)
        if self._loads and (is_last or time.monotonic() > self._loads_due):
            self._send_loads()
        for trial_id, recent in self._open.items():
            if recent.unsent_since is not None and time.monotonic() > recent.text_due:
                self._send_text(trial_id, recent)

    def end(self, trial_id: str) -> None:
        self._inbox.stop_serving()
        self._inbox.release(trial_id)
        self.collect()
        recent = self._open.pop(trial_id, None)
        if recent and recent.unsent_since is not None:
            self._send_text(trial_id, recent)

    def _prepare(self, encoded: Encoded) -> None:
        """Mask and write the files, on the inbox's thread, since either may take long."""
        if encoded.files:
            with suppress(OSError):  # `_log` tries again, and knows what to do without space.
                fill = partial(write_files, encoded.files)
                encoded.staged = self._recording.stage_masked(fill, set(self._notices.secrets))
                encoded.files = {}

    def _log(self, trial_id: str, encoded: Encoded) -> None:
        for cause, message in encoded.warnings.items():
            self._notices.warn(masked(message, self._notices.secrets), cause)
        state = self._trials.get(trial_id)
        if state is None:  # A notice may be of no trial.
            return
        load = {name: x for name, x in encoded.load.items() if self._flatten.wants(name)}
        with self._notices.guard("checking a trial's health"):
            if encoded.load:
                self._health.read_load(trial_id, encoded.time, encoded.load)
            if encoded.clues:
                self._health.read_clues(trial_id, encoded.clues)
        if load:
            self._loads.append(Log(state.run, int(encoded.time * 1000), state.samples, load))
            state.samples += 1
        if encoded.staged:
            self._recording.append(Upload(state.run, encoded.staged))
        elif encoded.files:
            self._recording.upload_files(state.run, encoded.files, self._notices.secrets)
        if encoded.has_image_series and state.run not in self._with_images:
            self._with_images.add(state.run)
            self._recording.append(Annotate(state.run, {"mlflow.loggedImages": "True"}))
