"""One sweep's tracker: results and checkpoints go in, and events come out."""

import atexit
import json
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Protocol

from rl_tracking.delivery import Annotate, Best, End, Illustrate, Start
from rl_tracking.flavor import WITHHELD_KEYS
from rl_tracking.registry import Version
from rl_tracking.results import (
    CHECKPOINT_SCORE,
    GRID_SCORE,
    OUR_PREFIX,
    PAYLOAD,
    Flattener,
    PlainConfig,
    Result,
    fresh_metrics,
    is_searched,
    leaves,
    safe_part,
)
from rl_tracking.scores import BEST_SCORE, Measurement, Tag
from rl_tracking.store import KEY_TAG, KIND_TAG, PARENT_TAG
from rl_tracking.tracking._recording import SMALL_FILES, Fill, Recording
from rl_tracking.tracking._state import KeptCheckpoint, SweepState, TrialState
from rl_tracking.tracking._trial import LONGEST_TAG, Counters, TrialInfo
from rl_tracking.tracking.checkpoints._pairing import Pairing
from rl_tracking.tracking.checkpoints._scoring import Scorer, TuneObjective
from rl_tracking.tracking.checkpoints._top_k import Rankings, ShortlistFor, TopK
from rl_tracking.tracking.media import Inbox
from rl_tracking.tracking.runs._health import HealthLog
from rl_tracking.tracking.runs._media import MediaLog
from rl_tracking.tracking.runs._provenance import Provenance
from rl_tracking.tracking.runs._run import TrialRun
from rl_tracking.tracking.runs._texts import (
    SETTINGS,
    best_score_tags,
    colour_of,
    sweep_settings,
)
from rl_tracking.utils.clock import now_ms
from rl_tracking.utils.secrets import masked, recognised, remember
from rl_tracking.utils.text import digest, storable

_OUR_METRICS = (BEST_SCORE, CHECKPOINT_SCORE, GRID_SCORE)


def recall_secrets(state: SweepState, info: TrialInfo) -> None:
    """Recognise the secrets in a trial's config that its sweep knew before a restore."""
    if state.fingerprints:
        remember(recognised(json.dumps(info.plain(info.config).data), state.fingerprints))


@dataclass(frozen=True)
class SweepStart:
    """What is known of a sweep as it begins. Without a `name`, it is one trial with no parent."""

    name: str | None
    first: TrialInfo  # In the order of the search
    time_ms: int = field(default_factory=now_ms)
    resumed: bool = False
    tunes: TuneObjective = field(default_factory=TuneObjective)
    tags: dict[str, str] | None = None  # For every run; by default the record of this program


class Finale(Protocol):
    """The end of a live sweep, which may hold a playoff."""

    shortlist_for: ShortlistFor | None

    def conclude(self, rankings: list[TopK], status: str, *, quiet: bool) -> list[str]:
        """Hold any playoffs, close the session, and say how each ranking ended, in these lines."""


