"""Trials grouped into configurations, which differ in more than the seed, and ranked."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from rl_tracking.report.data._ancestry import exploits_of
from rl_tracking.report.data._artifacts import with_defaults
from rl_tracking.report.data._pooling import (
    Band,
    Entry,
    by_length,
    common_step,
    final_value,
    has_begun,
    over_seeds,
    pool,
    reaches,
)
from rl_tracking.report.data._settings import Labels, canonical, differences, numbered
from rl_tracking.report.data._trials import History, Trial, other_metric, read_histories
from rl_tracking.results import CHECKPOINT_SCORE, SET_BY_RLLIB, is_seed
from rl_tracking.scores import DEFAULT_MODE, Objective, comparable_groups, merit, top_k
from rl_tracking.selection import are_equal, leads, pairs_among
from rl_tracking.store import Client


def settings_of(trial: Trial) -> dict[str, str]:
    known = trial.defaults | trial.params
    # Earlier releases logged these for a loop, and for no trial of Tune.
    is_built = "simple_optimizer" in trial.params and "simple_optimizer" not in trial.searched
    not_the_users = SET_BY_RLLIB if is_built else ()
    params = {k: v for k, v in known.items() if not is_seed(k) and k not in not_the_users}
    return {"algorithm": trial.tags.get("algorithm", "")} | params


def seed_of(trial: Trial) -> tuple[str, ...]:
    """What tells a trial's seed from others. An unseeded trial is a seed of its own."""
    seeds = {name: canonical(value) for name, value in trial.params.items() if is_seed(name)}
    if trial.step_unit == "env steps":  # RLlib ignores a `Repeater`'s index.
        seeds = {name: value for name, value in seeds.items() if "trial_index" not in name}
    is_seeded = seeds.get("seed", "None") != "None" or seeds.keys() & set(trial.searched)
    return tuple(sorted(map(str, seeds.items()))) if is_seeded else (trial.run_id,)


def step_text(step: float, unit: str) -> str:
    return f"{step:,.0f} {unit}" if unit == "env steps" else f"{unit} {step:,.0f}"


@dataclass
class Configuration:
    """Trials that differ only in their seed, and are scored at one step."""

    label: str
    settings: dict[str, str]  # Only those that vary in its study
    trials: list[Trial]  # Best first
    scores: Mapping[str, History]  # By run id
    step: float

    def by_seed(self, histories: Mapping[str, History]) -> list[list[History]]:
        seeds: dict[tuple[str, ...], list[History]] = {}
        for trial in self.trials:
            if trial.run_id in histories:
                seeds.setdefault(seed_of(trial), []).append(histories[trial.run_id])
        return list(seeds.values())

    @cached_property
    def curve(self) -> Band:
        return pool(self.by_seed(self.scores))

    @cached_property
    def finals(self) -> list[float]:
        """Each seed's score at the step."""
        return self.finals_at(self.step)

    def finals_at(self, step: float) -> list[float]:
        seeds = self.by_seed(self.scores)
        return [fmean(final_value(history, step) for history in seed) for seed in seeds]

    @property
    def score(self) -> float:
        return fmean(self.finals)

    @property
    def is_constant(self) -> bool:
        return len(self.finals) > 1 and are_equal(self.finals)

    def ties(self, other: "Configuration") -> bool:
        return are_equal([self.score, other.score])

    @cached_property
    def new_seeds(self) -> "Configuration | None":
        """Its reruns alone. One that repeats an original's seed is nothing new."""
        used = {seed_of(trial) for trial in self.trials if not trial.rerun_of}
        new = [trial for trial in self.trials if trial.rerun_of and seed_of(trial) not in used]
        return replace(self, trials=new) if new else None

    @cached_property
    def first_seeds(self) -> "Configuration | None":
        first = [trial for trial in self.trials if not trial.rerun_of]
        return replace(self, trials=first) if first else None

    @property
    def judged(self) -> "Configuration":
        """The seeds that a verdict may rest on. Those that got it a rerun were partly lucky."""
        return self.new_seeds or self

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
    labels: Labels
    step: float  # Where the ranked ones are compared
    ranked: list[Configuration]  # Those that reached the step: the rerun ones, and then best first
    shorter: list[Configuration]  # Trials that did not, by configuration and length

    @property
    def is_rerun(self) -> bool:
        return bool(self.ranked and self.ranked[0].new_seeds)

    @property
    def is_population(self) -> bool:
        return any(map(exploits_of, self.trials))

    @cached_property
    def contenders(self) -> list[Configuration]:
        """Those that the verdict is about, best first. After a rerun, its new seeds alone."""
        return [each.new_seeds for each in self.ranked if each.new_seeds] or self.ranked

    @property
    def first_round(self) -> list[Configuration]:
        """The ranking without any rerun."""
        firsts = (each.first_seeds or each for each in self.ranked)
        return top_k(firsts, None, lambda each: merit(each.score, self.mode))

    @property
    def field(self) -> int:
        """How many configurations the best was picked from."""
        return len(self.contenders) + (0 if self.is_rerun else len(self.left_behind))

    @cached_property
    def p_values(self) -> list[float]:
        """For each contender behind the best, how likely luck is to give any such a gap."""
        best, *others = (each.finals for each in self.contenders)
        return [lead.p_value(pairs_among(self.field)) for lead in leads(best, others)]

    def at(self, step: float) -> "Study":
        """The same trials, compared at another step."""
        scores = self.configurations[0].scores
        _, _, ranked, shorter = _compare(self.trials, scores, self.mode, True, step)
        return replace(self, step=step, ranked=ranked, shorter=shorter)

    @property
    def varied(self) -> list[str]:
        return list(self.labels.values)

    @property
    def configurations(self) -> list[Configuration]:
        return [*self.ranked, *self.shorter]

    @property
    def scored(self) -> list[Trial]:
        return [trial for configuration in self.configurations for trial in configuration.trials]

    @property
    def left_behind(self) -> list[Configuration]:
        """The configurations that have no trial in the ranking, each at its furthest."""
        ranked = {each.label for each in self.ranked}
        furthest = {each.label: each for each in sorted(self.shorter, key=lambda each: each.step)}
        return [each for label, each in furthest.items() if label not in ranked]

    def best_at(self, step: float) -> float:
        """The best configuration's score at an earlier step. NaN if it had none yet."""
        best = self.ranked[0]
        began = all(has_begun(best.scores[trial.run_id], step) for trial in best.trials)
        return fmean(best.finals_at(step)) if began else math.nan

    def step_text(self, step: float) -> str:
        return step_text(step, self.step_unit)

    def names(self) -> list[str]:
        """A different name for each of `configurations`. Shorter repeats have their step in it."""
        furthest = {id(each) for each in (*self.ranked, *self.left_behind)}
        return [
            each.label + ("" if id(each) in furthest else f" (to {self.step_text(each.step)})")
            for each in self.configurations
        ]


