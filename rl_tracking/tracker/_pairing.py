"""Pairing one trial's checkpoints with the scores of their own weights."""

import time

from rl_tracking.delivery import Staged
from rl_tracking.scores import Score, is_better
from rl_tracking.tracker._sink import CheckpointWriter, EventSink
from rl_tracking.tracker._top_k import TopK
from rl_tracking.tracker._trial import CheckpointRef, TrialState

_REMEMBERED = 64  # How many results may overtake a checkpoint.


class Pairing:
    """Gives each of a trial's checkpoints the score of its own weights, and offers it for keeping.

    An evaluation that runs beside iteration N plays the weights of N - 1. So the checkpoint before
    such an evaluation is held until its score comes.
    """

    def __init__(self, state: TrialState, top: TopK, sink: EventSink, keep: int | None) -> None:
        self.top = top
        self.parallel_interval = 0  # How often a scoring evaluation runs beside training
        self._sink = sink
        self._keep = keep
        self._state = state
        self._recent: dict[int, tuple[CheckpointRef, Score | None]] = {}
        self._latest: int | None = None
        self._newest: CheckpointRef | None = None
        self._is_last = False  # Whether the trial ends with its latest result
        self._held: tuple[CheckpointRef, Staged, str | None] | None = None

    @property
    def lag(self) -> int:
        """The iterations from scored weights to the result with their score."""
        return 1 if self.parallel_interval else 0

    def forget_result(self) -> None:
        """Forget the last score, so that an unreadable result leaves its weights without one."""
        self._latest = None

    def on_result(self, checkpoint: CheckpointRef, score: Score | None, is_last: bool) -> bool:
        """Note a result's score, and say whether a checkpoint of its weights is wanted."""
        shortlist, self._newest, self._is_last = self.top.shortlist, checkpoint, is_last
        if shortlist and score:
            shortlist.note_score(checkpoint, score)
        if self._held:
            earlier = self._held[0]
            follows = (earlier.exploits, earlier.iteration + 1) == (
                checkpoint.exploits,
                checkpoint.iteration,
            )
            self.release(score if follows else None)
        self._latest = checkpoint.iteration
        self._recent.pop(self._latest, None)
        current = self._recent[self._latest] = checkpoint, None if self.parallel_interval else score
        if len(self._recent) > _REMEMBERED:
            del self._recent[next(iter(self._recent))]
        # Without a top k, every checkpoint becomes a version, so none is asked for in passing.
        is_wanted = shortlist and shortlist.asks_for(*current, is_last=is_last) and self._keep
        return self._keep != 0 and (self._could_enter(*current) or bool(is_wanted))

    def save_last_weights(self, write: CheckpointWriter, iteration: int) -> None:
        """Offer the shortlist the weights that training ends with, unless it has seen them.

        They get no score, since anything may have changed them after their result.
        """
        shortlist = self.top.shortlist if self.top.awaits_playoff else None
        if shortlist and iteration == self._latest and (unsaved := self._recent.get(iteration)):
            shortlist.put(unsaved[0], None, write)

    def _could_enter(self, checkpoint: CheckpointRef, score: Score | None) -> bool:
        if self.parallel_interval:
            return (checkpoint.iteration + 1) % self.parallel_interval == 0
        return score is not None and self.top.admits(score)

    def on_checkpoint(
        self,
        write: CheckpointWriter,
        iteration: int | None,
        name: str | None,
        *,
        even_unscored: bool,
    ) -> None:
        """Take a checkpoint of `iteration`, else of the last result. A second one is ignored."""
        iteration = self._latest if iteration is None else iteration
        current = None if iteration is None else self._recent.pop(iteration, None)
        if current is None or self._keep == 0:
            return
        checkpoint, score = current
        if self.parallel_interval and self._could_enter(checkpoint, score):
            self.release()
            self._held = checkpoint, self._sink.stage(write), name
            return

        # They may have changed by the time that there is space.
        top, shortlist = self.top, self.top.shortlist

        def put() -> None:
            if self._could_enter(checkpoint, score) or self._keep is None or even_unscored:
                began, staged = time.monotonic(), self._sink.stage(write)
                if shortlist:
                    shortlist.note_cost(checkpoint, began, is_extra=False)
                    shortlist.put_linked(checkpoint, score, staged.folder)
                top.put(checkpoint, score, staged)
            elif shortlist and shortlist.takes(checkpoint, score, is_last=self._is_last):
                began = time.monotonic()
                shortlist.put(checkpoint, score, write)
                shortlist.note_cost(checkpoint, began, is_extra=True)

        if self._note_if_best(score, name):  # It stays in Tune's storage, so it can wait for space.
            self._sink.now_or_later(
                f"the best checkpoint of trial {checkpoint.tags.get('trial_id')}", put
            )
        else:
            put()

    def _note_if_best(self, score: Score | None, name: str | None) -> bool:
        if name and score and is_better(score.value, self._state.best_saved, score.objective.mode):
            self._state.best_saved, self._state.best_checkpoint = score.value, name
            return True
        return False

    def release(self, score: Score | None = None) -> None:
        held, self._held = self._held, None
        if held is None:
            return
        checkpoint, staged, name = held
        self._note_if_best(score, name)
        if self.top.shortlist:
            self.top.shortlist.put_linked(checkpoint, score, staged.folder)
        if self._keep is None or (score and self.top.admits(score)):
            self.top.put(checkpoint, score, staged)
        else:
            staged.remove()

    def end(self) -> None:
        self.release()
        if self.top.shortlist and self._newest:
            self.top.shortlist.forget(self._newest)
