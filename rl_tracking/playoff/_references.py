"""Weights that RLlib has measured and that were not picked for their score, kept for the check."""

import json
import math
import shutil
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from rl_tracking.delivery import link_tree, write_atomically
from rl_tracking.results import Result, lookup
from rl_tracking.scores import Score
from rl_tracking.selection import Sample
from rl_tracking.tracking import CheckpointRef

_INDEX = "index.json"
_KEPT = 2
_GROWTH = 1.25  # The next is due once the sweep has this many times the scores.
_FEWEST_OF_ONE_POLICY = 10  # Fewer training episodes may well have begun under earlier weights.


@dataclass(frozen=True)
class Reference:
    """A checkpoint, and what RLlib measured of it."""

    checkpoint: CheckpointRef
    score: Score
    sample: Sample
    folder: Path


class References:
    """The latest two that a schedule has picked. It cannot know their scores."""

    def __init__(self, folder: Path) -> None:
        self.kept: list[Reference] = []  # Oldest first
        self._folder = folder
        self._scores, self._due_at = 0, 0.0
        self._wanted: dict[str, tuple[int, Sample]] = {}  # By lineage, with the iteration
        self._ranges: dict[str, tuple[float, float]] = {}  # By lineage, of its last episodes
        with suppress(OSError, ValueError, TypeError):
            for checkpoint, tags, sample, key in json.loads((folder / _INDEX).read_text()):
                if (score := Score.from_tags(tags)) and (folder / key).is_dir():
                    facts = CheckpointRef(**checkpoint), score, Sample(**sample)
                    self.kept.append(Reference(*facts, folder / key))

    def note_score(
        self,
        lineage: str,
        score: Score,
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
            std = (own[1] - own[0]) / 3
        if _is_exact(score, result) and not math.isnan(low):
            sample = Sample(score.value, score.episodes or 1, std)
        else:
            ends = min(own[0], before[0]), max(own[1], before[1])
            sample = Sample(score.value, score.episodes or 1, std, *ends)
        self._wanted[lineage] = earner.iteration, sample

    def wants(self, checkpoint: CheckpointRef) -> bool:
        wanted = self._wanted.get(checkpoint.lineage)
        return wanted is not None and wanted[0] == checkpoint.iteration

    def put(self, checkpoint: CheckpointRef, score: Score, source: Path) -> None:
        _, sample = self._wanted.pop(checkpoint.lineage)
        folder = self._folder / checkpoint.key(score)
        if any(each.folder == folder for each in self.kept):  # A restore has repeated it.
            return
        link_tree(source, folder)
        self.kept.append(Reference(checkpoint, score, sample, folder))
        self._due_at = _GROWTH * self._scores
        self.trim(_KEPT)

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


def _is_exact(score: Score, result: Result) -> bool:
    """Whether the score's episodes were all played by one set of weights."""
    if "/episode_" in score.objective.metric:  # RLlib's own is smoothed over earlier weights.
        return False
    if score.source == "evaluation":
        return True
    # With more than one call, the weights changed while the episodes were played.
    is_one_policy = lookup(result, "num_training_step_calls_per_iteration") == 1
    return is_one_policy and (score.episodes or 0) >= _FEWEST_OF_ONE_POLICY
