"""One sweep's tracker. The Tune callback, plain loops and `import` all drive this."""

import atexit
import time
import uuid
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, ClassVar

from rl_tracking._notices import Notices
from rl_tracking._secrets import masked
from rl_tracking._text import digest, storable
from rl_tracking.delivery import (
    Annotate,
    Best,
    End,
    Illustrate,
    Journal,
    Session,
    Start,
    Sweep,
    default_root,
)
from rl_tracking.results import (
    Flattener,
    PlainConfig,
    Reading,
    Result,
    fresh_metrics,
    is_better,
    is_searched,
    leaves,
)
from rl_tracking.store import KIND_TAG, PARENT_TAG
from rl_tracking.tracker._destination import destination_warnings, resolve_destination
from rl_tracking.tracker._options import TrackingOptions
from rl_tracking.tracker._pairing import Pairing
from rl_tracking.tracker._provenance import provenance
from rl_tracking.tracker._run import TrialRun
from rl_tracking.tracker._scoring import Scorer
from rl_tracking.tracker._summary import best_tags
from rl_tracking.tracker._top_k import CheckpointWriter, TopK
from rl_tracking.tracker._trial import TrialInfo, TrialState

_MAX_RUN_NAME = 250


def new_state(key: str | None = None) -> dict[str, Any]:
    """All that a restore needs, as plain data. A tracker keeps it up to date."""
    return {
        "key": key or uuid.uuid4().hex[:24],
        "curves": {},
        "shelf": [],
        "steps": 0,
        "best": None,
    }


def _now_ms() -> int:
    return time.time_ns() // 1_000_000


