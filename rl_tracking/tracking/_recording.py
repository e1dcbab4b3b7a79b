"""What all parts of one sweep share: its options, its state, its notices and its open journal."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from rl_tracking.delivery import (
    Annotate,
    Best,
    Event,
    Journal,
    Session,
    Sweep,
    Upload,
    default_root,
)
from rl_tracking.tracking._options import TrackingOptions
from rl_tracking.tracking._state import SweepState
from rl_tracking.tracking.checkpoints._packing import SweepPacker
from rl_tracking.utils.files import Files, write_files
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.secrets import mask_known

SMALL_FILES = 2**18  # In bytes
Fill = Callable[[Path], object]  # Puts files into the given folder.


class Recording:
    """A sweep that is being recorded to `state.destination`.

    One that `is_live` is of this program's own training. So its checkpoints are no stranger's, and
    its versions carry the user's code.
    """

    def __init__(
        self,
        options: TrackingOptions,
        state: SweepState,
        notices: Notices,
        sweep: Sweep,
        *,
        is_live: bool,
        folder: Path | None = None,
    ) -> None:
        assert state.destination
        self.options = options
        self.state = state
        self.notices = notices
        self.sweep = sweep
        self.destination = state.destination
        self.is_live = is_live
        self.user_tags: dict[str, str] = {}  # None of ours replaces one of these.
        self.rewrite: Callable[[Event], Event] | None = None  # Changes each event on its way
        self.session = Session(
            folder or _journal_folder(options, state),
            self.destination,
            sweep,
            secrets=options.own_secrets,
            offline=options.offline,
            drain_timeout=options.drain_timeout,
            notices=notices,
        )
        self.writer = self.session.writer
        self.journal = self.writer.journal
        state.journal = str(self.journal.folder)
        packs = is_live and options.keep_top_k != 0 and (options.save_code or options.code_paths)
        self.packer = SweepPacker(options, notices) if packs else None
        self._began = time.monotonic() - state.seconds

    def elapsed(self) -> float:
        """The seconds that the sweep has trained."""
        return time.monotonic() - self._began

    def model_name(self, other_env: str | None) -> str | None:
        """None if it is named after an experiment whose name only MLflow knows."""
        return next(iter(self.model_names(other_env)), None)

    def model_names(self, other_env: str | None) -> list[str]:
        """Those among which the sender chooses; see `Sweep.models_for`."""
        destination = self.destination
        experiment = None if destination.joins_outer_run else destination.experiment_name
        if not (experiment or self.sweep.model):
            return []
        return self.sweep.models_for(destination.host.without_folder(experiment or ""), other_env)

    def append(self, event: Event) -> None:
        if self.rewrite:
            event = self.rewrite(event)
        if self.user_tags and isinstance(event, Annotate | Best):
            event.tags = {tag: self.user_tags.get(tag, text) for tag, text in event.tags.items()}
        self.writer.append(event)

    def stage_masked(self, fill: Fill, secrets: Collection[str]) -> str:
        """Put files into the journal without these secrets. The sender looks for others."""

        def fill_and_mask(folder: Path) -> None:
            fill(folder)
            mask_known(folder, secrets)

        return self.writer.stage(fill_and_mask).name

    def upload(self, run: str, fill: Fill, secrets: Collection[str]) -> None:
        self.append(Upload(run, self.stage_masked(fill, secrets)))

    def upload_files(self, run: str, files: Files, secrets: Collection[str]) -> None:
        """Add files to a run's artifacts. Small ones wait for space if the disk is full."""
        send = partial(self.upload, run, partial(write_files, files), secrets)
        if sum(map(len, files.values())) <= SMALL_FILES:
            self.writer.now_or_later(f"{run}/{next(iter(files))}", send)
        else:
            send()


def _journal_folder(options: TrackingOptions, state: SweepState) -> Path:
    """The journal's folder. A restore appends to what is unsent, even in a spare folder."""
    with suppress(OSError):
        if state.journal and Journal(Path(state.journal)).exists():
            return Path(state.journal)
    return Path(options.journal_dir or default_root()) / state.key
