"""The top k checkpoints of each of a sweep's envs, and the events that register them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from rl_tracking import flavor
from rl_tracking.delivery import (
    PACK_KEY,
    Annotate,
    Confirm,
    Illustrate,
    Register,
    Staged,
    Upload,
    ranking_key,
)
from rl_tracking.registry import safe_model_name
from rl_tracking.results import Result
from rl_tracking.rllib import WARM_START
from rl_tracking.scores import Measurement, Objective, Tag, Task, beats, best_scores
from rl_tracking.tracking._recording import Recording
from rl_tracking.tracking._state import KeptCheckpoint, RankingState
from rl_tracking.tracking._trial import CheckpointRef, TrialInfo
from rl_tracking.tracking.checkpoints._save_time import SaveTime
from rl_tracking.utils.files import bytes_in, link_tree


class Shortlist(Protocol):
    """What the tracker needs of a playoff's shortlist, which documents each method."""

    is_playable: bool

    def note_score(
        self, lineage: str, score: Measurement, earner: CheckpointRef | None, result: Result
    ) -> None: ...

    def asks_for(
        self, checkpoint: CheckpointRef, score: Measurement | None, *, is_last: bool
    ) -> bool: ...

    def takes(
        self, checkpoint: CheckpointRef, score: Measurement | None, *, is_last: bool
    ) -> bool: ...

    def put(self, checkpoint: CheckpointRef, score: Measurement | None, source: Path) -> None: ...

    def forget(self, lineage: str) -> None: ...


ShortlistFor = Callable[[str, SaveTime], Shortlist]  # Takes a ranking's key


class TopK:
    """The driver's copy of a top k, which spares saving what cannot enter the registry's.

    Without a limit, it remembers the best alone.
    """

    def __init__(
        self, recording: Recording, ranking: RankingState, shortlist_for: ShortlistFor | None
    ) -> None:
        sweep = recording.state
        self.ranking = ranking
        self.other_env = None if ranking is sweep.rankings[0] else ranking.env
        self.key = ranking_key(sweep.key, self.other_env)
        self.keep = recording.options.keep_top_k
        self.save_time = SaveTime(sweep.seconds)
        self.shortlist = shortlist_for(self.key, self.save_time) if shortlist_for else None
        self.latest: Measurement | None = None  # Of the scores that were noted
        self._has_limits = bool(recording.options.require)
        self.has_gaps = self._has_limits  # Whether a best score without a checkpoint is no news
        self._recording = recording
        self._stage = recording.options.stage
        self._descriptions: dict[str, dict[str, Any]] = {}

    def _best_with(self, *newer: KeptCheckpoint) -> list[KeptCheckpoint]:
        return best_scores([*self.ranking.kept, *newer], self.keep or 1, lambda kept: kept.score)

    def note_score(self, score: Measurement) -> bool:
        """Note a score, and say whether it is the best so far."""
        self.latest = score
        # Of constant scores the newest checkpoint is kept, but the best value has not changed.
        score = replace(score, recency=0, excess=None)
        is_best = beats(score, self.ranking.best)
        if is_best:
            self.ranking.best = score
        return is_best

    def admits(self, score: Measurement | None) -> bool:
        if score is None:
            return False
        newcomer = KeptCheckpoint(score)
        return self.keep is None or any(kept is newcomer for kept in self._best_with(newcomer))

    @property
    def best(self) -> Measurement | None:
        """The best score that has a checkpoint."""
        return next((kept.score for kept in self._best_with()), None)

    @property
    def model_names(self) -> list[str]:
        return self._recording.model_names(self.other_env)

    @property
    def awaits_playoff(self) -> bool:
        return self.shortlist is not None and self.shortlist.is_playable

    @property
    def best_label(self) -> str:
        return next((kept.label for kept in self._best_with()), "")

    @property
    def has_a_best(self) -> bool:
        return self.best is not None or self.ranking.has_unmeasured

    def put_unmeasured(self, checkpoint: CheckpointRef, aim: Objective, staged: Staged) -> None:
        """Register weights that no episode has measured, to fill a stage that would stay empty."""
        self.ranking.has_unmeasured = True
        stage = None if self._has_limits else self._stage
        self._add(checkpoint, None, staged, stage, aim.to_tags())

    def put(self, checkpoint: CheckpointRef, score: Measurement | None, staged: Staged) -> None:
        newcomer = KeptCheckpoint(score)
        is_best = score is not None and self._best_with(newcomer)[0] is newcomer
        # Without a top k the versions are many, and a playoff would have to retag them all.
        is_provisional = self.awaits_playoff and (self.keep or is_best)
        tags = {Tag.PROVISIONAL: "true"} if score and is_provisional else {}
        self._add(checkpoint, score, staged, self._stage if is_best else None, tags)

    def _add(
        self,
        checkpoint: CheckpointRef,
        score: Measurement | None,
        staged: Staged,
        stage: str | None,
        tags: Mapping[str, str],
    ) -> None:
        key = checkpoint.key(score)
        if any(kept.key == key for kept in self.ranking.kept):
            staged.remove()
            return
        newcomer = KeptCheckpoint(score, key, staged.name, checkpoint.label)
        event = self._event(checkpoint, score, staged, stage)
        event.tags = {**tags, **event.tags}
        if self._has_limits and (score is None or self.awaits_playoff):
            event.tags[Tag.NEEDS_PLAYOFF] = "true"
        self._recording.append(event)
        staying = {kept.key for kept in self._best_with(newcomer)}
        every = [*self.ranking.kept, newcomer]
        self.ranking.kept = [kept for kept in every if kept.key in staying]
        for kept in every:
            if kept.key not in staying and kept.staged and self.keep:
                self._recording.writer.discard(kept.staged)

    def confirm(
        self,
        checkpoint: CheckpointRef,
        score: Measurement | None,
        folder: Path,
        objective: Objective,
        standings: dict[str, dict[str, str]],
        rival: int | None,
    ) -> None:
        """Record a playoff's verdict, with the sweep's own best checkpoint; see `Confirm`."""
        staged = self._recording.writer.stage(lambda target: link_tree(folder, target))
        event = self._event(checkpoint, score, staged, self._stage)
        event.tags = objective.to_tags() | event.tags | standings[event.key]
        best = self.best.value if self.best else None
        self._recording.append(
            Confirm(**vars(event), standings=standings, rival=rival, sweeps_best=best)
        )

    def describe_playoff(self, tables: Mapping[str, str]) -> None:
        """Put a playoff's tables on the sweep's run, and have that summed up again."""

        def write(folder: Path) -> None:
            folder = folder / "playoff"
            if self.other_env:
                folder = folder / safe_model_name(self.other_env)
            folder.mkdir(parents=True)
            for name, text in tables.items():
                (folder / name).write_text(text, "utf-8", "backslashreplace")

        recording, state = self._recording, self._recording.state
        recording.append(Upload(state.key, recording.writer.stage(write).name))
        recording.append(Illustrate(state.key, "sweep"))

    def _event(
        self,
        checkpoint: CheckpointRef,
        score: Measurement | None,
        staged: Staged,
        stage: str | None,
    ) -> Register:
        key = checkpoint.key(score)
        if checkpoint.run not in self._descriptions:
            # An import's checkpoints may be a stranger's.
            found = flavor.describe_checkpoint(staged.folder, may_run_code=self._recording.is_live)
            self._descriptions[checkpoint.run] = found
            if WARM_START in found and WARM_START not in checkpoint.tags:  # Inside a function
                self._recording.append(Annotate(checkpoint.run, {WARM_START: found[WARM_START]}))
        description = self._descriptions[checkpoint.run]
        packer = self._recording.packer
        pack = packer.pack_for(checkpoint, staged) if packer else None
        if pack:
            description = description | {PACK_KEY: pack}
        return Register(
            run=checkpoint.run,
            staged=staged.name,
            key=key,
            sweep=self.key,
            model=self._recording.options.model_name,
            path=f"checkpoints/iteration_{checkpoint.iteration:06d}_{key[:6]}",
            tags=(score.to_tags() if score else {}) | checkpoint.tags | flavor.tags_of(description),
            description=description,
            keep=self.keep,
            stage=stage,
            seal=staged.seal(),
            size=bytes_in(staged.folder),
            other_env=self.other_env,
            params=checkpoint.params,
            clues=checkpoint.clues,
        )

    def forget(self, run: str) -> None:
        self._descriptions.pop(run, None)


