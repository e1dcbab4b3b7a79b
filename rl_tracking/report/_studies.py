"""Trials grouped into configurations, which differ in more than the seed, and ranked."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rl_tracking.report._ancestry import exploits_of
from rl_tracking.report._pooling import Band, final_value, over_seeds, pool
from rl_tracking.report._trials import SCORE, History, Trial
from rl_tracking.results import same_metric

_SEED = re.compile(r"(?:^|[/_.])seed$|^trial_index$", re.IGNORECASE)
UNSET = "default"


def settings_of(trial: Trial) -> dict[str, str]:
    params = {name: value for name, value in trial.params.items() if not _SEED.search(name)}
    return {"algorithm": trial.tags.get("algorithm", "")} | params


def _seed_of(trial: Trial) -> tuple[str, ...]:
    """An unseeded trial is a seed of its own. A fixed env seed does not seed the learner."""
    seeds = {name: value for name, value in trial.params.items() if _SEED.search(name)}
    is_seeded = seeds.get("seed", "None") != "None" or seeds.keys() & set(trial.searched)
    return tuple(sorted(map(str, seeds.items()))) if is_seeded else (trial.run_id,)


def short_value(text: str) -> str:
    """A sampled float has 17 digits."""
    if re.fullmatch(r"-?\d+\.\d{5,}(e[+-]?\d+)?", text):
        return f"{float(text):.4g}"
    return text


@dataclass
class Configuration:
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
        """One for each seed."""
        seeds = self.by_seed(self.scores)
        return [float(np.mean([final_value(history) for history in seed])) for seed in seeds]

    @cached_property
    def estimate(self) -> tuple[float, float, float]:
        """The mean final score and its interval."""
        mean, low, high, _ = over_seeds(np.array(self.finals)[:, None])
        return float(mean[0]), float(low[0]), float(high[0])


@dataclass
class Study:
    """Trials whose scores can be compared: the same env, metric, direction and step axis."""

    env: str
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
    metric: str = SCORE,
    mode: str | None = None,
    *,
    pool_seeds: bool = True,
) -> list[Study]:
    """The largest first. `scores` are the trials' histories of `metric`."""
    names: list[str] = []
    groups: dict[tuple[str, str, str, str], list[Trial]] = {}
    # A trial that failed before its first result joins those of its sweep that did not.
    units = {trial.sweep: trial.step_unit for trial in trials if trial.latest}
    for trial in trials:
        name = (trial.score_metric or "score") if metric == SCORE else metric
        names.append(next((known for known in names if same_metric(known, name)), name))
        direction = mode or (trial.mode if metric == SCORE else "max")
        key = trial.tags.get("env", ""), names[-1], direction, units.get(trial.sweep, "step")
        groups.setdefault(key, []).append(trial)
    studies = []
    for (env, name, direction, unit), members in groups.items():
        varied = _varied(members)
        ranked = _configurations(members, varied, scores, direction, pool_seeds)
        studies.append(Study(env, name, direction, unit, members, varied, ranked))
    return sorted(studies, key=lambda study: -len(study.scored))


def _varied(trials: Sequence[Trial]) -> list[str]:
    """Searched params first. A param that a trial lacks had its default value."""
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
    sign = -1 if mode == "max" else 1
    # The members of a population copy each other, so they are no independent seeds.
    populations = {trial.sweep for trial in trials if exploits_of(trial)}
    scored = [trial for trial in trials if trial.run_id in scores]
    found: dict[tuple[str, ...], Configuration] = {}
    for trial in sorted(scored, key=lambda trial: sign * final_value(scores[trial.run_id])):
        own = settings_of(trial)
        settings = {name: own.get(name, UNSET) for name in varied}
        label = ", ".join(f"{name}={short_value(value)}" for name, value in settings.items())
        key = tuple(settings.values())
        if not pool_seeds or trial.sweep in populations:
            key, label = (*key, trial.run_id), trial.name
        label = label or own["algorithm"] or trial.name
        found.setdefault(key, Configuration(label, settings, [], scores)).trials.append(trial)
    return sorted(found.values(), key=lambda each: sign * math.fsum(each.finals) / len(each.finals))
