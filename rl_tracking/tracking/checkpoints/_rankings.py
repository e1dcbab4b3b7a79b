"""Which of a sweep's trials are ranked together: those of one env."""

from collections.abc import Iterator
from functools import partial

from rl_tracking.scores import Task, is_better
from rl_tracking.tracking._options import TrackingOptions
from rl_tracking.tracking._sink import EventSink
from rl_tracking.tracking._state import RankingState, SweepState
from rl_tracking.tracking._trial import TrialInfo
from rl_tracking.tracking.checkpoints._packing import SweepPacker
from rl_tracking.tracking.checkpoints._top_k import ShortlistFor, TopK
from rl_tracking.utils.notices import Notices


class Rankings:
    """A top k for each of a sweep's envs."""

    def __init__(
        self,
        state: SweepState,
        first: TrialInfo,
        options: TrackingOptions,
        sink: EventSink,
        notices: Notices,
        shortlist_for: ShortlistFor | None,
        packer: SweepPacker | None,
        is_live: bool,
    ) -> None:
        self._state = state
        self._notices = notices
        self._new = partial(
            TopK,
            state,
            options=options,
            sink=sink,
            shortlist_for=shortlist_for,
            packer=packer,
            is_live=is_live,
        )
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
            best, saved = top.ranking.best, top.best_score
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
            elif is_better(best, saved, self._state.mode):
                self._notices.warn(
                    f"The best score{where}, {best:g}, has no checkpoint: none was saved with it, "
                    f"or its save failed. The best that is registered has {saved:g}."
                )
