"""Pairing one trial's checkpoints with the scores of their own weights."""

from rl_tracking.delivery import JournalWriter, Staged
from rl_tracking.results import Reading, is_better
from rl_tracking.tracker._options import TrackingOptions
from rl_tracking.tracker._top_k import CheckpointRef, CheckpointWriter, TopK
from rl_tracking.tracker._trial import TrialState

_REMEMBERED = 64  # How many results may overtake a checkpoint.


class Pairing:
    """An evaluation that runs beside iteration N plays the weights of N - 1.

    With `parallel_interval`, the checkpoint before each evaluation is held until its score comes.
    """

    def __init__(
        self,
        shelf: TopK,
        writer: JournalWriter,
        options: TrackingOptions,
        curve: TrialState,
        parallel_interval: int,
    ) -> None:
        self._shelf = shelf
        self._writer = writer
        self._keep = options.keep_top_k
        self._mode = options.mode
        self._curve = curve
        self._interval = parallel_interval
        self.lag = 1 if parallel_interval else 0  # From scored weights to their result
        self._recent: dict[int, tuple[CheckpointRef, Reading | None]] = {}
        self._latest: int | None = None
        self._held: tuple[CheckpointRef, Staged, str | None] | None = None

    def forget_result(self) -> None:
        """The weights have moved on. If the new result cannot be read, they have no score."""
        self._latest = None

    def on_result(self, weights: CheckpointRef, score: Reading | None) -> bool:
        """Whether a checkpoint of these weights is wanted."""
        if self._held:
            earlier = self._held[0]
            follows = (earlier.exploits, earlier.iteration + 1) == (
                weights.exploits,
                weights.iteration,
            )
            self.release(score if follows else None)
        self._latest = weights.iteration
        self._recent.pop(self._latest, None)
        current = self._recent[self._latest] = weights, None if self._interval else score
        if len(self._recent) > _REMEMBERED:
            del self._recent[next(iter(self._recent))]
        return self._keep != 0 and self._could_enter(*current)

    def _could_enter(self, weights: CheckpointRef, score: Reading | None) -> bool:
        if self._interval:
            return (weights.iteration + 1) % self._interval == 0
        return score is not None and self._shelf.admits(score)

    def on_checkpoint(
        self,
        fill: CheckpointWriter,
        iteration: int | None,
        name: str | None,
        *,
        even_unscored: bool,
    ) -> None:
        """A checkpoint of `iteration`, else of the last result. A second one of it is ignored."""
        iteration = self._latest if iteration is None else iteration
        current = None if iteration is None else self._recent.pop(iteration, None)
        if current is None or self._keep == 0:
            return
        weights, score = current
        if self._interval and self._could_enter(weights, score):
            self.release()
            self._held = weights, self._writer.stage(fill), name
            return

        def put() -> None:
            if self._could_enter(weights, score) or self._keep is None or even_unscored:
                self._shelf.put(weights, score, self._writer.stage(fill))

        if self._note_if_best(score, name):  # It stays in Tune's storage, so it can wait for space.
            self._writer.now_or_later(
                f"the best checkpoint of trial {weights.tags.get('trial_id')}", put
            )
        else:
            put()

    def _note_if_best(self, score: Reading | None, name: str | None) -> bool:
        if name and score and is_better(score.value, self._curve.best_saved, self._mode):
            self._curve.best_saved, self._curve.best_checkpoint = score.value, name
            return True
        return False

    def release(self, score: Reading | None = None) -> None:
        held, self._held = self._held, None
        if held is None:
            return
        weights, staged, name = held
        self._note_if_best(score, name)
        if self._keep is None or (score and self._shelf.admits(score)):
            self._shelf.put(weights, score, staged)
        else:
            staged.remove()