class Tracker:
    """With `sweep_name=None`, there is one trial and no parent run."""

    _live: ClassVar[dict[str, "Tracker"]] = {}

    def __init__(
        self,
        options: TrackingOptions,
        first: TrialInfo,
        sweep_name: str | None,
        state: dict[str, Any],
        notices: Notices,
        *,
        resumed: bool = False,
        time_ms: int | None = None,
        tags: dict[str, str] | None = None,
    ) -> None:
        self._options = options
        self._state = state
        self._notices = notices
        self._resumed = resumed
        self._key: str = state["key"]
        self._has_parent = sweep_name is not None
        self._curves = {trial: TrialState(**curve) for trial, curve in state["curves"].items()}
        self._runs: dict[str, TrialRun] = {}
        self._flatten = Flattener(options.include, options.exclude, notices.warn)
        self._scorer = Scorer(
            options.metric, state.setdefault("evaluates", first.evaluates), notices
        )
        self._saw_result = False
        self._tags = (provenance() if tags is None else tags) | dict(options.tags)

        # A second Ctrl-C skips Tune's last hook, so in a notebook the earlier fit may be open.
        if earlier := self._live.get(self._key):
            earlier.close("KILLED")
        default_name = storable(masked(first.env or first.algorithm))
        destination, user_run = resolve_destination(options, default_name, state.get("destination"))
        state["destination"] = asdict(destination)
        self._nesting = {PARENT_TAG: user_run} if user_run else {}
        for warning in destination_warnings(options, destination):
            notices.warn(warning)
        time_ms = time_ms or _now_ms()
        name = None if sweep_name is None else storable(sweep_name)[:_MAX_RUN_NAME]
        self._session = Session(
            self._journal_folder(),
            destination,
            Sweep(self._key, name, time_ms, options.model_name, options.keep_top_k, options.stage),
            secrets=options.secrets,
            offline=options.offline,
            drain_timeout=options.drain_timeout,
            notices=notices,
        )
        self._writer = self._session.writer
        state["journal"] = str(self.journal.folder)
        self._shelf = TopK(options, self._key, self._writer, state["shelf"])
        self._live[self._key] = self
        atexit.register(self.close, "KILLED")
        if name is not None:
            self._start_parent(name, first, time_ms)

    def _journal_folder(self) -> Path:
        """A restore appends to what is unsent, even if that is in a spare folder."""
        with suppress(KeyError, OSError):
            if (earlier := Journal(Path(self._state["journal"]))).exists():
                return earlier.folder
        return Path(self._options.journal_dir or default_root()) / self._key

    @property
    def journal(self) -> Journal:
        return self._writer.journal

    def _start_parent(self, name: str, first: TrialInfo, time_ms: int) -> None:
        mode = self._options.mode
        self._writer.append(Start(self._key, time_ms, name, None, self._resumed, mode))
        tags = {KIND_TAG: "sweep", "score_mode": mode, "algorithm": storable(first.algorithm)}
        if first.env:
            tags["env"] = storable(masked(first.env))
        self._writer.append(Annotate(self._key, self._tags | self._nesting | tags))

    def state(self) -> dict[str, Any]:
        curves = {trial: dict(vars(curve)) for trial, curve in self._curves.items()}
        return self._state | {"curves": curves}

    def run_of(self, trial_id: str) -> TrialRun | None:
        """The trial's run, while it is open."""
        return self._runs.get(trial_id)

    def open_trials(self) -> list[str]:
        return list(self._runs)

    def start_trial(self, info: TrialInfo, time_ms: int | None = None) -> None:
        """Also after a pause or a retry."""
        if run := self._runs.get(info.id):
            run.restart(info)
            return
        options = self._options
        known = info.id in self._curves
        curve = self._curves.get(info.id) or TrialState(self._new_run_key(info), "")
        interval = info.parallel_interval if self._scorer.is_from_evaluation else 0
        pairing = Pairing(self._shelf, self._writer, options, curve, interval)
        run = self._runs[info.id] = TrialRun(info, curve, self._writer, pairing)
        self._curves[info.id] = curve
        self._notices.secrets |= run.secrets
        curve.name = run.text(info.name)[:_MAX_RUN_NAME]
        parent = self._key if self._has_parent else None
        resumed = self._resumed or known
        self._writer.append(
            Start(curve.run, time_ms or _now_ms(), curve.name, parent, resumed, options.mode)
        )
        tags = self._tags | {KIND_TAG: "trial", "score_mode": options.mode}
        with_params = not options.log_params_on_trial_end
        run.announce(tags if parent else tags | self._nesting, with_params=with_params)
        self._check(info, run)

    def _new_run_key(self, info: TrialInfo) -> str:
        if not self._has_parent:
            return self._key
        # After a kill, Tune may give the id of a trial that it had not saved to other settings.
        config = PlainConfig(info.config).data
        searched = {
            path: value for path, value in leaves(config) if is_searched(path, info.searched)
        }
        return digest(f"{self._key} {info.id} {sorted(searched.items(), key=str)}", 24)

    def _check(self, info: TrialInfo, run: TrialRun) -> None:
        if self._options.metric is None and self._state["evaluates"] and not info.evaluates:
            self._notices.warn(
                "This sweep is ranked by evaluation return, so its trials without an "
                "evaluation_interval get no score. Pass metric=... to rank them all."
            )
        if run.secrets and info.is_rllib and self._options.keep_top_k != 0:
            self._notices.warn(
                "The config holds a secret. It is masked in params and artifacts, but RLlib "
                "pickles the config into each checkpoint, and checkpoints are uploaded. Have the "
                "env read the secret from an environment variable instead."
            )

    def log_result(
        self,
        trial_id: str,
        result: Result,
        previous: Result | None = None,
        time_ms: int | None = None,
    ) -> bool:
        """Whether a checkpoint is wanted. `previous` is the result that the trial went on from."""
        run, time_ms = self._runs[trial_id], time_ms or _now_ms()
        run.pairing.forget_result()
        self._writer.retry_postponed()
        self._saw_result = True
        donor = (previous or {}).get("trial_id", trial_id)
        if previous and donor != trial_id and donor in self._curves:
            run.copied(self._curves[donor], donor, previous)
        score, metrics = None, {}
        with self._notices.guard("reading a score"):
            score = self._scorer.read(result)
        with self._notices.guard("reading metrics"):
            metrics = fresh_metrics(result, self._flatten)
        if score:
            if is_better(score.value, run.curve.best, self._options.mode):
                run.curve.best = score.value
            best = score.value if run.curve.best is None else run.curve.best
            scores = {"best_score": best, "checkpoint_score": score.value}
            metrics = scores | metrics | scores  # MLflow's comparison plots a run's first metric.
        self._state["steps"] += run.log(result, metrics, time_ms)
        weights = run.weights(result)
        if score and is_better(score.value, self._state["best"], self._options.mode):
            self._announce_best(trial_id, score, weights.iteration - run.pairing.lag, time_ms)
        wanted = run.pairing.on_result(weights, score)
        if payload := result.get("rl_tracking"):
            with self._notices.guard("saving action histograms"):
                for notice in payload.get("notices", ()):
                    self._notices.warn(run.text(notice))
                if histograms := payload.get("action_histograms"):
                    run.add_histograms(histograms)
        return wanted

    def _announce_best(self, trial_id: str, score: Reading, iteration: int, time_ms: int) -> None:
        self._state["best"] = score.value
        run = self._runs[trial_id]
        tags = best_tags(score, trial_id, run.curve.name, iteration, run.searched_values())
        if self._has_parent:
            self._writer.append(Best(self._key, time_ms, self._state["steps"], score.value, tags))
        else:
            self._writer.append(Annotate(self._key, tags))

    def add_checkpoint(
        self,
        trial_id: str,
        fill: CheckpointWriter,
        iteration: int | None = None,
        name: str | None = None,
    ) -> None:
        """By default it is of the last result. `fill` is called only if it is worth keeping.

        One with a `name` is in Tune's storage, and `fill` may be called for it later.
        """
        unranked = self._scorer.has_nothing_to_rank_by and self._options.keep_top_k != 0
        if unranked:
            self._notices.warn(
                "The results have no episode return, so checkpoints are registered without a "
                "score and nothing is staged. Pass metric=... to rank them."
            )
        if run := self._runs.get(trial_id):
            run.pairing.on_checkpoint(fill, iteration, name, even_unscored=unranked)

    def best_checkpoint(self, trial_id: str) -> str | None:
        """The name of the trial's best checkpoint in Tune's storage."""
        return self._curves[trial_id].best_checkpoint if trial_id in self._curves else None

    def add_videos(self, trial_id: str, videos: list[tuple[str, bytes]]) -> None:
        for name, content in videos:
            self._runs[trial_id].add_file(f"videos/{name}", content)

    def end_trial(self, trial_id: str, status: str, time_ms: int | None = None) -> None:
        if run := self._runs.pop(trial_id, None):
            if self._options.log_params_on_trial_end:
                run.log_params()
            run.end(status, time_ms or _now_ms())
            self._shelf.forget(run.curve.run)

    def close(
        self, status: str, error: str | None = None, time_ms: int | None = None, quiet: bool = False
    ) -> None:
        """End the sweep, and wait for its delivery. Trials that are still open were killed."""
        if self._live.get(self._key) is not self:
            return
        del self._live[self._key]
        atexit.unregister(self.close)
        for trial_id in self.open_trials():
            with self._notices.guard("ending a run"):
                self.end_trial(trial_id, "KILLED", time_ms)
        with self._notices.guard("ending the sweep"):
            self._session.save_postponed()
            if self._has_parent:
                if error:
                    tags = {"error": masked(storable(error), self._notices.secrets)[-5000:]}
                    self._writer.append(Annotate(self._key, tags))
                self._writer.append(End(self._key, time_ms or _now_ms(), status))
            if self._state["best"] is not None:
                self._writer.append(Illustrate(self._key, "sweep"))
            self._explain_the_registry(quiet)
        with self._notices.guard("delivering to MLflow"):
            self._session.close(quiet=quiet)

    def _explain_the_registry(self, quiet: bool) -> None:
        if self._options.keep_top_k == 0 or not self._saw_result or self._writer.postponed:
            return
        best, saved = self._state["best"], self._shelf.best_score
        if best is None:
            self._scorer.explain_no_score()
        elif saved is None:
            self._notices.warn(
                "No checkpoint came with a score, so nothing is staged. A function must report "
                "them together: tune.report(metrics, checkpoint=...); a class needs "
                "a save_checkpoint that works. Pass keep_top_k=0 to log metrics alone."
            )
        elif is_better(best, saved, self._options.mode) and not quiet:
            self._notices.warn(
                f"The best score, {best:g}, has no checkpoint: none was saved with it, or its save "
                f"failed. The best that is registered has {saved:g}."
            )
