"""A plain `algo.train()` loop, passed on to the tracker."""

import atexit
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from rl_tracking.errors import ArgumentError
from rl_tracking.playoff import Finale, PlayoffTerms
from rl_tracking.rllib import (
    actor_ids,
    attach_to_algorithm,
    config_problems,
    finish_videos,
    has_lost_its_learners,
    take_videos,
    why_saving_harms,
)
from rl_tracking.tracking import (
    Live,
    SweepStart,
    SweepState,
    Tracker,
    TrackingOptions,
    TrialInfo,
    checked_options,
    loop_title,
    open_sweep,
)
from rl_tracking.tracking.media import ALARM, Inbox
from rl_tracking.utils.notices import Notices

_COLLECT_S = 0.5


class Run:
    """What `start_run` gives. Its `log` takes each result."""

    def __init__(self, algo: Any, options: TrackingOptions) -> None:
        self._algo = algo
        self._options = options
        self._notices = Notices()
        self._id = uuid.uuid4().hex[:8]
        self._tracker: Tracker | None = None
        self._inbox = Inbox(self._notices)
        self._find_id: Callable[[], str | None] = lambda: None
        self._tracking = threading.RLock()  # A tracker serves one thread at a time.
        with self._notices.guard("checking the RLlib config"):
            for problem in config_problems(algo.config.to_dict(), metric=options.metric):
                self._notices.warn(problem)
            if options.instrument:
                terms = PlayoffTerms.of(options.confirm, options.require)
                attach_to_algorithm(
                    algo,
                    metric=options.metric,
                    notices=self._notices,
                    alarm=ALARM,
                    options=terms.for_training,
                )
        with self._notices.guard("starting a run"):
            algorithm, defaults = type(algo).__name__, algo.get_default_config()
            info = TrialInfo(
                id=self._id,
                name=loop_title(algorithm, algo.config, defaults, self._id),
                algorithm=algorithm,
                config=algo.config.to_dict(),
                defaults=defaults.to_dict(),
                is_rllib=True,
            )
            start, live = SweepStart(None, info), Live(self._inbox, Finale)
            self._tracker = tracker = open_sweep(options, SweepState(), self._notices, start, live)
            self._find_id = tracker.recording.session.run_id
            tracker.start_trial(info)
            wants_load = bool(tracker.media and tracker.media.wants_load)
            self._inbox.serve_this_process(self._id, algo, samples_load=wants_load)
            # If Python exits with the run open, the tracker closes itself without the thread.
            atexit.register(self._tracking.acquire)
            threading.Thread(target=self._collect, name="rl_tracking_loop", daemon=True).start()
            self._inbox.claim(self._id, actor_ids(algo))
            self._inbox.listen()

    def _collect(self) -> None:
        """Put artifacts into the journal while the loop trains."""
        while True:
            time.sleep(_COLLECT_S)
            with self._tracking, self._notices.guard("collecting artifacts"):
                if not (self._tracker and self._tracker.media):
                    return
                self._tracker.media.collect()

    @property
    def run_id(self) -> str | None:
        """The run's id in MLflow. It is None offline, and while MLflow has not made the run.

        The first look waits for that, 20 seconds at most.
        """
        return self._find_id()

    def log(self, result: Mapping[str, Any]) -> Mapping[str, Any]:
        """Log the result of the last `algo.train()`, and return it.

        This saves a checkpoint if its weights may be the best, so call it before training on.
        """
        tracker = self._tracker
        if tracker is None:
            self._notices.warn("run.log() was called with no open run, and logs nothing.")
            return result
        with self._tracking, self._notices.guard("logging a result"):
            wanted = tracker.log_result(self._id, result)
            tracker.add_videos(self._id, take_videos(result, self._algo))
            if result.get("training_iteration") != self._algo.iteration:
                self._notices.warn(
                    "run.log() got a result that is not the algorithm's latest, so its weights "
                    "are gone and are not registered. Call run.log(algo.train())."
                )
            elif wanted:
                self._add_checkpoint(tracker)
        return result

    def _add_checkpoint(self, tracker: Tracker) -> None:
        if harm := why_saving_harms(vars(self._algo.config)):
            self._notices.warn(harm)
            return
        with self._notices.guard("saving a checkpoint"):
            tracker.add_checkpoint(self._id, self._save)

    def _save(self, folder: Path) -> None:
        self._algo.save_checkpoint(str(folder))

    def _close(self, error: BaseException | None) -> None:
        atexit.unregister(self._tracking.acquire)
        with self._tracking:
            tracker, self._tracker = self._tracker, None
        if tracker is None:
            return
        status = "FAILED" if isinstance(error, Exception) else "KILLED" if error else "FINISHED"
        if isinstance(error, SystemExit) and not error.code:
            status = "FINISHED"
        with self._notices.guard("saving the run's files"):
            if status == "FAILED":
                tracker.run_of(self._id).add_error("".join(traceback.format_exception(error)))
            tracker.add_videos(self._id, finish_videos(self._algo))
            if self._options.save_artifact and self._algo.logdir:
                tracker.run_of(self._id).add_folder(Path(self._algo.logdir))
        with self._notices.guard("saving the last weights"):
            is_safe = not (
                why_saving_harms(vars(self._algo.config)) or has_lost_its_learners(self._algo)
            )
            if status == "FINISHED" and is_safe:
                tracker.add_last_weights(self._id, self._save, self._algo.iteration)
        with self._notices.guard("ending a run"):
            tracker.end_trial(self._id, status)
        tracker.close(status)


def start_run(
    algo: Any, tracking_uri: str | None = None, **options: Any
) -> AbstractContextManager[Run]:
    """Track a plain training loop. The options are those of `MLflowRLCallback`.

    with start_run(algo) as run:
        for _ in range(100):
            run.log(algo.train())
    """
    if not (hasattr(algo, "train") and hasattr(algo, "get_default_config")):
        raise ArgumentError(
            f"start_run takes a built RLlib algorithm, not {type(algo).__name__}. Pass "
            "config.build_algo(); for Tune, use MLflowRLCallback."
        )
    checked = checked_options(tracking_uri=tracking_uri, **options)
    PlayoffTerms.of(checked.confirm, checked.require)
    return _running(algo, checked)


@contextmanager
def _running(algo: Any, options: TrackingOptions) -> Iterator[Run]:
    run = Run(algo, options)
    try:
        yield run
    except BaseException as error:
        run._close(error)
        raise
    run._close(None)
