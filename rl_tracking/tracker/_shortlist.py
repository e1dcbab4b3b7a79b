"""One env's shortlist on the local disk: the checkpoints that its playoff will choose from.

index.json   the candidates, oldest first
KEY/         a candidate's files; on the disk of Tune's storage, hard links to Tune's

The index is written at each change, since Tune's saved state can be many seconds old.
"""

import json
import math
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from rl_tracking._notices import Notices
from rl_tracking.delivery import bytes_in, link_tree, write_atomically
from rl_tracking.policy import kind_of
from rl_tracking.scores import Score
from rl_tracking.tracker._candidates import SHORTLIST_SIZE, Candidate, Candidates
from rl_tracking.tracker._sink import CheckpointWriter
from rl_tracking.tracker._trial import CheckpointRef

_INDEX = "index.json"
_SHARE_OF_THE_DISK = 0.25
# Unscored weights are saved again once training has gone this much further.
_GROWTH = 1.05


@dataclass(frozen=True)
class ShortlistPlace:
    """Where a sweep's shortlists go, and how many bytes each may take."""

    folder: Path
    most_bytes: float
    is_on_standby: bool = False  # Until the opponents change, it keeps only what is saved anyway.


@dataclass(frozen=True)
class Shortlisted:
    """A checkpoint of a shortlist."""

    checkpoint: CheckpointRef
    score: Score | None
    key: str
    folder: Path


class _Allowance:
    """The seconds that checkpoints for the shortlist alone may take: a few, and then a share."""

    def __init__(self, grace_s: float, share: float) -> None:
        self.latest_s = 0.0  # What the latest checkpoint took, whatever it was for
        self.spent_s = 0.0
        self._grace_s, self._share = grace_s, share

    def covers_another(self, elapsed_s: float, part: float) -> bool:
        return self.spent_s + self.latest_s <= part * (self._grace_s + self._share * elapsed_s)


