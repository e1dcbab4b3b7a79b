"""Where a tracker's events and files go."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from rl_tracking.delivery import Event, Staged

CheckpointWriter = Callable[[Path], object]  # Puts a checkpoint's files into the given folder.


class EventSink(Protocol):
    """What the tracker needs of a journal's writer, which documents each method."""

    def append(self, event: Event) -> None: ...

    def stage(self, write: CheckpointWriter, /) -> Staged: ...

    def discard(self, staged: str) -> None: ...

    def now_or_later(self, what: str, action: Callable[[], object]) -> None: ...

    def retry_postponed(self) -> None: ...

    def append_histograms(self, run: str, row: dict[str, Any]) -> None: ...

    def send_histograms(self, run: str) -> None: ...
