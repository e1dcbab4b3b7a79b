"""One env's shortlist on the local disk: the checkpoints that its playoff will choose from.

index.json   the candidates, oldest first
KEY/         a candidate's files; on the disk of Tune's storage, hard links to Tune's
references/  the checkpoints for the check against RLlib, with an index of their own

The index is written at each change, since Tune's saved state can be many seconds old.

A restore on another machine starts a new list, which the staged version joins.
"""

import json
import math
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from rl_tracking.playoff._entries import SHORTLIST_SIZE, Entries, Entry
from rl_tracking.policy import kind_of
from rl_tracking.results import Result, lookup
from rl_tracking.scores import Measurement
from rl_tracking.selection import Sample, deviation_from_range
from rl_tracking.tracking import CheckpointRef, SaveTime
from rl_tracking.utils.disk import room_for
from rl_tracking.utils.files import bytes_in, link_tree, write_atomically
from rl_tracking.utils.notices import Notices

_INDEX = "index.json"
_STORED = ("key", "lineage", "nearby", "awaited", "facts", "iteration")  # Of an entry
_REFERENCES_KEPT = 2
_REFERENCE_GROWTH = 1.25  # The next is due once the sweep has this many times the scores.
_FEWEST_OF_ONE_POLICY = 10  # Fewer training episodes may well have begun under earlier weights.
_REFERENCES = "references"
# Unscored weights are saved again once training has gone this much further.
_GROWTH = 1.05


@dataclass(frozen=True)
class Reference:
    """A checkpoint, and what RLlib measured of it."""

    checkpoint: CheckpointRef
    score: Measurement
    sample: Sample
    folder: Path


class References:
    """The latest two that a schedule has picked for the check. It cannot know their scores."""

    def __init__(self, folder: Path) -> None:
        self.kept: list[Reference] = []  # Oldest first
        self._folder = folder
        self._scores, self._due_at = 0, 0.0
        self._wanted: dict[str, tuple[int, Sample]] = {}  # By lineage, with the iteration
        self._ranges: dict[str, tuple[float, float]] = {}  # By lineage, of its last episodes
        with suppress(OSError, ValueError, TypeError):
            for checkpoint, tags, sample, key in json.loads((folder / _INDEX).read_text()):
                score = Measurement.from_tags(tags)
                if score and (folder / key).is_dir():
                    facts = CheckpointRef(**checkpoint), score, Sample(**sample)
                    self.kept.append(Reference(*facts, folder / key))

    def note_score(
        self,
        lineage: str,
        score: Measurement,
        earner: CheckpointRef | None,
        result: Result,
        has_time: bool,
    ) -> None:
        self._scores += 1
        stem = score.objective.metric.removesuffix("_mean")
        low, high, std = (_number(result, f"{stem}_{name}") for name in ("min", "max", "std"))
        own = min(score.value, low), max(score.value, high)  # A NaN loses both.
        before, self._ranges[lineage] = self._ranges.get(lineage, own), own
        self._wanted.pop(lineage, None)
        if earner is None or self._scores < self._due_at or not (has_time or not self.kept):
            return
        if math.isnan(std):
            std = deviation_from_range(own[1] - own[0], score.episodes or 1)
        if _is_exact(score, result) and not math.isnan(low):
            sample = Sample(score.value, score.episodes or 1, std)
        else:
            ends = min(own[0], before[0]), max(own[1], before[1])
            sample = Sample(score.value, score.episodes or 1, std, *ends)
        self._wanted[lineage] = earner.iteration, sample

    def wants(self, checkpoint: CheckpointRef) -> bool:
        wanted = self._wanted.get(checkpoint.lineage)
        return wanted is not None and wanted[0] == checkpoint.iteration

    def put(self, checkpoint: CheckpointRef, score: Measurement, source: Path) -> None:
        _, sample = self._wanted.pop(checkpoint.lineage)
        folder = self._folder / checkpoint.key(score)
        if any(each.folder == folder for each in self.kept):  # A restore has repeated it.
            return
        link_tree(source, folder)
        self.kept.append(Reference(checkpoint, score, sample, folder))
        self._due_at = _REFERENCE_GROWTH * self._scores
        self.trim(_REFERENCES_KEPT)

    def trim(self, room: int) -> None:
        while len(self.kept) > room:
            shutil.rmtree(self.kept.pop(0).folder, ignore_errors=True)
        index = [
            [asdict(r.checkpoint), r.score.to_tags(), asdict(r.sample), r.folder.name]
            for r in self.kept
        ]
        with suppress(OSError):
            write_atomically(self._folder / _INDEX, index)

    def forget(self, lineage: str) -> None:
        self._wanted.pop(lineage, None)
        self._ranges.pop(lineage, None)


def _number(result: Result, key: str) -> float:
    value = lookup(result, key)
    return math.nan if value is None else value


def _is_exact(score: Measurement, result: Result) -> bool:
    """Whether the score's episodes were all played by one set of weights."""
    if "/episode_" in score.objective.metric:  # RLlib's own is smoothed over earlier weights.
        return False
    if score.source == "evaluation":
        return True
    # With more than one call, the weights changed while the episodes were played.
    is_one_policy = lookup(result, "num_training_step_calls_per_iteration") == 1
    return is_one_policy and (score.episodes or 0) >= _FEWEST_OF_ONE_POLICY


