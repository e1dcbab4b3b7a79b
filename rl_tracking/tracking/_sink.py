"""Where a tracker's events and files go."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from rl_tracking.delivery import Annotate, Best, Event, Staged, Upload
from rl_tracking.packing.withholding import mask_known
from rl_tracking.utils.files import Files, write_files

LONGEST_TAG = 5000
SMALL_FILES = 2**18  # In bytes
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

    def append_text(self, run: str, path: str, text: str) -> None: ...

    def send_text(self, run: str) -> None: ...


class UserTagsFirst:
    """A sink in which a tag that the user gave is never replaced by one of ours."""

    def __init__(self, sink: EventSink, tags: Mapping[str, str]) -> None:
        self._sink = sink
        self._tags = tags

    def append(self, event: Event) -> None:
        if isinstance(event, Annotate | Best):
            event.tags = {tag: self._tags.get(tag, text) for tag, text in event.tags.items()}
        self._sink.append(event)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sink, name)


def upload(sink: EventSink, run: str, fill: CheckpointWriter, secrets: Collection[str]) -> None:
    sink.append(Upload(run, stage_artifacts(sink, fill, secrets)))


def stage_artifacts(sink: EventSink, fill: CheckpointWriter, secrets: Collection[str]) -> str:
    """Put files into the journal without these secrets. The sender looks for others."""

    def fill_and_mask(folder: Path) -> None:
        fill(folder)
        mask_known(folder, secrets)

    return sink.stage(fill_and_mask).name


def upload_files(sink: EventSink, run: str, files: Files, secrets: Collection[str]) -> None:
    """Add files to a run's artifacts. Small ones wait for space if the disk is full."""
    send = partial(upload, sink, run, partial(write_files, files), secrets)
    if sum(map(len, files.values())) <= SMALL_FILES:
        sink.now_or_later(f"{run}/{next(iter(files))}", send)
    else:
        send()
