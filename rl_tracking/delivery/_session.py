"""One stretch of training: a journal being written, and its sender."""

import shlex
import tempfile
from collections.abc import Mapping
from pathlib import Path

from rl_tracking._notices import Notices
from rl_tracking.delivery._destination import Destination
from rl_tracking.delivery._journal import Journal
from rl_tracking.delivery._supervisor import Supervisor
from rl_tracking.delivery._writer import JournalWriter


def _open_writer(folder: Path, destination: Destination, notices: Notices) -> JournalWriter:
    journal = Journal(folder)
    if (writer := JournalWriter.open(journal, notices, timeout=10)) is None:
        raise OSError("another process is writing to it")
    try:
        if journal.exists():
            # A restore appends to what is unsent, so that its events arrive after the kill's.
            journal.destination()
            writer.unlink_from_tune()
        journal.write_header(destination)
    except Exception:
        writer.close()
        raise
    return writer


class Session:
    def __init__(
        self,
        folder: Path,
        destination: Destination,
        *,
        secrets: Mapping[str, str],
        offline: bool,
        drain_timeout: float,
        notices: Notices,
    ) -> None:
        try:
            self.writer = _open_writer(folder, destination, notices)
        except Exception as error:
            spare = Path(tempfile.mkdtemp(prefix="rl-tracking-")) / folder.name
            notices.warn(f"Cannot use the journal {folder} ({error}), so it goes to {spare}.")
            self.writer = _open_writer(spare, destination, notices)
        self._destination = destination
        self._notices = notices
        self._offline = offline
        self._supervisor = None
        if not offline:
            with notices.guard("starting the sender"):
                self._supervisor = Supervisor(self.writer.journal, secrets, drain_timeout, notices)

    def close(self, *, quiet: bool = False) -> None:
        try:
            self.writer.close()
            if self._supervisor:
                self._supervisor.finish()
        finally:
            journal = self.writer.journal
            if not quiet and (left := journal.events_left()):
                checkpoints = sum(
                    line.startswith(b'{"event":"Register"')
                    for line, _, _ in journal.lines("files", journal.cursor("files"))
                )
                self._notices.warn(
                    f"{'Offline: ' if self._offline else ''}{left} events, {checkpoints} of them "
                    f"checkpoints, are not yet in {self._destination}. To send them, run: "
                    f"rl-tracking sync {shlex.quote(str(journal.folder))}"
                )
