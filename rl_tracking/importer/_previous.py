"""What MLflow holds from earlier imports of a folder, so that only what is new is sent."""

import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rl_tracking.delivery import Annotate, Best, Event, Log, Start, Sweep, ranking_key
from rl_tracking.errors import ArgumentError
from rl_tracking.importer._folders import TrialFolder
from rl_tracking.importer._warnings import elsewhere
from rl_tracking.registry import Version, search_versions
from rl_tracking.scores import BEST_SCORE, DEFAULT_MODE, Measurement, Tag, beats
from rl_tracking.store import KEY_TAG, KIND_TAG, PARENT_TAG, Client, experiment_named, runs_tagged
from rl_tracking.tracking import TrackingOptions, TrialInfo
from rl_tracking.utils.text import digest

RANKING_TAG = "imported_with"
LAG_TAG = "rl_tracking_training_lag"
_COUNTS_TAG = "rl_tracking_imported"
_FILES_TAG = "rl_tracking_imported_files"  # An earlier release did not set it.
_CLOCKS_MS = 3_600_000  # How far the clocks of a driver and a trial may be apart


# MLflow stores these three hashes, so none of them may change.
def _sweep_key(first: TrialFolder) -> str:
    """The key of the sweep that begins with this trial. The folder may move or grow."""
    timestamp = first.results.marks[0].timestamp if first.results.marks else None
    # Tune's ids are short, so two experiments may share one; they do not also share the second.
    told_apart = int(timestamp) if timestamp else json.dumps([first.info.config, first.path.name])
    return digest(f"import {first.info.id} {told_apart}", 24)


def ranking(options: TrackingOptions) -> str:
    metric = f"--metric {options.metric}" if options.metric else "no --metric"
    return f"{metric} and --mode {options.mode}"


def _counts_hash(trials: Sequence[TrialFolder], options: TrackingOptions) -> str:
    """A hash of how far each trial has come, and of the options that decide what is imported."""
    counts = [(trial.info.id, len(trial.results.marks), trial.status) for trial in trials]
    choices = options.keep_top_k, options.model_name, options.include, options.exclude
    return digest(repr((sorted(counts), choices, ranking(options))), 16)


def _files_hash(trials: Sequence[TrialFolder]) -> str:
    """A hash of the trials' results, configs and errors, and of which checkpoints they have."""
    content = hashlib.sha256()
    for trial in trials:
        content.update(ascii((trial.info.config, trial.error, sorted(trial.checkpoints))).encode())
        if trial.results.marks:
            with trial.results.path.open("rb") as file:
                for block in iter(partial(file.read, 2**20), b""):
                    content.update(block)
    return content.hexdigest()[:16]


def _search_order(trial: TrialInfo) -> tuple[bool, str]:
    """Tune's ids count up in the order of the search, which also decides in a live sweep."""
    return not trial.config, trial.id if re.fullmatch(r"\w{5}_\d{5}", trial.id) else "~"


def not_tracked(
    client: Client, experiment_name: str, trials: Sequence[TrialFolder]
) -> list[TrialFolder]:
    """The trials that the callback has not sent to an experiment while they ran."""
    experiment = experiment_named(client, experiment_name)
    if experiment is None:
        return list(trials)
    seconds = filter(None, (trial.results.first_timestamp for trial in trials))
    times = [1000 * second for second in seconds]
    tracked = set()
    for sweep in runs_tagged(client, experiment.experiment_id, KIND_TAG, "sweep"):
        info, is_imported = sweep.info, sweep.data.tags.keys() & {RANKING_TAG, _COUNTS_TAG}
        # Tune's ids are short, so a sweep of another time may have the same.
        began, ended = info.start_time - _CLOCKS_MS, (info.end_time or math.inf) + _CLOCKS_MS
        if is_imported or info.lifecycle_stage != "active":
            continue
        if any(began <= time <= ended for time in times):
            runs = runs_tagged(client, experiment.experiment_id, PARENT_TAG, info.run_id)
            tracked |= {run.data.tags.get("trial_id") for run in runs}
    return [trial for trial in trials if trial.info.id not in tracked]


