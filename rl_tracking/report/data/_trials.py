"""Trials and their metric histories, read from MLflow."""

import difflib
import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.results import CHECKPOINT_SCORE, STEP_KEYS, nearest_keys, our_key
from rl_tracking.rllib import RERUN_TAG
from rl_tracking.scores import DEFAULT_MODE, Objective, Tag
from rl_tracking.store import KIND_TAG, PARENT_TAG, Client, every_page, metric_history
from rl_tracking.utils.text import listed, root_cause

Floats = NDArray[np.float64]

IS_TRIAL = f"tags.{KIND_TAG} = 'trial'"
# A SQL store keeps infinity as the largest float.
_LARGEST = 1e150
_EXPERIMENTS_PER_QUERY = 100


class History(NamedTuple):
    """Finite values, one for each step, in the order of the steps."""

    steps: Floats
    values: Floats


@dataclass(frozen=True)
class Trial:
    """A trial, as its run in MLflow shows it."""

    run_id: str
    name: str
    status: str
    params: dict[str, str]
    tags: dict[str, str]
    latest: dict[str, float]  # The last value of each metric
    score_metric: str
    defaults: dict[str, str] = field(default_factory=dict)  # Of params that only others logged

    @classmethod
    def of(cls, run: Any, parent: Any = None) -> "Trial":
        tags = run.data.tags
        score_metric = (parent.data.tags if parent else tags).get(Tag.METRIC, "")
        name = run.info.run_name or run.info.run_id
        return cls(
            run_id=run.info.run_id,
            name=name,
            status=run.info.status,
            params=run.data.params,
            tags=tags,
            latest=run.data.metrics,
            score_metric=score_metric,
        )

    def as_tune_named(self) -> "Trial":
        """The trial under Tune's name, unless someone has renamed its run."""
        name = self.tags.get("trial_name", self.name) if self.has_our_name else self.name
        return replace(self, name=name)

    @property
    def has_our_name(self) -> bool:
        """Whether its run is named by its searched values."""
        return bool(re.search(r" #\w+$", self.name))

    @property
    def id(self) -> str:
        return self.tags.get("trial_id", self.run_id)

    @property
    def sweep(self) -> str:
        return self.tags.get(PARENT_TAG, self.run_id)

    @property
    def rerun_of(self) -> str | None:
        """The run that it trains again."""
        return self.tags.get(RERUN_TAG)

    @property
    def objective(self) -> Objective:
        own = Objective.from_tags(self.tags)
        # The tag `env` may be the user's own. A task that was typed into its tag has no env.
        if own.task and (own.task.env or own.task.settings is not None):
            own = replace(own, env=own.task.env)
        return replace(own, metric=self.score_metric or "score", mode=own.mode or DEFAULT_MODE)

    @property
    def task_name(self) -> str:
        return self.objective.task.name if self.objective.task else ""

    @property
    def score_key(self) -> str:
        return our_key(CHECKPOINT_SCORE, self.latest)

    @property
    def cause(self) -> str:
        """The root cause of its last failure."""
        return root_cause(self.tags.get("error", ""))

    @property
    def iterations(self) -> float:
        return self.latest.get("training_iteration", 0)

    @property
    def last_step(self) -> float:
        return next((self.latest[key] for key in STEP_KEYS if key in self.latest), self.iterations)

    @property
    def step_unit(self) -> str:
        if self.latest.keys() & STEP_KEYS:
            return "env steps"
        # `include=` may have left both counters out.
        return "iteration" if "training_iteration" in self.latest else "step"

    @property
    def searched(self) -> list[str]:
        with suppress(ValueError, TypeError):  # Anyone can edit a tag.
            return [str(name) for name in json.loads(self.tags.get("searched_params", "[]"))]
        return []


def require_names(experiment: object, **optional: object) -> None:
    given = {name: value for name, value in optional.items() if value is not None}
    for name, value in {"experiment": experiment, **given}.items():
        if not isinstance(value, str):
            raise ArgumentError(f"{name}={value!r} is not valid: give one name, as text.")


def find_experiment(client: Client, name: str) -> Any:
    """The experiment with this name, else with this id."""
    experiment = client.get_experiment_by_name(name)
    if experiment is not None:
        if experiment.lifecycle_stage == "active":
            return experiment
        raise NotFoundError(
            f"The experiment {name!r} is deleted. Restore it with "
            f"`mlflow experiments restore -x {experiment.experiment_id}`."
        )
    experiments = list(every_page(client.search_experiments))
    for experiment in experiments:
        if experiment.experiment_id == name:
            return experiment
    nearest = difflib.get_close_matches(name, [e.name for e in experiments], n=10, cutoff=0)
    raise NotFoundError(f"There is no experiment {name!r}. Experiments: {', '.join(nearest)}.")


def read_trials(
    client: Client, experiment: Any, sweep: str | None = None, *, with_others: bool = False
) -> list[Trial]:
    """An experiment's trials, oldest first. `sweep` is the name or the id of a parent run.

    `with_others` takes the runs of other loggers for trials too.
    """

    def search(query: str, *kinds: str | None) -> list[Any]:
        found = every_page(client.search_runs, [experiment.experiment_id], query, max_results=500)
        runs = (run for run in found if run.data.tags.get(KIND_TAG) in kinds)
        return sorted(runs, key=lambda run: (run.info.start_time or 0, run.info.run_name or ""))

    parents = {run.info.run_id: run for run in search(f"tags.{KIND_TAG} = 'sweep'", "sweep")}
    if sweep is None and with_others:
        every = search("", "trial", None)
        runs = [run for run in every if KIND_TAG in run.data.tags]
        runs += [run for run in every if KIND_TAG not in run.data.tags and run.data.metrics]
    elif sweep is None:
        runs = search(IS_TRIAL, "trial")
    elif named := [id for id, run in parents.items() if sweep in (id, run.info.run_name)]:
        runs = [
            run for id in named for run in search(children_of(id), "trial") if is_child(run, id)
        ]
    else:
        names = {run.info.run_name for run in parents.values()}
        nearest = ", ".join(difflib.get_close_matches(sweep, names, n=10, cutoff=0)) or "none"
        raise NotFoundError(f"{experiment.name!r} has no sweep {sweep!r}. Its sweeps: {nearest}.")
    if not runs:
        raise NotFoundError(
            f"The experiment {experiment.name!r} has no trials that rl_tracking logged. "
            "`rl-tracking import` brings in a Tune folder."
        )
    return [Trial.of(run, parents.get(run.data.tags.get(PARENT_TAG))) for run in runs]


