"""One stretch of training: a journal being written, and its sender."""

import math
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from rl_tracking.delivery._supervisor import Supervisor
from rl_tracking.delivery.journal._destination import Destination, with_password
from rl_tracking.delivery.journal._journal import Journal, Overflow, Sweep, header_for, sync_command
from rl_tracking.delivery.journal._status import OFFLINE, checkpoints_left, note_why_it_waits
from rl_tracking.delivery.journal._writer import JournalWriter
from rl_tracking.delivery.sender._playoffs import Holding, Rival, RivalRequest
from rl_tracking.store import sqlite_file, variables_for_a_child
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.progress import is_watched, progress_bar

_BAR = "Sending to MLflow (Ctrl-C stops)"
_WAITING = "Sending to MLflow (Ctrl-C leaves the rest for `rl-tracking sync`)"
_LONG_WAIT_S = 15
_ID_WAIT_S = 20  # A sender first imports MLflow, and may have to create the database.
_stores: dict[str, dict[str, str]] = {}


def stores_in_use() -> list[tuple[str | None, dict[str, str]]]:
    """The stores that this process has tracked to, oldest first, each with its secret variables."""
    return list(_stores.items())


def _whole_uri(destination: Destination, secrets: Mapping[str, str]) -> str:
    variable = "MLFLOW_TRACKING_URI"
    uri = secrets.get(variable) or with_password(destination.tracking_uri, variable)
    file = sqlite_file(uri or "sqlite:///mlflow.db")
    return f"sqlite:///{destination.working_folder / file}" if file else str(uri)


@contextmanager
def _spare_journal(name: str) -> Iterator[Journal]:
    """A journal in a new temporary folder, which goes again if the block fails."""
    folder = Path(tempfile.mkdtemp(prefix="rl-tracking-"))
    try:
        yield Journal(folder / name)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _write_down(overflow: Overflow, journal: Journal) -> None:
    journal.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    if overflow.header and not journal.exists():
        journal.write_header(overflow.header)
    for lane, (number, text) in overflow.segments.items():
        journal.segment_path(lane, number).write_bytes(text.encode())