class Tracker:
    """Decides what to record of a sweep. The Tune callback, plain loops and `import` drive it."""

    _open: ClassVar[dict[str, "Tracker"]] = {}

    def __init__(
        self,
        recording: Recording,
        start: SweepStart,
        record: Provenance,
        *,
        inbox: Inbox | None = None,
        finale: Finale | None = None,
    ) -> None:
        options, state, notices = recording.options, recording.state, recording.notices
        self.recording = recording
        self._options, self._state, self._notices = options, state, notices
        self._secrets = record.secrets
        user_tags = {tag: masked(text, record.secrets) for tag, text in options.tags}
        # We find runs again by our own tags.
        recording.user_tags = {
            tag: text for tag, text in user_tags.items() if not tag.startswith("rl_tracking_")
        }
        self._tags = record.tags | user_tags
        self._files = record.files
        self._nesting = {PARENT_TAG: record.outer_run} if record.outer_run else {}
        self._resumed = start.resumed
        self._has_parent = start.name is not None
        self._finale = finale
        self._saw_result = False
        self._runs: dict[str, TrialRun] = {}
        self._flatten = Flattener(options.include, options.exclude, notices.warn)
        # The rules read what `include` and `exclude` keep out of MLflow, too.
        self._flatten_all = Flattener() if options.include is not None or options.exclude else None
        self._health = HealthLog(recording)
        self.media = MediaLog(inbox, recording, self._flatten, self._health) if inbox else None
        if state.evaluates is None:
            state.evaluates = start.first.evaluates
        self._scorer = Scorer(recording, start.tunes)
        shortlist_for = finale.shortlist_for if finale else None
        self._rankings = Rankings(recording, start.first, shortlist_for)
        self._open[state.key] = self
        atexit.register(self.close, "KILLED")
        if recording.sweep.name is not None:
            self._start_sweep(recording.sweep.name, start.first, start.time_ms)

    @classmethod
    def close_earlier(cls, key: str) -> None:
        """A second Ctrl-C skips Tune's last hook, so in a notebook an earlier fit may be open."""
        if key in cls._open:
            cls._open[key].close("KILLED")

    def scored_rankings(self) -> list[TopK]:
        """The top k of each env that has a score."""
        return [top for top in self._rankings if top.ranking.best is not None]

    def _start_sweep(self, name: str, first: TrialInfo, time_ms: int) -> None:
        """Open the parent run, before any trial."""
        key, mode = self._state.key, self._state.mode
        self.recording.append(Start(key, time_ms, name, None, self._resumed, mode))
        tags = {KIND_TAG: "sweep", Tag.MODE: mode, "algorithm": storable(first.algorithm)}
        if first.env:
            tags[Tag.ENV] = storable(masked(first.env))
        searched = [storable(name.lstrip("_")) for name in first.searched]
        env = None if "env" in searched else first.env_id
        tags[SETTINGS] = sweep_settings(tags["algorithm"], env, searched)
        self.recording.append(Annotate(key, self._tags | self._nesting | tags | first.lineage_tags))
        if self._files:
            with self._notices.guard("saving the record of the code"):
                self.recording.upload_files(key, self._files, self._secrets)
            if sum(map(len, self._files.values())) > SMALL_FILES // 2:  # Too much for each trial
                self._files = {}

    def run_of(self, trial_id: str) -> TrialRun:
        """The run of a trial that is open."""
        return self._runs[trial_id]

    def open_trials(self) -> list[str]:
        return list(self._runs)

    def start_trial(self, info: TrialInfo, time_ms: int | None = None) -> None:
        """Open the trial's run, or continue it after a pause or a retry."""
        if self._resumed:
            recall_secrets(self._state, info)
        keys = (*self._options.secrets, *info.config.get(WITHHELD_KEYS, ()))
        info = replace(info, secret_keys=keys, secrets=self._secrets)
        top = self._rankings.of(info)
        if run := self._runs.get(info.id):
            run.restart(info)
            if top is not run.pairing.top:  # PBT copied a trial of another env.
                run.pairing.release()
                run.pairing.top = top
        else:
            run = self._open_run(info, top, time_ms or now_ms())
        self._notices.secrets |= run.secrets
        self._state.fingerprints = sorted({*self._state.fingerprints, *run.fingerprints})
        self._aim(run)
        self._health.start(info.id, run)
        if self.media:
            self.media.start(info.id)

    def _open_run(self, info: TrialInfo, top: TopK, time_ms: int) -> TrialRun:
        options, trials = self._options, self._state.trials
        resumed = self._resumed or info.id in trials
        state = trials.get(info.id) or TrialState(self._new_run_key(info), "")
        pairing = Pairing(self.recording, state, top, is_rllib=info.is_rllib)
        run = self._runs[info.id] = TrialRun(info, state, self.recording, pairing)
        trials[info.id] = state
        run.take_names()
        parent = self._state.key if self._has_parent else None
        self.recording.append(
            Start(state.run, time_ms, state.title, parent, resumed, self._state.mode)
        )
        tags = self._tags | {KIND_TAG: "trial"} | ({} if parent else self._nesting)
        tags.setdefault("mlflow.runColor", colour_of(self._state.key, len(trials)))
        run.announce(tags, self._files, with_params=not options.log_params_on_trial_end)
        return run

    def _new_run_key(self, info: TrialInfo) -> str:
        if not self._has_parent:
            return self._state.key
        # After a kill, Tune may give the id of a trial that it had not saved to other settings.
        config = PlainConfig(info.config).data
        searched = {
            path: value for path, value in leaves(config) if is_searched(path, info.searched)
        }
        return digest(f"{self._state.key} {info.id} {sorted(searched.items(), key=str)}", 24)

    def _aim(self, run: TrialRun) -> None:
        """Apply the sweep's objective, as far as it is known, to a trial."""
        state, info = self._state, run.info
        run.aim(state.mode, self._scorer.task_of(info))
        is_evaluated = self._scorer.is_from_evaluation
        run.pairing.parallel_interval = info.parallel_interval if is_evaluated else 0
        if not state.is_settled:
            return
        if state.metric is None and state.evaluates and not info.evaluates:
            self._notices.warn(
                "This sweep is ranked by evaluation return, so its trials without an "
                "evaluation_interval get no score. Pass metric=... to rank them all.",
                "not evaluated",
            )
        else:
            self._rankings.check_task(run.pairing.top, run.task)

    def _settle_objective(self, first_run: TrialRun, first_result: Result) -> None:
        mode = self._state.mode
        self._scorer.settle(first_run.info, first_result)
        if self._has_parent and self._state.mode != mode:
            self.recording.append(Annotate(self._state.key, {Tag.MODE: self._state.mode}))
        for run in self._runs.values():
            self._aim(run)

    def note_registered(self, versions: Iterable[Version]) -> None:
        """Count in what an earlier import registered, so that it is not offered the stage again."""
        by_key = {top.key: top for top in self._rankings}
        for version in versions:
            trained = version.evidence.trained
            score = replace(trained, ranking="") if trained else None  # As the new scores are
            kept = KeptCheckpoint(score, version.tags.get(KEY_TAG, ""))
            by_key[version.tags[Tag.RANKING]].ranking.kept.append(kept)

    def note_copy(self, trial_id: str, donor_id: str, counters: Counters) -> None:
        """Note that PBT gave a trial the weights that another had at `counters`."""
        donor = self._state.trials.get(donor_id)
        if donor and donor_id != trial_id:
            self._runs[trial_id].copied(donor, donor_id, counters)
            self._health.note_copy(trial_id)

    def log_result(
        self,
        trial_id: str,
        result: Result,
        *,
        time_ms: int | None = None,
        is_fresh: bool | None = None,
        with_advice: bool = True,
    ) -> bool:
        """Log a result, and say whether a checkpoint of its weights is wanted.

        `is_fresh` says whether its evaluation is this iteration's, if the result cannot tell.
        Without `with_advice`, the warnings that it carries from the trial are not shown.
        """
        run, time_ms = self._runs[trial_id], time_ms or now_ms()
        run.pairing.forget_result()
        self.recording.writer.retry_postponed()
        self._saw_result, self._state.seconds = True, self.recording.elapsed()
        score, metrics = None, {}
        with self._notices.guard("reading a score"):
            if not self._state.is_settled:
                self._settle_objective(run, result)
            score = self._scorer.read(result, run, is_fresh)
        with self._notices.guard("reading metrics"):
            metrics = fresh_metrics(result, self._flatten, is_fresh)
        steps_before = self._state.steps
        self._log(run, result, metrics, score, time_ms)
        if self._scorer.is_of_earlier_weights(result, run.info, self._state.steps - steps_before):
            run.pairing.is_scored_by_training = run.pairing.top.has_gaps = True
        else:
            run.pairing.is_scored_by_training = False
        if not run.is_repeating:
            with self._notices.guard("checking a trial's health"):
                if self._flatten_all:
                    metrics = fresh_metrics(result, self._flatten_all, is_fresh)
                self._health.read_result(trial_id, metrics)
        shown = self._flatten.take_media()
        if self.media and not run.is_repeating:
            self.media.on_result(trial_id, run.state.step, shown)
        checkpoint = run.checkpoint_ref(result)
        if score and run.pairing.top.note_score(score):
            self._announce_best(run, score, time_ms)
        wanted = run.pairing.on_result(checkpoint, score, result)
        if payload := result.get(PAYLOAD):
            with self._notices.guard("saving action histograms"):
                for notice in payload.get("notices", ()) if with_advice else ():
                    self._notices.warn(run.text(notice))
                if histograms := payload.get("action_histograms"):
                    run.add_histograms(histograms)
        return wanted

    def _log(
        self,
        run: TrialRun,
        result: Result,
        metrics: dict[str, float],
        score: Measurement | None,
        time_ms: int,
    ) -> None:
        """Log a result's metrics and its score. A name that the user's metrics have is theirs."""
        state, taken = self._state, self._state.taken_names
        taken += [name for name in _OUR_METRICS if name in metrics and name not in taken]
        if score:
            best = run.note_score(score)
            scores = {BEST_SCORE: best.value, CHECKPOINT_SCORE: score.value}
            ours = {OUR_PREFIX + key if key in taken else key: scores[key] for key in scores}
            metrics = ours | metrics  # MLflow's comparison plots a run's first metric.
        state.steps += run.log(result, metrics, time_ms)
        if score and GRID_SCORE not in taken and not self._flatten.excludes(GRID_SCORE):
            run.log_on_grid(score.value, state.spacings, time_ms)

    def _announce_best(self, run: TrialRun, score: Measurement, time_ms: int) -> None:
        """Note an env's new best. The parent's own best score is the first env's."""
        top, state = run.pairing.top, self._state
        metric = score.objective.metric
        tags = best_score_tags(score) | {
            "best_trial_id": run.info.id,
            "best_trial_name": run.state.name,
            Tag.METRIC: metric,
        }
        if top.other_env:
            self.recording.append(Annotate(state.key, {Tag.METRIC: metric}))
        elif self._has_parent:
            self.recording.append(Best(state.key, time_ms, state.steps, score.value, tags))
        else:
            self.recording.append(Annotate(state.key, tags))

    def add_checkpoint(
        self,
        trial_id: str,
        write: Fill,
        iteration: int | None = None,
        name: str | None = None,
    ) -> None:
        """Offer a checkpoint of `iteration`, by default the last. It is written only if wanted.

        One with a `name` is in Tune's storage, and `write` may be called for it later.
        """
        unranked = self._scorer.has_nothing_to_rank_by and self._options.keep_top_k != 0
        if unranked:
            self._notices.warn(
                "The results have no episode return, so checkpoints are registered without a "
                "score and nothing is staged. Pass metric=... to rank them.",
                "no score",
            )
        if run := self._runs.get(trial_id):
            run.pairing.on_checkpoint(write, iteration, name, even_unscored=unranked)

    def add_last_weights(self, trial_id: str, write: Fill, iteration: int) -> None:
        """Offer the playoff the weights that a trial ends with, if they had no checkpoint."""
        self._runs[trial_id].pairing.save_last_weights(write, iteration)

    def best_checkpoint(self, trial_id: str) -> str | None:
        """The name of the trial's best checkpoint in Tune's storage."""
        state = self._state.trials.get(trial_id)
        return state.best_checkpoint if state else None

    def add_videos(self, trial_id: str, videos: list[tuple[str, bytes]]) -> None:
        for name, content in videos:
            self._runs[trial_id].add_files({safe_part(f"videos/{name}"): content})

    def end_trial(self, trial_id: str, status: str, time_ms: int | None = None) -> None:
        if run := self._runs.pop(trial_id, None):
            if self.media:
                with self._notices.guard("saving a trial's artifacts"):
                    self.media.end(trial_id)
            with self._notices.guard("checking a trial's health"):
                self._health.end(trial_id, status)
            if self._options.log_params_on_trial_end:
                run.log_params()
            run.end(status, time_ms or now_ms())
            run.pairing.top.forget(run.state.run)

    def close(
        self, status: str, error: str | None = None, time_ms: int | None = None, quiet: bool = False
    ) -> None:
        """End the sweep, and wait for its delivery."""
        if self._open.get(self._state.key) is not self:
            return
        del self._open[self._state.key]
        atexit.unregister(self.close)
        recording = self.recording
        with self._notices.guard("ending the sweep"):
            self._end_sweep(status, error, time_ms)
            if recording.packer:
                recording.packer.wait()
            recording.session.save_postponed()
            if not recording.writer.postponed:
                self._explain_the_registry(quiet)
        lines = []
        try:
            if self._finale:
                lines = self._finale.conclude(self.scored_rankings(), status, quiet=quiet)
            else:
                with self._notices.guard("delivering to MLflow"):
                    recording.session.close(quiet=quiet)
        finally:
            with self._notices.guard("summing up the sweep's health"):
                self._health.close(status, lines)

    def _end_sweep(self, status: str, error: str | None, time_ms: int | None) -> None:
        """End the parent run. Trials that are still open were killed."""
        for trial_id in self.open_trials():
            with self._notices.guard("ending a run"):
                self.end_trial(trial_id, "KILLED", time_ms)
        if self.media:
            with self._notices.guard("saving the last artifacts"):
                self.media.collect(is_last=True)
        key = self._state.key
        if best := self._state.rankings[0].best:
            self.recording.append(Annotate(key, best_score_tags(best)))
        if self._has_parent:
            self._health.describe_sweep()
            if error:
                tags = {"error": masked(storable(error), self._notices.secrets)[-LONGEST_TAG:]}
                self.recording.append(Annotate(key, tags))
            self.recording.append(End(key, time_ms or now_ms(), status))
        if self.scored_rankings():
            self.recording.append(Illustrate(key, "sweep"))

    def _explain_the_registry(self, quiet: bool) -> None:
        """At the end, say why the registry lacks what the user may expect of it."""
        if self._options.keep_top_k != 0 and self._saw_result:
            if self.scored_rankings():
                self._rankings.explain_gaps(quiet)
                self._scorer.explain_constant_scores()
            else:
                self._scorer.explain_no_score()
