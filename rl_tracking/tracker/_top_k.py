"""The top k checkpoints of one of a sweep's envs, and their Register events."""

from dataclasses import dataclass
from typing import Any

from rl_tracking import flavor
from rl_tracking._text import digest
from rl_tracking.delivery import Register, Staged, bytes_in, ranking_key
from rl_tracking.scores import Score, merit, top_k
from rl_tracking.tracker._options import TrackingOptions
from rl_tracking.tracker._sink import EventSink
from rl_tracking.tracker._state import KeptCheckpoint, RankingState, SweepState


@dataclass(frozen=True)
class CheckpointRef:
    """Names a trial's weights after one iteration."""

    run: str
    exploits: int  # After PBT copies another trial, iteration numbers come round again.
    iteration: int
    tags: dict[str, str]

    def key(self, score: Score | None) -> str:
        # A retry that repeats an iteration with the same score adds no version.
        value = score and score.value
        return digest(f"{self.run} {self.exploits} {self.iteration} {value!r}", 24)


class TopK:
    """The driver's copy of a top k, which spares saving what cannot enter the registry's.

    Without a limit, it remembers the best alone.
    """

    def __init__(
        self, sweep: SweepState, ranking: RankingState, options: TrackingOptions, sink: EventSink
    ) -> None:
        self.ranking = ranking
        self.other_env = None if ranking is sweep.rankings[0] else ranking.env
        self.key = ranking_key(sweep.key, self.other_env)
        self._sweep = sweep
        self._options = options
        self._sink = sink
        self._descriptions: dict[str, dict[str, Any]] = {}

    def _best(self, *newer: KeptCheckpoint) -> list[KeptCheckpoint]:
        mode = self._sweep.mode
        return top_k(
            [*self.ranking.kept, *newer],
            self._options.keep_top_k or 1,
            lambda kept: None if kept.score is None else merit(kept.score, mode),
        )

    def admits(self, score: Score) -> bool:
        newcomer = KeptCheckpoint(score.value, "", None)
        return self._options.keep_top_k is None or newcomer in self._best(newcomer)

    @property
    def best_score(self) -> float | None:
        return next((kept.score for kept in self._best()), None)

    def put(self, checkpoint: CheckpointRef, score: Score | None, staged: Staged) -> None:
        options, key = self._options, checkpoint.key(score)
        if any(kept.key == key for kept in self.ranking.kept):
            staged.remove()
            return
        if checkpoint.run not in self._descriptions:
            self._descriptions[checkpoint.run] = flavor.describe_checkpoint(staged.folder)
        newcomer = KeptCheckpoint(score.value if score else None, key, staged.name)
        self._sink.append(
            Register(
                run=checkpoint.run,
                staged=staged.name,
                key=key,
                sweep=self.key,
                model=options.model_name,
                path=f"checkpoints/iteration_{checkpoint.iteration:06d}_{key[:6]}",
                tags=(score.to_tags() if score else {}) | checkpoint.tags,
                description=self._descriptions[checkpoint.run],
                keep=options.keep_top_k,
                stage=options.stage if score and self._best(newcomer)[0] is newcomer else None,
                seal=staged.seal(),
                size=bytes_in(staged.folder),
                other_env=self.other_env,
            )
        )
        staying = {kept.key for kept in self._best(newcomer)}
        every = [*self.ranking.kept, newcomer]
        self.ranking.kept = [kept for kept in every if kept.key in staying]
        for kept in every:
            if kept.key not in staying and kept.staged and self._options.keep_top_k:
                self._sink.discard(kept.staged)

    def forget(self, run: str) -> None:
        self._descriptions.pop(run, None)
