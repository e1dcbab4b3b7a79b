"""Pairing one trial's checkpoints with the scores of their own weights."""

import time
from dataclasses import dataclass, replace

from rl_tracking.delivery import Staged
from rl_tracking.policy import weights_not_finite
from rl_tracking.results import Result
from rl_tracking.scores import Measurement, Tag, beats
from rl_tracking.tracking._recording import Fill, Recording
from rl_tracking.tracking._state import TrialState
from rl_tracking.tracking._trial import CheckpointRef
from rl_tracking.tracking.checkpoints._top_k import TopK

_REMEMBERED = 64  # How many results may overtake a checkpoint.


@dataclass(frozen=True)
class _Held:
    """A checkpoint that waits for the next result, which has its score."""

    checkpoint: CheckpointRef
    staged: Staged
    name: str | None
    last_return: Measurement | None  # Of its own iteration, and so of the weights before


class Pairing:
    """Gives each of a trial's checkpoints the score of its own weights, and offers it for keeping.

    Iteration N begins with the weights of N - 1. Those play its training episodes, and any
    evaluation that runs beside it. So the checkpoint before such a score is held until that comes.
    """

    def __init__(
        self, recording: Recording, state: TrialState, top: TopK, *, is_rllib: bool
    ) -> None:
        self.top = top
        self.parallel_interval = 0  # How often a scoring evaluation runs beside training
        self.is_scored_by_training = False
        self._recording = recording
        self._state = state
        self._saves_on_request = recording.is_live and is_rllib
        self._recent: dict[int, tuple[CheckpointRef, Measurement | None]] = {}
        self._latest: int | None = None
        self._newest: CheckpointRef | None = None
        self._newest_score: Measurement | None = None
        self._is_last = False  # Whether the trial ends with its latest result
        self._is_promising = False  # Whether that result's score would enter the top k
        self._is_wanted = False  # Whether its weights are worth a save
        self._has_paired = state.best_saved is not None
        self._held: _Held | None = None

    @property
    def lag(self) -> int:
        """The iterations from scored weights to the result with their score."""
        return int(bool(self.parallel_interval or self.is_scored_by_training))

    def forget_result(self) -> None:
        """Forget the last score, so that an unreadable result leaves its weights without one."""
        self._latest = None

    def on_result(
        self, checkpoint: CheckpointRef, score: Measurement | None, result: Result
    ) -> bool:
        """Note a result's score, and say whether a checkpoint of its weights is wanted."""
        top, shortlist, before = self.top, self.top.shortlist, self._newest
        top.save_time.note_result(checkpoint.run)
        self._is_last, self._is_promising = result.get("done") is True, top.admits(score)
        self._newest, self._newest_score = checkpoint, score
        earner = self._earner(checkpoint, before)
        if shortlist and score:
            shortlist.note_score(checkpoint.lineage, score, earner, result)
        self.release(score if self._held and self._held.checkpoint is earner else None)
        self._latest = checkpoint.iteration
        self._recent.pop(self._latest, None)
        self._recent[self._latest] = checkpoint, None
        if earner and earner.iteration in self._recent:
            self._recent[earner.iteration] = earner, score
        if len(self._recent) > _REMEMBERED:
            del self._recent[next(iter(self._recent))]
        # Without a top k, every checkpoint becomes a version, so none is asked for in passing.
        own = self._recent[self._latest]
        is_listed = shortlist and shortlist.asks_for(*own, is_last=self._is_last) and top.keep
        self._is_wanted = top.keep != 0 and (self._could_enter(checkpoint) or bool(is_listed))
        return self._is_wanted

    def _earner(self, latest: CheckpointRef, before: CheckpointRef | None) -> CheckpointRef | None:
        """The weights that earned the latest result's score, if this trial has reported them."""
        if not self.lag:
            return latest
        expected = latest.lineage, latest.iteration - 1
        return before if before and (before.lineage, before.iteration) == expected else None

    def _could_enter(self, checkpoint: CheckpointRef) -> bool:
        """Whether the latest weights could enter the top k, once they have their score."""
        if self.parallel_interval:
            return (checkpoint.iteration + 1) % self.parallel_interval == 0
        if not self.is_scored_by_training:
            return self._is_promising
        is_cheap = not self._recording.is_live or self.top.save_time.covers_another()
        return self._is_promising or self._is_last or is_cheap or self.top.keep is None

    def save_last_weights(self, write: Fill, iteration: int) -> None:
        """Offer the shortlist the weights that training ends with, unless it has seen them.

        They get no score, since anything may have changed them after their result.
        """
        shortlist, unsaved = self.top.shortlist, self._recent.get(iteration)
        if shortlist and unsaved and iteration == self._latest:
            checkpoint = unsaved[0]
            if shortlist.takes(checkpoint, None, is_last=True):
                self._offer(checkpoint, None, self._stage(checkpoint, write, is_extra=True))

    def on_checkpoint(
        self,
        write: Fill,
        iteration: int | None,
        name: str | None,
        *,
        even_unscored: bool,
    ) -> None:
        """Take a checkpoint of `iteration`, else of the last result. A second one is ignored."""
        iteration = self._latest if iteration is None else iteration
        current = None if iteration is None else self._recent.pop(iteration, None)
        if current is None or self.top.keep == 0:
            return
        checkpoint, score = current
        if self.lag and self._is_wanted and iteration == self._latest:
            self.release()
            is_needed = (
                self._could_enter(checkpoint) if self.parallel_interval else self._is_promising
            )
            if staged := self._stage(checkpoint, write, is_extra=not is_needed):
                self._held = _Held(checkpoint, staged, name, self._newest_score)
            return
        top = self.top  # It may have changed by the time that there is space.

        def put() -> None:
            enters = top.admits(score) or top.keep is None or even_unscored
            shortlist = top.shortlist
            if enters or (shortlist and shortlist.takes(checkpoint, score, is_last=self._is_last)):
                staged = self._stage(checkpoint, write, is_extra=not enters)
                self._offer(checkpoint, score, staged, top, even_unscored=enters)

        if self._note_if_best(score, name):  # It stays in Tune's storage, so it can wait for space.
            self._recording.writer.now_or_later(
                f"the best checkpoint of trial {checkpoint.tags.get('trial_id')}", put
            )
        else:
            put()

    def _stage(self, checkpoint: CheckpointRef, write: Fill, *, is_extra: bool) -> Staged | None:
        """A checkpoint's files in the journal, unless its weights are of no use."""
        began, staged = time.monotonic(), self._recording.writer.stage(write)
        broken = weights_not_finite(staged.folder)
        self.top.save_time.note_cost(checkpoint.run, began, is_extra=is_extra)
        if broken is None:
            return staged
        staged.remove()
        self.top.has_gaps = True
        self._recording.notices.warn(
            f"The weights of trial {checkpoint.tags.get('trial_id')} are not finite at iteration "
            f"{checkpoint.iteration} (NaN or infinity in {broken}). Such checkpoints are not "
            "registered. Look for a NaN in the env's output, or try a lower lr and grad_clip.",
            "weights not finite",
        )
        return None

    def _offer(
        self,
        checkpoint: CheckpointRef,
        score: Measurement | None,
        staged: Staged | None,
        top: TopK | None = None,
        *,
        even_unscored: bool = False,
    ) -> None:
        top = top or self.top
        if staged is None:
            return
        self._has_paired |= score is not None
        if top.shortlist:
            top.shortlist.put(checkpoint, score, staged.folder)
        if top.admits(score) or even_unscored:
            top.put(checkpoint, score, staged)
        else:
            staged.remove()

    def _note_if_best(self, score: Measurement | None, name: str | None) -> bool:
        if name and score and beats(score, self._state.best_saved):
            self._state.best_saved, self._state.best_checkpoint = score, name
            return True
        return False

    def release(self, score: Measurement | None = None) -> None:
        held, self._held = self._held, None
        if held:
            self._note_if_best(score, held.name)
            self._offer(held.checkpoint, score, held.staged, even_unscored=self.top.keep is None)

    def end(self) -> None:
        if self._held and self.is_scored_by_training and not self._has_paired:
            self._offer_the_only_checkpoint(self._held)
        self.release()
        if self._newest:
            self.top.save_time.forget(self._newest.run)
            if self.top.shortlist:
                self.top.shortlist.forget(self._newest.lineage)

    def _offer_the_only_checkpoint(self, held: _Held) -> None:
        """No episode has measured a trial's last weights, and it has no others with a score."""
        if not self._saves_on_request:  # It saved only at its end, so nothing better can rank it.
            tags = held.checkpoint.tags | {Tag.WEIGHTS: "one update earlier"}
            self._held = replace(held, checkpoint=replace(held.checkpoint, tags=tags))
            self.release(held.last_return)
        elif self.top.best is None and held.last_return:
            self._held = None
            if self.top.shortlist:
                self.top.shortlist.put(held.checkpoint, None, held.staged.folder)
            self.top.put_unmeasured(held.checkpoint, held.last_return.objective, held.staged)