class Rankings:
    """A top k for each of a sweep's envs."""

    def __init__(
        self, recording: Recording, first: TrialInfo, shortlist_for: ShortlistFor | None
    ) -> None:
        self._state = state = recording.state
        self._notices = recording.notices
        self._new = partial(TopK, recording, shortlist_for=shortlist_for)
        state.rankings = state.rankings or [RankingState(first.env_id)]
        self._by_env = {ranking.env: self._new(ranking) for ranking in state.rankings}
        self._first = self._by_env[state.rankings[0].env]
        self._tasks: dict[str, Task] = {}  # The first of each ranking

    def __iter__(self) -> Iterator[TopK]:
        return iter(self._by_env.values())

    def of(self, trial: TrialInfo) -> TopK:
        env, state = trial.env_id, self._state
        if env is None or env in self._by_env or not state.splits_by_env:
            return self._by_env.get(env, self._first)
        state.rankings.append(RankingState(env))
        self._by_env[env] = self._new(state.rankings[-1])
        return self._by_env[env]

    def check_task(self, top: TopK, task: Task) -> None:
        """Warn if a trial is ranked against others that were scored on another task."""
        first = self._tasks.setdefault(top.key, task)
        if task != first and top.shortlist is None:  # In a playoff, all play the same.
            self._notices.warn(
                f"This sweep's trials are ranked as one, but their {first.difference(task)}, so "
                "the easiest setting may win. To score all on one, set config.evaluation("
                "evaluation_interval=1, evaluation_config={'env_config': {...}}). If they are the "
                "same problem, pass task='NAME'.",
                "tasks ranked as one",
            )

    def explain_gaps(self, quiet: bool) -> None:
        """Say where a best score has no checkpoint, or an env has no score."""
        for top in self:
            best, saved = top.ranking.best, top.best
            where = f" on {top.ranking.env}" if len(self._by_env) > 1 else ""
            if best is None:
                self._notices.warn(f"No trial{where} has a score, so nothing is staged for it.")
            elif saved is None and not top.has_a_best:
                self._notices.warn(
                    f"No checkpoint{where} came with a score, so nothing is staged. A function "
                    "must report them together: tune.report(metrics, checkpoint=...); a class "
                    "needs a save_checkpoint that works. Pass keep_top_k=0 to log metrics alone.",
                    f"no scored checkpoint{where}",
                )
            elif saved is None or quiet or top.has_gaps:
                continue
            elif beats(best, saved):
                self._notices.warn(
                    f"The best score{where}, {best.value:g}, has no checkpoint: none was saved "
                    f"with it, or its save failed. The best that is registered has {saved.value:g}."
                )