class Shortlist:
    """Says which checkpoints it wants, and keeps their files. It never raises."""

    def __init__(
        self,
        place: ShortlistPlace,
        ranking: str,
        keep_top_k: int | None,
        elapsed: Callable[[], float],
        notices: Notices,
    ) -> None:
        self.is_playable = True  # Until a checkpoint is none of RLlib's new stack
        self.is_on_standby = place.is_on_standby
        self._folder, self._most_bytes = place.folder / ranking, place.most_bytes
        self._elapsed, self._notices = elapsed, notices
        self._candidates = Candidates(SHORTLIST_SIZE, keep_top_k)
        self._checkpoint_bytes = 0
        self._copying = _Allowance(2, 0.02)  # Holds up the driver
        self._saving = _Allowance(10, 0.03)  # Holds up one trial
        self._asked_at: dict[str, float] = {}  # By run, while its trial is open
        self._saved: dict[str, int] = {}  # By lineage, the latest iteration
        with notices.guard("reading the playoff's shortlist"):
            self._read()

    def _read(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            stored = [
                Candidate(**each) for each in json.loads((self._folder / _INDEX).read_bytes())
            ]
            for candidate in stored:
                self._checkpoint_bytes = bytes_in(self._folder / candidate.key)
                if self._checkpoint_bytes == candidate.facts["bytes"]:
                    self._candidates.kept.append(candidate)
        self.is_on_standby &= not any(candidate.era for candidate in self._candidates.kept)
        whole = {candidate.key for candidate in self._candidates.kept}
        for folder in self._folder.glob("*/"):
            if folder.name not in whole:
                shutil.rmtree(folder, ignore_errors=True)

    def note_score(self, checkpoint: CheckpointRef, score: Score) -> None:
        self._candidates.note_score(checkpoint.lineage, score.merit)
        self.is_on_standby &= not score.era

    @property
    def worst_merit(self) -> float:
        return self._candidates.worst

    def forget(self, checkpoint: CheckpointRef) -> None:
        """Drop what is known of a trial that has ended with this checkpoint."""
        self._candidates.forget(checkpoint.lineage)
        self._asked_at.pop(checkpoint.run, None)
        self._saved.pop(checkpoint.lineage, None)

    def asks_for(self, checkpoint: CheckpointRef, score: Score | None, *, is_last: bool) -> bool:
        """Whether these weights are worth a save. It is told of every result."""
        self._asked_at[checkpoint.run] = time.monotonic()
        if len(self._candidates.kept) > (room := self._room()):
            self._change(room)
        is_due = checkpoint.iteration >= _GROWTH * self._saved.get(checkpoint.lineage, 0)
        return bool(score or is_last or is_due) and self.takes(checkpoint, score, is_last=is_last)

    def takes(self, checkpoint: CheckpointRef, score: Score | None, *, is_last: bool) -> bool:
        """Whether weights would get a place, and there is time to fetch them."""
        elapsed, part = self._elapsed(), 1 if score else 0.5  # Scored weights come first.
        has_time = all(each.covers_another(elapsed, part) for each in (self._copying, self._saving))
        if self.is_on_standby:
            return False
        return (is_last or has_time) and self._admits(self._candidate(checkpoint, score))

    def _candidate(self, checkpoint: CheckpointRef, score: Score | None) -> Candidate:
        key, merit = checkpoint.key(score), score.merit if score else None
        candidate = self._candidates.new(key, checkpoint.lineage, merit)
        candidate.iteration = checkpoint.iteration
        if score:
            candidate.era, candidate.recency = score.era, score.recency
        return candidate

    def _admits(self, candidate: Candidate) -> bool:
        is_new = all(kept.key != candidate.key for kept in self._candidates.kept)
        if (room := self._room()) > len(self._candidates.kept):
            return is_new
        return is_new and candidate in self._candidates.by_need(candidate)[:room]

    def _room(self) -> int:
        """How many checkpoints fit. A playoff needs two, but a full disk comes first."""
        if not (self.is_playable and (size := self._checkpoint_bytes)):
            return SHORTLIST_SIZE if self.is_playable else 0
        on_disk = math.inf
        with suppress(OSError):
            if (disk := shutil.disk_usage(self._folder)).total:
                on_disk = _SHARE_OF_THE_DISK * (disk.free / size + len(self._candidates.kept))
        return int(min(SHORTLIST_SIZE, on_disk, max(2, self._most_bytes / size)))

    def note_cost(self, checkpoint: CheckpointRef, began: float, *, is_extra: bool) -> None:
        """Note that a checkpoint, whose copying `began` then, is on the local disk."""
        trials = max(1, len(self._asked_at))
        self._saving.latest_s = (began - self._asked_at.get(checkpoint.run, began)) / trials
        self._copying.latest_s = time.monotonic() - began
        for allowance in (self._copying, self._saving) if is_extra else ():
            allowance.spent_s += allowance.latest_s

    def put(self, checkpoint: CheckpointRef, score: Score | None, write: CheckpointWriter) -> None:
        """Keep a checkpoint if it gets a place."""
        if not self._admits(candidate := self._candidate(checkpoint, score)):
            return
        folder, self._saved[checkpoint.lineage] = self._folder / candidate.key, checkpoint.iteration
        with self._notices.guard("keeping a checkpoint for the playoff"):
            try:
                self._folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                folder.mkdir(parents=True, exist_ok=True)
                write(folder)
                self._checkpoint_bytes = bytes_in(folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            self.is_playable = kind_of(folder) == "new-stack"
            tags = score.to_tags() if score else {}
            candidate.facts = {
                "checkpoint": asdict(checkpoint),
                "score": tags,
                "bytes": self._checkpoint_bytes,
            }
            self._change(self._room(), candidate)

    def put_linked(self, checkpoint: CheckpointRef, score: Score | None, source: Path) -> None:
        self.put(checkpoint, score, lambda folder: link_tree(source, folder))

    def _change(self, room: int, *newer: Candidate) -> None:
        for leaving in self._candidates.trim(room, *newer):
            shutil.rmtree(self._folder / leaving.key, ignore_errors=True)
        with suppress(OSError):  # On a full disk, only a restore misses the newest.
            write_atomically(self._folder / _INDEX, list(map(vars, self._candidates.kept)))

    def entrants(self) -> tuple[list[Shortlisted], list[int], Shortlisted | None]:
        """The most promising first; their positions in the order of their need; and the newest."""
        by_key = {
            each.key: Shortlisted(
                CheckpointRef(**each.facts["checkpoint"]),
                Score.from_tags(each.facts["score"]),
                each.key,
                self._folder / each.key,
            )
            for each in self._candidates.kept
        }
        promising = self._candidates.by_promise()
        by_need = [promising.index(candidate) for candidate in self._candidates.by_need()]
        newest = next(reversed(by_key.values()), None)
        return [by_key[candidate.key] for candidate in promising], by_need, newest
