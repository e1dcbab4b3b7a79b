"""Trials grouped into configurations, which differ in more than the seed, and ranked."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from rl_tracking.report._ancestry import exploits_of
from rl_tracking.report._pooling import Band, final_value, over_seeds, pool
from rl_tracking.report._trials import History, Trial
from rl_tracking.results import CHECKPOINT_SCORE
from rl_tracking.scores import DEFAULT_MODE, Objective, comparable_groups, merit, top_k

_SEED = re.compile(r"(?:^|[/_.])seed$|^trial_index$", re.IGNORECASE)
UNSET = "default"


def settings_of(trial: Trial) -> dict[str, str]:
    params = {name: value for name, value in trial.params.items() if not _SEED.search(name)}
    return {"algorithm": trial.tags.get("algorithm", "")} | params


def _seed_of(trial: Trial) -> tuple[str, ...]:
    """What tells a trial's seed from others. An unseeded trial is a seed of its own."""
    seeds = {name: value for name, value in trial.params.items() if _SEED.search(name)}
    is_seeded = seeds.get("seed", "None") != "None" or seeds.keys() & set(trial.searched)
    return tuple(sorted(map(str, seeds.items()))) if is_seeded else (trial.run_id,)


def short_value(text: str) -> str:
    """A param's text, with a sampled float's 17 digits cut to 4."""
    if re.fullmatch(r"-?\d+\.\d{5,}(e[+-]?\d+)?", text):
        return f"{float(text):.4g}"
    return text


@dataclass
class Configuration:
    """Trials that differ only in their seed."""

    label: str
    settings: dict[str, str]  # Only those that vary in its study
    trials: list[Trial]  # Best first
    scores: Mapping[str, History]  # By run id

    def by_seed(self, histories: Mapping[str, History]) -> list[list[History]]:
        seeds: dict[tuple[str, ...], list[History]] = {}
        for trial in self.trials:
            if trial.run_id in histories:
                seeds.setdefault(_seed_of(trial), []).append(histories[trial.run_id])
        return list(seeds.values())

    @cached_property
    def curve(self) -> Band:
        return pool(self.by_seed(self.scores))

    @cached_property
    def finals(self) -> list[float]:
        """The final score of each seed."""
        seeds = self.by_seed(self.scores)
        return [float(np.mean([final_value(history) for history in seed])) for seed in seeds]

    @cached_property
    def estimate(self) -> tuple[float, float, float]:
        """The mean final score and its interval."""
        mean, low, high, _ = over_seeds(np.array(self.finals)[:, None])
        return float(mean[0]), float(low[0]), float(high[0])


@dataclass
class Study:
    """Trials whose scores can be compared, and whose steps count the same thing."""

    env: str
    task: str  # In words, with the env
    metric: str
    mode: str
    step_unit: str
    trials: list[Trial]
    varied: list[str]
    ranked: list[Configuration]  # Those with a score, best first

    @property
    def scored(self) -> list[Trial]:
        return [trial for configuration in self.ranked for trial in configuration.trials]


def studies_of(
    trials: Sequence[Trial],
    scores: Mapping[str, History],
    metric: str = CHECKPOINT_SCORE,
    mode: str | None = None,
    *,
    pool_seeds: bool = True,
) -> list[Study]:
    """The trials as studies, the largest first. `scores` are their histories of `metric`."""

    def objective_of(trial: Trial) -> Objective:
        own = trial.objective
        if metric != CHECKPOINT_SCORE:
            own = replace(own, metric=metric, mode=DEFAULT_MODE)
        return replace(own, mode=mode or own.mode)

    studies = []
    for (unit, _), alike in _by_unit_and_env(trials).items():
        for members in comparable_groups(alike, objective_of, lambda t: (t.sweep, t.objective.env)):
            objectives = [objective_of(trial) for trial in members]
            envs = ", ".join(dict.fromkeys(each.env for each in objectives if each.env))
            tasks = dict.fromkeys(each.task for each in objectives if each.task)
            task = str(next(iter(tasks))) if len(tasks) == 1 else envs
            task = task if task.startswith(envs) else f"{envs}, {task}"
            first, varied = objectives[0], _varied(members)
            ranked = _configurations(members, varied, scores, first.mode, pool_seeds)
            studies.append(
                Study(envs, task, first.metric, first.mode, unit, members, varied, ranked)
            )
    return sorted(studies, key=lambda study: -len(study.scored))


def _by_unit_and_env(trials: Sequence[Trial]) -> dict[tuple[str, str], list[Trial]]:
    """The trials in parts that never share a study, whatever their objectives."""
    # A trial that failed before its first result joins those of its sweep that did not.
    units = {trial.sweep: trial.step_unit for trial in trials if trial.latest}
    # A sweep's envs stay apart, even if the user gave them one name as their task.
    envs_of: dict[str, set[str]] = {}
    for trial in trials:
        envs_of.setdefault(trial.sweep, set()).add(trial.objective.env)
    swept = {env for own in envs_of.values() if len(own) > 1 for env in own}
    parts: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        env = trial.objective.env if trial.objective.env in swept else ""
        parts.setdefault((units.get(trial.sweep, "step"), env), []).append(trial)
    return parts


def _varied(trials: Sequence[Trial]) -> list[str]:
    """The params that differ, the searched ones first. A missing one had its default value."""
    settings = [settings_of(trial) for trial in trials]
    searched = (name for trial in trials for name in trial.searched)
    names = dict.fromkeys([*searched, *sorted({name for each in settings for name in each})])
    return [name for name in names if len({each.get(name) for each in settings}) > 1]


def _configurations(
    trials: Sequence[Trial],
    varied: Sequence[str],
    scores: Mapping[str, History],
    mode: str,
    pool_seeds: bool,
) -> list[Configuration]:
    # The members of a population copy each other, so they are no independent seeds.
    populations = {trial.sweep for trial in trials if exploits_of(trial)}
    scored = [trial for trial in trials if trial.run_id in scores]
    found: dict[tuple[str, ...], Configuration] = {}
    for trial in top_k(scored, None, lambda trial: merit(final_value(scores[trial.run_id]), mode)):
        own = settings_of(trial)
        settings = {name: own.get(name, UNSET) for name in varied}
        label = ", ".join(f"{name}={short_value(value)}" for name, value in settings.items())
        key = tuple(settings.values())
        if not pool_seeds or trial.sweep in populations:
            key, label = (*key, trial.run_id), trial.name
        label = label or own["algorithm"] or trial.name
        found.setdefault(key, Configuration(label, settings, [], scores)).trials.append(trial)
    return top_k(found.values(), None, lambda each: merit(fmean(each.finals), mode))
