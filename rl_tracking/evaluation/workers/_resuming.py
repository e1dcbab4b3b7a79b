"""The episodes of an evaluation that has not ended, on disk, so that it can go on."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from rl_tracking.errors import CheckpointError
from rl_tracking.evaluation.episodes._episode import Cast, Episode, Place
from rl_tracking.evaluation.workers._batch import Batch, Played, Result
from rl_tracking.utils.notices import Notices
from rl_tracking.utils.text import digest


class Unfinished:
    """One file, with a line for each batch. It goes when its evaluation ends."""

    def __init__(self, file: Path, *, resume: bool) -> None:
        self.file, self.reused, self.is_verified = file, 0, False
        self._notices = Notices()
        self._kept: dict[str, tuple[str, Played]] = {}
        if not resume:
            self.remove()
        with suppress(OSError):
            for line in file.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # Torn by a kill, so it is played again
                    name, files, episodes, place, cast, slots = json.loads(line)
                    episodes = [Episode(*fields) for fields in episodes]
                    self._kept[name] = files, Played(episodes, Place(*place), Cast(*cast), slots)

    def find(self, name: str, batch: Callable[[], Batch]) -> Played | None:
        """What was played under this name, if the checkpoints are still the same."""
        if (kept := self._kept.get(digest(name, 24))) is None:
            return None
        try:
            return kept[1] if kept[0] == _files_of(batch()) else None
        except CheckpointError:
            return None

    def verify(self, samples: Sequence[tuple[Played, Result | None]]) -> bool:
        """Whether some batches began the same when they were played again. If not, all go."""
        self.is_verified = all(
            isinstance(again, Played)
            and json.dumps(again.episodes) == json.dumps(kept.episodes[: len(again.episodes)])
            for kept, again in samples
        )
        if not self.is_verified:
            self._kept = {}
            self.remove()
        return self.is_verified

    def add(self, name: str, batch: Batch, played: Played) -> None:
        facts = played.episodes, played.place, played.cast, played.slots
        line = json.dumps([digest(name, 24), _files_of(batch), *facts])
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with self.file.open("a", encoding="utf-8") as file:
                file.write(f"\n{line}")  # The break comes first, to end a torn line.
        except OSError as error:
            self._notices.warn(f"finished episodes cannot be kept for resuming: {error}", "write")

    def remove(self) -> None:
        with suppress(OSError):
            self.file.unlink()


def _files_of(batch: Batch) -> str:
    parcels = batch.parcel, batch.venue, batch.opponent and batch.opponent.parcel
    return digest(" ".join(parcel.key for parcel in parcels if parcel), 24)