def read_with_reruns(client: Client, experiment: Any, sweep: str | None) -> list[Trial]:
    """As `read_trials`. A sweep's trials come with those that trained them again."""
    trials = read_trials(client, experiment, sweep)
    return trials if sweep is None else with_reruns(client, experiment.experiment_id, trials)


def with_reruns(client: Client, experiment_id: str, trials: Sequence[Trial]) -> list[Trial]:
    query = f"{IS_TRIAL} AND tags.{RERUN_TAG} != ''"
    runs = every_page(client.search_runs, [experiment_id], query, max_results=500)
    found = {trial.run_id: trial for trial in trials}
    for run in sorted(runs, key=lambda run: run.info.start_time or 0):
        if original := found.get(run.data.tags.get(RERUN_TAG)):
            again = replace(Trial.of(run), score_metric=original.score_metric)
            found.setdefault(again.run_id, again)
    return list(found.values())


def find_trials(client: Client, name: str) -> list[Trial]:
    """The trials of an experiment or of a sweep, by its name or id, or as "EXPERIMENT/SWEEP"."""
    try:
        experiment = find_experiment(client, name)
    except NotFoundError as error:
        experiment, sweep = _find_sweep(client, name.removeprefix("runs:/"), str(error))
        return read_with_reruns(client, experiment, sweep)
    return read_trials(client, experiment)


def _find_sweep(client: Client, name: str, no_experiment: str) -> tuple[Any, str]:
    """The experiment that has this sweep, and the sweep's name or id."""
    experiments = {each.experiment_id: each for each in every_page(client.search_experiments)}
    query, ids = f"tags.{KIND_TAG} = 'sweep'", list(experiments)
    found, names = {}, set()
    for start in range(0, len(ids), _EXPERIMENTS_PER_QUERY):
        for run in every_page(client.search_runs, ids[start:][:_EXPERIMENTS_PER_QUERY], query):
            experiment, own = experiments[run.info.experiment_id], run.info.run_name
            whole = f"{experiment.name}/{own}"
            names.add(own)
            if name in (run.info.run_id, own, whole):
                found[whole] = experiment, run.info.run_id if name == run.info.run_id else own
    if len(found) > 1:
        raise ArgumentError(f"Several sweeps are named {name!r}. Give one of {listed([*found])}.")
    if not found:
        nearest = ", ".join(difflib.get_close_matches(name, names, n=10, cutoff=0)) or "none"
        raise NotFoundError(f"{no_experiment} No sweep has that name either. Sweeps: {nearest}.")
    return next(iter(found.values()))


def is_child(run: Any, parent_id: str) -> bool:
    """Whether a run fits `children_of`. Some servers ignore a search's filter."""
    return (run.data.tags.get(KIND_TAG), run.data.tags.get(PARENT_TAG)) == ("trial", parent_id)


def children_of(run_id: str) -> str:
    return f"{IS_TRIAL} AND tags.`{PARENT_TAG}` = '{run_id}'"


def reading_threads(client: Client) -> int:
    """Threads hide a server's latency. On a local store they would only fight over the GIL."""
    return 1 if client.tracking_uri.startswith("sqlite") else 6


def read_histories(
    client: Client, trials: Sequence[Trial], key: str, *, as_logged: bool = False
) -> dict[str, History]:
    """A metric's history by run id, for the trials that have a finite value.

    The score's key means our score, under whichever name a trial has it, unless `as_logged`.
    """
    is_score = key == CHECKPOINT_SCORE and not as_logged
    keys = {trial.run_id: trial.score_key if is_score else key for trial in trials}

    def read(run_id: str) -> History:
        logged = metric_history(client, run_id, keys[run_id])
        points = sorted(logged, key=lambda point: (point.step, point.timestamp))
        by_step = {point.step: point.value for point in points if abs(point.value) < _LARGEST}
        return History(np.array(list(by_step), float), np.array(list(by_step.values()), float))

    run_ids = [trial.run_id for trial in trials if keys[trial.run_id] in trial.latest]
    with ThreadPoolExecutor(reading_threads(client)) as pool:
        histories = zip(run_ids, pool.map(read, run_ids), strict=True)
        return {run_id: history for run_id, history in histories if len(history.steps)}


def other_metric(trials: Sequence[Trial], metric: str | None) -> str | None:
    """The metric that the user named, or None if that is the score."""
    if metric:
        require_metric(trials, metric)
    is_ours = all(trial.score_key == metric for trial in trials)
    return None if is_ours else metric or None


def require_metric(trials: Sequence[Trial], metric: str) -> None:
    if not any(metric in trial.latest for trial in trials):
        keys = {key for trial in trials for key in trial.latest}
        nearest = ", ".join(nearest_keys(metric, keys, cutoff=0)) or "none"
        raise NotFoundError(f"No trial has the metric {metric!r}. The nearest keys: {nearest}.")
