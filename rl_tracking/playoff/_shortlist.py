"""One env's shortlist on the local disk: the checkpoints that its playoff will choose from.

index.json   the candidates, oldest first
KEY/         a candidate's files; on the disk of Tune's storage, hard links to Tune's
references/  the checkpoints for the check against RLlib, with an index of their own

The index is written at each change, since Tune's saved state can be many seconds old.
"""

import json
import math
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from rl_tracking.delivery import bytes_in, link_tree, write_atomically
from rl_tracking.playoff._candidates import SHORTLIST_SIZE, Candidate, Candidates
from rl_tracking.playoff._references import References
from rl_tracking.policy import kind_of
from rl_tracking.results import Result
from rl_tracking.scores import Score
from rl_tracking.tracking import CheckpointRef, SaveTime
from rl_tracking.utils.notices import Notices

_INDEX, _REFERENCES = "index.json", "references"
_SHARE_OF_THE_DISK = 0.25
# Unscored weights are saved again once training has gone this much further.
_GROWTH = 1.05


@dataclass(frozen=True)
class Shortlisted:
    """A checkpoint of a shortlist."""

    checkpoint: CheckpointRef
    score: Score | None
    key: str
    folder: Path


class Shortlist:
    """Says which checkpoints it wants, and keeps their files. It never raises."""

    def __init__(
        self,
        folder: Path,
        most_bytes: float,
        keep_top_k: int | None,
        notices: Notices,
        ranking: str,
        save_time: SaveTime,
    ) -> None:
        self.is_playable = True  # Until a checkpoint is none of RLlib's new stack
        self._folder, self._most_bytes = folder / ranking, most_bytes
        self._save_time, self._notices = save_time, notices
        self.references = References(self._folder / _REFERENCES)
        self._candidates = Candidates(SHORTLIST_SIZE, keep_top_k)
        self._checkpoint_bytes = 0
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
        whole = {_REFERENCES, *(candidate.key for candidate in self._candidates.kept)}
        for folder in self._folder.glob("*/"):
            if folder.name not in whole:
                shutil.rmtree(folder, ignore_errors=True)

    def note_score(
        self, lineage: str, score: Score, earner: CheckpointRef | None, result: Result
    ) -> None:
        """Note each score, with the weights that earned it if they are known."""
        self._candidates.note_score(lineage, score.merit)
        earner = earner if self._room() else None
        self.references.note_score(lineage, score, earner, result, self._save_time.covers_another())

    @property
    def worst_merit(self) -> float:
        return self._candidates.worst

    @property
    def is_empty(self) -> bool:
        return not self._candidates.kept

    def forget(self, lineage: str) -> None:
        """Drop what is known of a trial that has ended."""
        self._candidates.forget(lineage)
        self.references.forget(lineage)
        self._saved.pop(lineage, None)

    def asks_for(self, checkpoint: CheckpointRef, score: Score | None, *, is_last: bool) -> bool:
        """Whether these weights are worth a save. It is told of every result."""
        if len(self._candidates.kept) > (room := self._room()):
            self._change(room)
        is_due = checkpoint.iteration >= _GROWTH * self._saved.get(checkpoint.lineage, 0)
        return bool(score or is_last or is_due) and self.takes(checkpoint, score, is_last=is_last)

    def takes(self, checkpoint: CheckpointRef, score: Score | None, *, is_last: bool) -> bool:
        """Whether weights would get a place, and there is time to fetch them."""
        if self.references.wants(checkpoint):
            return True
        has_time = self._save_time.covers_another(1 if score else 0.5)  # Scored weights come first.
        return (is_last or has_time) and self._admits(self._candidate(checkpoint, score))

    def _candidate(self, checkpoint: CheckpointRef, score: Score | None) -> Candidate:
        key, merit = checkpoint.key(score), score.merit if score else None
        candidate = self._candidates.new(key, checkpoint.lineage, merit)
        candidate.iteration = checkpoint.iteration
        if score:
            candidate.era, candidate.recency = score.era, score.recency
            candidate.task = score.objective.task.name if score.objective.task else ""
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

    def put(self, checkpoint: CheckpointRef, score: Score | None, source: Path) -> None:
        """Keep links to a checkpoint's files if it gets a place, or serves as a reference."""
        with self._notices.guard("keeping a checkpoint for the playoff"):
            self.is_playable = self.is_playable and kind_of(source) == "new-stack"
            if not self.is_playable:
                self._change(0)
                return
            self._folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            if score and self.references.wants(checkpoint):
                self.references.put(checkpoint, score, source)
            if not self._admits(candidate := self._candidate(checkpoint, score)):
                return
            folder = self._folder / candidate.key
            self._saved[checkpoint.lineage] = checkpoint.iteration
            try:
                link_tree(source, folder)
                self._checkpoint_bytes = bytes_in(folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            tags = score.to_tags() if score else {}
            candidate.facts = {
                "checkpoint": asdict(checkpoint),
                "score": tags,
                "bytes": self._checkpoint_bytes,
            }
            self._change(self._room(), candidate)

    def _change(self, room: int, *newer: Candidate) -> None:
        for leaving in self._candidates.trim(room, *newer):
            shutil.rmtree(self._folder / leaving.key, ignore_errors=True)
        if room < len(self.references.kept):
            self.references.trim(room)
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