class Session:
    """An open journal with its sender process, from the start of training to the end."""

    def __init__(
        self,
        folder: Path,
        destination: Destination,
        sweep: Sweep,
        *,
        secrets: Mapping[str, str],
        offline: bool,
        drain_timeout: float | None,
        notices: Notices,
    ) -> None:
        self.destination = destination
        self._notices = notices
        self._offline = offline
        self._header = header = header_for(destination, sweep)
        self._login = partial(variables_for_a_child, destination.tracking_uri, secrets)
        self._timeout = math.inf if drain_timeout is None else drain_timeout
        self._spare: Journal | None = None  # Has the checkpoints for which no space came.
        self.writer = JournalWriter(Journal(folder), header, notices)
        try:
            self.writer.open(timeout=10)
        except Exception as error:
            # Without a spare folder either, events wait in memory for the first.
            with suppress(OSError), _spare_journal(folder.name) as spare:
                writer = JournalWriter(spare, header, notices)
                writer.open(timeout=0)
                self.writer = writer
                notices.warn(
                    f"Cannot use the journal {folder} ({error}), so it goes to {spare.folder}."
                )
        self._supervisor = None
        self._id_wait_s = _ID_WAIT_S
        if offline:
            note_why_it_waits(self.writer.journal, OFFLINE)
        else:
            uri = _whole_uri(destination, secrets)
            _stores.pop(uri, None)  # It becomes the newest.
            _stores[uri] = dict(secrets)
            with notices.guard("starting the sender"):
                self._supervisor = Supervisor(
                    self.writer.journal, self._login, self._timeout, notices
                )

    def ask_for_rival(self, request: RivalRequest) -> Future[Rival] | None:
        """The version that a playoff must include. None where there is no sender to ask."""
        return self._supervisor.ask_for_rival(request) if self._supervisor else None

    def run_id(self) -> str | None:
        """The id of the outermost run, once it has its first tags. Only the first call waits."""
        if self._supervisor is None:
            return None
        found, seconds, self._id_wait_s = self._supervisor.run_id, self._id_wait_s, 0
        return found.result() if wait([found], seconds).done else None

    @property
    def holdings(self) -> list[Holding]:
        """Who holds the stages. It is known once the session is closed, if all files were sent."""
        return list(self._supervisor.holdings) if self._supervisor else []

    def save_postponed(self) -> None:
        """Try once more to save what waits for space: in the journal, else in a spare folder."""
        self.writer.retry_postponed(at_once=True)
        if self.writer.postponed:
            with suppress(OSError), _spare_journal(self.writer.journal.folder.name) as spare:
                writer = JournalWriter(spare, self._header, self._notices)
                writer.open(timeout=0)
                self._spare = spare
                self.writer.move_postponed_to(writer)
                writer.close()
        if self.writer.postponed:
            self._notices.warn(
                f"No disk had space for {', '.join(self.writer.postponed)}, so MLflow lacks that. "
                "A checkpoint is still in Tune's storage, and `log_model` can register it."
            )

    def close(self, *, quiet: bool = False, most_seconds: float = math.inf) -> None:
        if self._supervisor:
            self._supervisor.timeout = min(self._supervisor.timeout, most_seconds)
        began, is_sent, self._id_wait_s = time.monotonic(), False, 0
        try:
            is_sent = self._close_the_journal(quiet)
        finally:
            if self._spare:
                self._send_spare(self._spare, began if is_sent else None)

    def _send_spare(self, spare: Journal, waiting_since: float | None) -> None:
        """Send the spare journal, after the first: two senders at once could each create a run."""
        if waiting_since is not None:
            limit = max(0, self._timeout - (time.monotonic() - waiting_since))
            Supervisor(spare, self._login, limit, self._notices).finish(Overflow(), lambda _: None)
        self._say_what_is_left(spare)
        with suppress(OSError):
            spare.folder.parent.rmdir()

    def _close_the_journal(self, quiet: bool) -> bool:
        """Close the journal, wait for its sender, and say whether all of it is sent."""
        journal, overflow, is_sent = self.writer.journal, Overflow(), False
        try:
            overflow = self.writer.close()
            is_sent = self._wait_for_the_sender(overflow)
        finally:
            lost = self.writer.dropped
            if overflow.segments and not is_sent:
                try:
                    journal = self._keep(overflow)
                except OSError:
                    lost += sum(text.count("\n") for _, text in overflow.segments.values())
            if lost:
                self._notices.warn(
                    f"{lost} events are lost, because {journal.folder} had no space for them. "
                    "`rl-tracking import` can rebuild the runs from Tune's folder, in another "
                    "experiment."
                )
            if not (quiet or is_sent):
                self._say_what_is_left(journal)
        return is_sent

    def _wait_for_the_sender(self, overflow: Overflow) -> bool:
        if self._supervisor is None:
            return False
        in_memory = sum(text.count("\n") for _, text in overflow.segments.values())
        left = self.writer.journal.events_left() + in_memory
        say_at = float("inf") if is_watched() else time.monotonic() + _LONG_WAIT_S
        with progress_bar(_BAR, left) as advance:

            def show(count: int) -> None:
                nonlocal left, say_at
                advance(count)
                left -= count
                if time.monotonic() > say_at:  # A log gets a line a minute instead of the bar.
                    say_at += 60
                    with suppress(OSError):
                        print(f"{_WAITING}: {max(left, 1)} events are left.", file=sys.stderr)

            return self._supervisor.finish(overflow, show)

    def _keep(self, overflow: Overflow) -> Journal:
        """Put on a disk what is only in memory, if need be by moving the whole journal."""
        journal = self.writer.journal
        with suppress(OSError):
            _write_down(overflow, journal)
            return journal
        with _spare_journal(journal.folder.name) as spare:
            if journal.folder.is_dir():
                shutil.copytree(journal.folder, spare.folder)
            _write_down(overflow, spare)
        journal.empty()
        journal.remove_if_emptied()
        return spare

    def _say_what_is_left(self, journal: Journal) -> None:
        if left := journal.events_left():
            checkpoints = checkpoints_left(journal)
            self._notices.warn(
                f"{'Offline: ' if self._offline else ''}{left} events, {checkpoints} of them "
                f"checkpoints, are not yet in {self.destination}. To send them, run: "
                f"{sync_command(journal.folder)}"
            )