class PreviousImport:
    """What an earlier import of a folder left. Its parent run is tagged once all has arrived."""

    def __init__(
        self, client: Client, options: TrackingOptions, trials: Sequence[TrialFolder]
    ) -> None:
        self._client = client
        self._trials = trials
        self._experiment_name = options.experiment_name or ""
        self._parent = parent = self._find_parent()
        self._tags: dict[str, str] = parent.data.tags if parent else {}
        self.options = options = self._with_its_metric(options)
        self._hashes = {_FILES_TAG: _files_hash(trials), _COUNTS_TAG: _counts_hash(trials, options)}
        self.key = self._tags.get(KEY_TAG) or _sweep_key(trials[0])
        self.is_deleted = bool(parent) and parent.info.lifecycle_stage != "active"
        infos = [trial.info for trial in trials]
        same_env = [t for t in infos if parent and t.env_id == self._tags.get(Tag.ENV)]
        self.first = min(same_env or infos, key=_search_order)
        # An earlier release ranked all envs as one, and its versions must not meet others.
        self.splits_by_env = all(
            version.tags.get(Tag.ENV) in (None, self.first.env_id)
            for version in self._versions_of(None)
        )
        # So did it pair a training return with its own iteration, and a version must not double.
        self.lags_training = LAG_TAG in self._tags or not self._versions_of(None)
        envs = {trial.env_id for trial in infos} - {None, self.first.env_id}
        self._other_envs = envs if self.splits_by_env else set()

    def _with_its_metric(self, options: TrackingOptions) -> TrackingOptions:
        """Without a --metric, a sweep keeps the one that it was imported with."""
        before = re.fullmatch(
            r"--metric (.+) and --mode (max|min)", self._tags.get(RANKING_TAG, "")
        )
        if (
            before
            and self.scored_by
            and not options.metric
            and options.mode in (DEFAULT_MODE, before[2])
        ):
            return replace(options, metric=before[1], mode="min" if before[2] == "min" else "max")
        return options

    def _find_parent(self) -> Any:
        """The sweep's run. Any trial may have given it its key, if earlier ones were added."""
        experiment = experiment_named(self._client, self._experiment_name)
        for place, trial in enumerate(self._trials if experiment else ()):
            for run in runs_tagged(
                self._client, experiment.experiment_id, KEY_TAG, _sweep_key(trial)
            ):
                if place == 0 or run.info.lifecycle_stage == "active":
                    return run
        return None

    def runs(self) -> list[Any]:
        """The sweep's run and those of its trials."""
        parent = self._parent
        if parent is None:
            return []
        experiment_id, run_id = parent.info.experiment_id, parent.info.run_id
        return [parent, *runs_tagged(self._client, experiment_id, PARENT_TAG, run_id)]

    @property
    def scored_by(self) -> str | None:
        """The metric that it found scores in, if any."""
        return self._tags.get(Tag.METRIC) if BEST_SCORE in self._tags else None

    def check_score(self) -> None:
        """Refuse another score than last time: MLflow cannot replace a point, so they would mix."""
        before = self._tags.get(RANKING_TAG)
        if self.scored_by and before not in (None, ranking(self.options)):
            raise ArgumentError(
                f"This folder was imported with {before}. Give the same again, or "
                f"{elsewhere(self.options)}."
            )

    def is_up_to_date(self) -> bool:
        if _FILES_TAG in self._tags:
            return self._hashes.items() <= self._tags.items()
        has_scores = self.options.metric is None and any(t.results.returns for t in self._trials)
        return (
            self._tags.get(_COUNTS_TAG) == self._hashes[_COUNTS_TAG]
            and bool(self.scored_by or not has_scores)
            and not self._has_gained_checkpoints()
        )

    def _has_gained_checkpoints(self) -> bool:
        """Whether checkpoints came into the folder after an import that did not record them."""
        imported = max((version.created_ms / 1000 for version in self.versions()), default=None)
        return self.options.keep_top_k != 0 and any(
            imported is None or trial.results.path.stat().st_ctime < imported < path.stat().st_ctime
            for trial in self._trials
            for path in trial.checkpoints.values()
        )

    def versions(self) -> list[Version]:
        """The sweep's versions, in the models of all of its envs."""
        return [version for env in (None, *self._other_envs) for version in self._versions_of(env)]

    def _versions_of(self, other_env: str | None) -> list[Version]:
        options = self.options
        experiment = self._client.host.without_folder(self._experiment_name)
        sweep = Sweep(model=options.model_name, env=self.first.env_id)
        names = sweep.models_for(experiment, other_env)
        if options.keep_top_k == 0 or self._client.why_no_model(names[0]):
            return []
        ranking = Tag.RANKING, ranking_key(self.key, other_env)
        return [each for name in names for each in search_versions(self._client, name, ranking)]

    def completed_versions(self) -> list[Version]:
        """The versions of a finished import. Others may still lack their card or their stage."""
        return self.versions() if _COUNTS_TAG in self._tags else []

    def record(self) -> None:
        """Note that all of the folder has arrived."""
        run_id = (self._parent or self._find_parent()).info.run_id
        for tag, value in self._hashes.items():
            self._client.set_tag(run_id, tag, value)


class OnlyNew:
    """Drops from events the points and params that MLflow's `runs` have.

    Each metric goes on from its own last point, so one that is new gets its whole history.
    """

    def __init__(self, runs: Sequence[Any], mode: str) -> None:
        self._mode = mode
        data = {run.data.tags.get(KEY_TAG): run.data for run in runs}
        self._params = {key: each.params for key, each in data.items()}
        self._tags = {key: each.tags for key, each in data.items()}
        self._last = {
            key: {point.key: point for point in each.to_proto().metrics}
            for key, each in data.items()
        }

    def news_in(self, event: Event) -> Event:
        if event.run not in self._last:
            return event
        last = self._last[event.run]
        if isinstance(event, Start):  # A resumed run would take no metric at its earlier steps.
            return replace(event, resumed=False)
        if isinstance(event, Log):
            metrics = {
                key: value
                for key, value in event.metrics.items()
                if key not in last
                or (event.step, event.time_ms) > (last[key].step, last[key].timestamp)
            }
            return replace(event, metrics=metrics)
        if isinstance(event, Annotate):
            stored = self._params[event.run]
            return replace(event, params={k: v for k, v in event.params.items() if k not in stored})
        if isinstance(event, Best) and BEST_SCORE in last:
            best = last[BEST_SCORE]
            stored = self._score(best.value, self._tags[event.run])
            offered = self._score(event.score, event.tags)
            if not (offered and beats(offered, stored)):
                return Annotate(event.run, event.tags)
            best.step = max(event.step, best.step + 1)  # The curve's last point is the best.
            return replace(event, step=best.step)
        return event

    def _score(self, value: float, tags: Mapping[str, str]) -> Measurement | None:
        return Measurement.from_tags({**tags, Tag.SCORE: repr(value), Tag.MODE: self._mode})
