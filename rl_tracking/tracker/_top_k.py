"""The sweep's top k checkpoints, and their Register events."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl_tracking import flavor
from rl_tracking._text import digest
from rl_tracking.delivery import JournalWriter, Register, Staged, bytes_in
from rl_tracking.results import Reading
from rl_tracking.tracker._options import TrackingOptions

CheckpointWriter = Callable[[Path], object]  # Puts a checkpoint's files into the given folder.


@dataclass(frozen=True)
class CheckpointRef:
    """A trial's weights after one iteration."""

    run: str
    exploits: int  # After PBT copies another trial, iteration numbers come round again.
    iteration: int
    tags: dict[str, str]

    def key(self, score: Reading | None) -> str:
        # A retry that repeats an iteration with the same score adds no version.
        value = score and score.value
        return digest(f"{self.run} {self.exploits} {self.iteration} {value!r}", 24)


class TopK:
    """The registry has the last word on the top k. This copy spares saving what cannot enter it."""

    def __init__(
        self, options: TrackingOptions, sweep: str, writer: JournalWriter, entries: list[list[Any]]
    ) -> None:
        self._options = options
        self._sweep = sweep
        self._writer = writer
        self._descriptions: dict[str, dict[str, Any]] = {}
        # [merit or None, key, staged folder], best first. Without a limit, the best alone.
        self.entries = entries

    def _merit(self, score: Reading) -> float:
        return score.value if self._options.mode == "max" else -score.value

    def _place(self, score: Reading) -> int:
        merit = self._merit(score)
        return sum(entry[0] is not None and entry[0] >= merit for entry in self.entries)

    def admits(self, score: Reading) -> bool:
        keep = self._options.keep_top_k
        return keep is None or self._place(score) < keep

    @property
    def best_score(self) -> float | None:
        if not self.entries or (merit := self.entries[0][0]) is None:
            return None
        return float(merit if self._options.mode == "max" else -merit)

    def put(self, weights: CheckpointRef, score: Reading | None, staged: Staged) -> None:
        options, key = self._options, weights.key(score)
        if any(entry[1] == key for entry in self.entries):
            staged.remove()
            return
        if weights.run not in self._descriptions:
            self._descriptions[weights.run] = flavor.describe_checkpoint(staged.folder)
        # Without scores, the newest comes first.
        place = self._place(score) if score else sum(e[0] is not None for e in self.entries)
        self._writer.append(
            Register(
                run=weights.run,
                staged=staged.name,
                key=key,
                sweep=self._sweep,
                model=options.model_name,
                path=f"checkpoints/iteration_{weights.iteration:06d}_{key[:6]}",
                tags=_score_tags(score, options.mode) | weights.tags,
                description=self._descriptions[weights.run],
                keep=options.keep_top_k,
                stage=options.stage if score and place == 0 else None,
                seal=staged.seal(),
                size=bytes_in(staged.folder),
            )
        )
        self.entries.insert(place, [self._merit(score) if score else None, key, staged.name])
        if len(self.entries) > (options.keep_top_k or 1):
            displaced = self.entries.pop()
            if options.keep_top_k:
                Staged(self._writer.journal, displaced[2]).discard()

    def forget(self, run: str) -> None:
        self._descriptions.pop(run, None)


def _score_tags(score: Reading | None, mode: str) -> dict[str, str]:
    if score is None:
        return {}
    tags = {
        "score": repr(score.value),
        "score_metric": score.metric,
        "score_mode": mode,
        "score_source": score.source,
    }
    return tags if score.episodes is None else tags | {"score_episodes": str(score.episodes)}