def read_studies(
    client: Client,
    trials: Sequence[Trial],
    metric: str | None = None,
    mode: str | None = None,
    *,
    pool_seeds: bool = True,
) -> list[Study]:
    """As `studies_of`, with the scores and the defaults read from MLflow."""
    metric = other_metric(trials, metric)
    scores = read_histories(client, trials, metric or CHECKPOINT_SCORE, as_logged=bool(metric))
    return studies_of(with_defaults(client, trials), scores, metric, mode, pool_seeds=pool_seeds)


def studies_of(
    trials: Sequence[Trial],
    scores: Mapping[str, History],
    metric: str | None = None,
    mode: str | None = None,
    *,
    pool_seeds: bool = True,
) -> list[Study]:
    """The trials as studies, the largest first. `scores` are of `metric`, or else of the score."""

    def objective_of(trial: Trial) -> Objective:
        own = trial.objective
        if metric:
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
            first = objectives[0]
            labels, step, ranked, shorter = _compare(members, scores, first.mode, pool_seeds)
            study = Study(
                env=envs,
                task=task,
                metric=first.metric,
                mode=first.mode,
                step_unit=unit,
                trials=members,
                labels=labels,
                step=step,
                ranked=ranked,
                shorter=shorter,
            )
            studies.append(study)
    return sorted(studies, key=lambda study: -len(study.scored))


def _by_unit_and_env(trials: Sequence[Trial]) -> dict[tuple[str, str], list[Trial]]:
    """The trials in parts that never share a study, whatever their objectives."""
    # A trial that failed before its first result joins those of its sweep that did not.
    units = {trial.sweep: trial.step_unit for trial in trials if trial.step_unit != "step"}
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


def _compare(
    trials: Sequence[Trial],
    scores: Mapping[str, History],
    mode: str,
    pool_seeds: bool,
    step: float | None = None,
) -> tuple[Labels, float, list[Configuration], list[Configuration]]:
    """The labels, the common step, the configurations that reached it, and the shorter ones."""
    # The members of a population copy each other, so they are no independent seeds.
    populations = {trial.sweep for trial in trials if exploits_of(trial)}
    scored = [trial for trial in trials if trial.run_id in scores]
    searched = list(dict.fromkeys(name for trial in scored for name in trial.searched))
    varied = differences([settings_of(trial) for trial in scored], searched)
    settings = [{name: varied[name][place] for name in varied} for place in range(len(scored))]
    labels = Labels(list(varied), settings, searched)
    groups: dict[tuple[str, ...], tuple[str, dict[str, str], list[Entry]]] = {}
    for trial, own in zip(scored, settings, strict=True):
        key, label = tuple(own.values()), labels.of(own)
        if not pool_seeds or trial.sweep in populations:
            key, label = (*key, trial.run_id), trial.name
        label = label or trial.tags.get("algorithm") or trial.name
        entry = Entry(trial, scores[trial.run_id], key, seed_of(trial))
        groups.setdefault(key, (label, own, []))[2].append(entry)
    if not groups:
        return labels, 0, [], []
    if step is None:
        step = common_step([entry for *_, entries in groups.values() for entry in entries])

    def at(end: float, label: str, own: dict[str, str], entries: list[Entry]) -> Configuration:
        best = top_k(entries, None, lambda entry: merit(final_value(entry.scores, end), mode))
        return Configuration(label, own, [entry.trial for entry in best], scores, end)

    ranked, shorter = [], []
    unique = numbered([label for label, *_ in groups.values()])
    for label, (_, own, entries) in zip(unique, groups.values(), strict=True):
        if full := [entry for entry in entries if reaches(entry.scores, step)]:
            ranked.append(at(step, label, own, full))
        rest = [entry for entry in entries if not reaches(entry.scores, step)]
        for alike in by_length(rest, lambda entry: entry.scores):
            shorter.append(at(alike[-1].end, label, own, alike))

    def best_first(configurations: Iterable[Configuration]) -> list[Configuration]:
        return top_k(configurations, None, lambda each: merit(each.score, mode))

    ranked = top_k(ranked, None, lambda each: merit(each.judged.score, mode))
    ranked.sort(key=lambda each: not each.new_seeds)
    tiers = by_length(shorter, lambda each: scores[each.trials[0].run_id])
    return labels, step, ranked, [each for tier in tiers for each in best_first(tier)]
