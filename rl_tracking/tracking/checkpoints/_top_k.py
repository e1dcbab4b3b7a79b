"""The top k checkpoints of one of a sweep's envs, and the events that register or confirm them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from rl_tracking import flavor
from rl_tracking.delivery import (
    PACK_KEY,
    Annotate,
    Confirm,
    Register,
    Staged,
    Upload,
    bytes_in,
    link_tree,
    ranking_key,
)
from rl_tracking.registry import safe_model_name
from rl_tracking.results import Result
from rl_tracking.rllib import WARM_START
from rl_tracking.scores import Objective, Score, Tag, beats, best_scores
from rl_tracking.tracking._options import TrackingOptions
from rl_tracking.tracking._sink import EventSink
from rl_tracking.tracking._state import KeptCheckpoint, RankingState, SweepState
from rl_tracking.tracking._trial import CheckpointRef
from rl_tracking.tracking.checkpoints._packing import SweepPacker
from rl_tracking.tracking.checkpoints._save_time import SaveTime
from rl_tracking.tracking.runs._summary import SUMMARY, sweep_description


class Shortlist(Protocol):
    """What the tracker needs of a playoff's shortlist, which documents each method."""

    is_playable: bool

    def note_score(
        self, lineage: str, score: Score, earner: CheckpointRef | None, result: Result
    ) -> None: ...

    def asks_for(
        self, checkpoint: CheckpointRef, score: Score | None, *, is_last: bool
    ) -> bool: ...

    def takes(self, checkpoint: CheckpointRef, score: Score | None, *, is_last: bool) -> bool: ...

    def put(self, checkpoint: CheckpointRef, score: Score | None, source: Path) -> None: ...

    def forget(self, lineage: str) -> None: ...


ShortlistFor = Callable[[str, SaveTime], Shortlist]  # Takes a ranking's key


