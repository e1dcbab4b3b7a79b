"""Events that MLflow will not take go into a journal of their own, beside the sweep's."""

import shutil
import threading
import uuid
from contextlib import suppress

from rl_tracking._notices import Notices
from rl_tracking.delivery._destination import Destination
from rl_tracking.delivery._events import Annotate, Event, Log, Register, Upload, encode, lane_of
from rl_tracking.delivery._journal import REJECTED_SUFFIX, Journal
from rl_tracking.delivery._writer import link_tree
from rl_tracking.results._secrets import masked

_MAX_REASONS = 1000


def _describe(event: Event) -> str:
    if isinstance(event, Log) and len(event.metrics) == 1:
        return f"the metric {next(iter(event.metrics))!r}"
    if isinstance(event, Annotate) and len(names := [*event.params, *event.tags]) == 1:
        return f"the {'param' if event.params else 'tag'} {names[0]!r}"
    if isinstance(event, Register):
        return f"the checkpoint {event.path}"
    return f"an event ({type(event).__name__})"


class Rejected:
    def __init__(self, source: Journal, destination: Destination, notices: Notices) -> None:
        name = f"{source.folder.name.partition('.')[0]}.{uuid.uuid4().hex[:6]}{REJECTED_SUFFIX}"
        self.journal = Journal(source.folder.with_name(name))
        self.count = 0
        self._source = source
        self._destination = destination
        self._notices = notices
        self._reasons: set[str] = set()
        self._lock = threading.Lock()

    def add(self, event: Event, error: Exception) -> None:
        what = _describe(event)
        reason = f"{what}: {masked(str(error))[:500]}"
        self._append(self.journal.segment_path(lane_of(event), 1).name, encode(event), reason)
        if isinstance(event, Upload | Register):
            with suppress(FileNotFoundError, ValueError, shutil.Error):
                link_tree(self._source.staged(event.staged), self.journal.staged(event.staged))
        self._notices.warn(
            f"MLflow rejected {reason}. The rest is still sent. What it rejects is set aside in "
            f"{self.journal.folder}; `rl-tracking sync` with that folder tries again.",
            f"rejected {what[:9]}",
        )

    def add_unreadable(self, line: bytes) -> None:
        self._append("unreadable.txt", line + b"\n", "a damaged line: see unreadable.txt")
        self._notices.warn(
            f"The journal has a damaged line. It is set aside in {self.journal.folder}, and the "
            "rest is sent.",
            "unreadable line",
        )

    def _append(self, file_name: str, line: bytes, reason: str) -> None:
        with self._lock:
            if not self.journal.exists():
                self.journal.folder.mkdir(exist_ok=True, mode=0o700)
                self.journal.write_header(self._destination)
            with (self.journal.folder / file_name).open("ab") as file:
                file.write(line)
            if reason not in self._reasons and len(self._reasons) < _MAX_REASONS:
                self._reasons.add(reason)
                with (self.journal.folder / "reasons.txt").open("a", encoding="utf-8") as file:
                    file.write(reason + "\n")
            self.count += 1