@dataclass(frozen=True)
class Shortlisted:
    """A checkpoint of a shortlist."""

    checkpoint: CheckpointRef
    score: Measurement | None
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
        self._entries = Entries(SHORTLIST_SIZE, keep_top_k)
        self._checkpoint_bytes = 0
        self._saved: dict[str, int] = {}  # By lineage, the latest iteration
        with notices.guard("reading the checkpoints that were kept for the playoff"):
            self._read()

    def _read(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):
            for stored in json.loads((self._folder / _INDEX).read_bytes()):
                fields = {name: stored[name] for name in _STORED if name in stored}
                entry = Entry(score=Measurement.from_tags(stored["facts"]["score"]), **fields)
                self._checkpoint_bytes = bytes_in(self._folder / entry.key)
                if self._checkpoint_bytes == entry.facts["bytes"]:
                    self._entries.kept.append(entry)
        whole = {_REFERENCES, *(entry.key for entry in self._entries.kept)}
        for folder in self._folder.glob("*/"):
            if folder.name not in whole:
                shutil.rmtree(folder, ignore_errors=True)

    def note_score(
        self, lineage: str, score: Measurement, earner: CheckpointRef | None, result: Result
    ) -> None:
        """Note each score, with the weights that earned it if they are known."""
        self._entries.note_score(lineage, score.merit)
        earner = earner if self._room() else None
        self.references.note_score(lineage, score, earner, result, self._save_time.covers_another())

    @property
    def worst_merit(self) -> float:
        return self._entries.worst

    @property
    def is_empty(self) -> bool:
        return not self._entries.kept

    def forget(self, lineage: str) -> None:
        """Drop what is known of a trial that has ended."""
        self._entries.forget(lineage)
        self.references.forget(lineage)
        self._saved.pop(lineage, None)

    def asks_for(
        self, checkpoint: CheckpointRef, score: Measurement | None, *, is_last: bool
    ) -> bool:
        """Whether these weights are worth a save. It is told of every result."""
        room = self._room()
        if len(self._entries.kept) > room:
            self._change(room)
        is_due = checkpoint.iteration >= _GROWTH * self._saved.get(checkpoint.lineage, 0)
        return bool(score or is_last or is_due) and self.takes(checkpoint, score, is_last=is_last)

    def takes(self, checkpoint: CheckpointRef, score: Measurement | None, *, is_last: bool) -> bool:
        """Whether weights would get a place, and there is time to fetch them."""
        if self.references.wants(checkpoint):
            return True
        has_time = self._save_time.covers_another(1 if score else 0.5)  # Scored weights come first.
        return (is_last or has_time) and self._admits(self._entry(checkpoint, score))

    def _entry(self, checkpoint: CheckpointRef, score: Measurement | None) -> Entry:
        key = checkpoint.key(score)
        return self._entries.new(key, checkpoint.lineage, score, checkpoint.iteration)

    def _admits(self, entry: Entry) -> bool:
        is_new = all(kept.key != entry.key for kept in self._entries.kept)
        room = self._room()
        if room > len(self._entries.kept):
            return is_new
        return is_new and entry in self._entries.by_need(entry)[:room]

    def _room(self) -> int:
        """How many checkpoints fit. A playoff needs two, but a full disk comes first."""
        size = self._checkpoint_bytes
        if not (self.is_playable and size):
            return SHORTLIST_SIZE if self.is_playable else 0
        on_disk = room_for(self._folder, size, held=len(self._entries.kept))
        return int(min(SHORTLIST_SIZE, on_disk, max(2, self._most_bytes / size)))

    def put(self, checkpoint: CheckpointRef, score: Measurement | None, source: Path) -> None:
        """Keep links to a checkpoint's files if it gets a place, or serves as a reference."""
        with self._notices.guard("keeping a checkpoint for the playoff"):
            self.is_playable = self.is_playable and kind_of(source) == "new-stack"
            if not self.is_playable:
                self._change(0)
                return
            self._folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            if score and self.references.wants(checkpoint):
                self.references.put(checkpoint, score, source)
            entry = self._entry(checkpoint, score)
            if not self._admits(entry):
                return
            folder = self._folder / entry.key
            self._saved[checkpoint.lineage] = checkpoint.iteration
            try:
                link_tree(source, folder)
                self._checkpoint_bytes = bytes_in(folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            tags = score.to_tags() if score else {}
            entry.facts = {
                "checkpoint": asdict(checkpoint),
                "score": tags,
                "bytes": self._checkpoint_bytes,
            }
            self._change(self._room(), entry)

    def _change(self, room: int, *newer: Entry) -> None:
        for leaving in self._entries.trim(room, *newer):
            shutil.rmtree(self._folder / leaving.key, ignore_errors=True)
        if room < len(self.references.kept):
            self.references.trim(room)
        with suppress(OSError):  # On a full disk, only a restore misses the newest.
            index = [{name: getattr(each, name) for name in _STORED} for each in self._entries.kept]
            write_atomically(self._folder / _INDEX, index)

    def entrants(self) -> tuple[list[Shortlisted], list[int], Shortlisted | None]:
        """The most promising first; their positions in the order of their need; and the newest."""
        by_key = {
            each.key: Shortlisted(
                CheckpointRef(**each.facts["checkpoint"]),
                each.score,
                each.key,
                self._folder / each.key,
            )
            for each in self._entries.kept
        }
        promising = self._entries.by_promise()
        by_need = [promising.index(entry) for entry in self._entries.by_need()]
        newest = next(reversed(by_key.values()), None)
        return [by_key[entry.key] for entry in promising], by_need, newest