class TopK:
    """The driver's copy of a top k, which spares saving what cannot enter the registry's.

    Without a limit, it remembers the best alone.
    """

    def __init__(
        self,
        sweep: SweepState,
        ranking: RankingState,
        options: TrackingOptions,
        sink: EventSink,
        shortlist_for: ShortlistFor | None,
        packer: SweepPacker | None,
        *,
        is_live: bool = True,
    ) -> None:
        self._is_live = is_live  # An import's checkpoints may be a stranger's.
        self.ranking = ranking
        self.other_env = None if ranking is sweep.rankings[0] else ranking.env
        self.key = ranking_key(sweep.key, self.other_env)
        self.keep, self.save_time = options.keep_top_k, SaveTime(sweep.seconds)
        self.shortlist = shortlist_for(self.key, self.save_time) if shortlist_for else None
        self.best: Score | None = None  # Of those that were put since the last restore
        self.latest: Score | None = None  # Of those that were noted
        self.has_gaps = False  # Whether it is no news that a best score lacks its checkpoint
        self._sweep = sweep
        self._options = options
        self._sink = sink
        self._packer = packer
        self._descriptions: dict[str, dict[str, Any]] = {}

    def _best(self, *newer: KeptCheckpoint) -> list[KeptCheckpoint]:
        mode = self._sweep.mode
        every = [*self.ranking.kept, *newer]
        return best_scores(every, self._options.keep_top_k or 1, lambda kept: kept.as_score(mode))

    def note_score(self, score: Score) -> bool:
        """Note a score, and say whether it is the best so far."""
        ranking, self.latest = self.ranking, score
        best = (
            None if ranking.best is None else Score(ranking.best, score.objective, era=ranking.era)
        )
        # Of constant scores the newest checkpoint is kept, but the best value has not changed.
        is_best = beats(replace(score, recency=0), best)
        if is_best:
            ranking.best, ranking.era = score.value, score.era
        return is_best

    def admits(self, score: Score | None) -> bool:
        newcomer = KeptCheckpoint.of(score, "", None)
        return score is not None and (self.keep is None or newcomer in self._best(newcomer))

    @property
    def best_score(self) -> float | None:
        return next((kept.score for kept in self._best()), None)

    @property
    def has_a_best(self) -> bool:
        return self.best_score is not None or self.ranking.has_unmeasured

    def put_unmeasured(self, checkpoint: CheckpointRef, aim: Objective, staged: Staged) -> None:
        """Register weights that no episode has measured, to fill a stage that would stay empty."""
        self.ranking.has_unmeasured = True
        self._add(checkpoint, None, staged, self._options.stage, aim.to_tags())

    def put(self, checkpoint: CheckpointRef, score: Score | None, staged: Staged) -> None:
        newcomer = KeptCheckpoint.of(score, "", None)
        is_best = bool(score) and self._best(newcomer)[0] is newcomer
        self.best = score if is_best else self.best
        # Without a top k the versions are many, and a playoff would have to retag them all.
        awaits_playoff = self.shortlist and self.shortlist.is_playable and (self.keep or is_best)
        tags = {Tag.PROVISIONAL: "true"} if score and awaits_playoff else {}
        self._add(checkpoint, score, staged, self._options.stage if is_best else None, tags)

    def _add(
        self,
        checkpoint: CheckpointRef,
        score: Score | None,
        staged: Staged,
        stage: str | None,
        tags: Mapping[str, str],
    ) -> None:
        key = checkpoint.key(score)
        if any(kept.key == key for kept in self.ranking.kept):
            staged.remove()
            return
        newcomer = KeptCheckpoint.of(score, key, staged.name)
        event = self._event(checkpoint, score, staged, stage)
        event.tags = {**tags, **event.tags}
        self._sink.append(event)
        staying = {kept.key for kept in self._best(newcomer)}
        every = [*self.ranking.kept, newcomer]
        self.ranking.kept = [kept for kept in every if kept.key in staying]
        for kept in every:
            if kept.key not in staying and kept.staged and self._options.keep_top_k:
                self._sink.discard(kept.staged)

    def confirm(
        self,
        checkpoint: CheckpointRef,
        score: Score | None,
        folder: Path,
        objective: Objective,
        standings: dict[str, dict[str, str]],
        rival: int | None,
    ) -> None:
        """Record a playoff's verdict, with the sweep's own best checkpoint; see `Confirm`."""
        staged = self._sink.stage(lambda target: link_tree(folder, target))
        event = self._event(checkpoint, score, staged, self._options.stage)
        event.tags = objective.to_tags() | event.tags | standings[event.key]
        self._sink.append(
            Confirm(**vars(event), standings=standings, rival=rival, sweeps_best=self.best_score)
        )

    def describe_playoff(self, summary: str, tables: Mapping[str, str]) -> None:
        """Put a playoff's outcome, in Markdown, and its tables on the sweep's run."""

        def write(folder: Path) -> None:
            folder = (
                folder / "playoff" / (safe_model_name(self.other_env) if self.other_env else "")
            )
            folder.mkdir(parents=True)
            for name, text in tables.items():
                (folder / name).write_text(text, "utf-8", "backslashreplace")

        self.ranking.summary = f"{summary}\n\n{self.ranking.summary}"
        run, description = self._sweep.key, sweep_description(self._sweep.rankings)
        self._sink.append(Annotate(run, {SUMMARY: description}))
        self._sink.append(Upload(run, self._sink.stage(write).name))

    def _event(
        self, checkpoint: CheckpointRef, score: Score | None, staged: Staged, stage: str | None
    ) -> Register:
        key = checkpoint.key(score)
        if checkpoint.run not in self._descriptions:
            found = flavor.describe_checkpoint(staged.folder, may_run_code=self._is_live)
            self._descriptions[checkpoint.run] = found
            if WARM_START in found and WARM_START not in checkpoint.tags:  # Inside a function
                self._sink.append(Annotate(checkpoint.run, {WARM_START: found[WARM_START]}))
        description = self._descriptions[checkpoint.run]
        if self._packer and (pack := self._packer.pack_for(checkpoint, staged)):
            description = description | {PACK_KEY: pack}
        return Register(
            run=checkpoint.run,
            staged=staged.name,
            key=key,
            sweep=self.key,
            model=self._options.model_name,
            path=f"checkpoints/iteration_{checkpoint.iteration:06d}_{key[:6]}",
            tags=(score.to_tags() if score else {}) | checkpoint.tags | flavor.tags_of(description),
            description=description,
            keep=self._options.keep_top_k,
            stage=stage,
            seal=staged.seal(),
            size=bytes_in(staged.folder),
            other_env=self.other_env,
            params=checkpoint.params,
            clues=checkpoint.clues,
        )

    def forget(self, run: str) -> None:
        self._descriptions.pop(run, None)
