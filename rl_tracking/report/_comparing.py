"""`compare`: whether one experiment or sweep beats another, over seeds and over envs."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import AfterValidator, Field

from rl_tracking.errors import ArgumentError, NotFoundError
from rl_tracking.report._comparison import (
    BETTER,
    FEWEST_SEEDS,
    NOT_WORSE,
    UNDECIDED,
    WORSE,
    Comparison,
    EnvComparison,
    Estimate,
)
from rl_tracking.report.data._pooling import has_begun
from rl_tracking.report.data._settings import canonical
from rl_tracking.report.data._studies import Configuration, Study, read_studies, seed_of
from rl_tracking.report.data._suites import Recipe, Scale, ranked_recipes, shared_configurations
from rl_tracking.report.data._trials import Trial, find_trials, require_names
from rl_tracking.scores import Objective, merit
from rl_tracking.selection import Lead, are_equal, leads
from rl_tracking.store import Client, connect
from rl_tracking.utils.text import counted, listed
from rl_tracking.utils.validation import Number, checked

_Finite = Annotated[Number, Field(allow_inf_nan=False)]
_Pair = tuple[Study, Study]


def _with_two_ends(ends: tuple[float, float]) -> tuple[float, float]:
    if are_equal(ends):
        raise ValueError
    return ends


_Margin = Annotated[_Finite, "give a number, such as 10"]
_Step = Annotated[Annotated[_Finite, Field(gt=0)] | None, "give a number of steps above 0"]
_Mode = Annotated[Annotated[str, Field(pattern="^(max|min)$")] | None, "give 'max' or 'min'"]
_Ranges = Annotated[
    dict[str, Annotated[tuple[_Finite, _Finite], AfterValidator(_with_two_ends)]],
    "give each env's two different scores that count as 0 and 1, as {'CartPole-v1': (20, 500)}",
]


def compare(
    a: str,
    b: str,
    *,
    margin: float = 0,
    metric: str | None = None,
    mode: str | None = None,
    step: float | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
    tracking_uri: str | None = None,
) -> Comparison:
    """Whether `a` is better than `b` by more than the luck of their seeds. Print the result.

    It is true only if the 95% interval of `a`'s lead lies above the margin. Each side counts with
    its best configuration, and the interval allows for that choice. After a `rerun`, only the new
    seeds count. Over several envs, the lead is in the interquartile mean of normalised scores.

    Args:
        a: An experiment or a sweep, by its name or id, or as "EXPERIMENT/SWEEP". "SWEEP/lr=0.001"
            takes only its trials with that setting.
        b: The same, for the one to beat.
        margin: The lead to exceed, in the score's units, or over several envs in normalised ones.
            A negative one passes a change that is at most that much worse.
        metric: A logged metric. By default the score.
        mode: "max" or "min". By default as in training, or "max" with a `metric`.
        step: Where to compare them. By default each env's last step that both have reached.
        ranges: For each env, the scores that count as 0 and 1, such as a random and an expert
            policy's. By default 0 is where training began, and 1 is the best seed of either side.
        tracking_uri: The MLflow store. By default MLflow's own.
    """
    require_names(a, b=b, metric=metric)
    if b is None:
        raise ArgumentError("b=None is not valid: give the experiment or the sweep to beat.")
    margin, step = checked("margin", margin, _Margin), checked("step", step, _Step)
    mode, given = checked("mode", mode, _Mode), checked("ranges", ranges or {}, _Ranges)
    client = connect(tracking_uri)
    sides = [read_studies(client, _trials_named(client, name), metric, mode) for name in (a, b)]
    return compare_studies((a, b), *sides, margin=margin, step=step, ranges=given)


def _trials_named(client: Client, name: str) -> list[Trial]:
    """As `find_trials`, or those of them that have some settings, as in "SWEEP/lr=0.001"."""
    try:
        return find_trials(client, name)
    except NotFoundError:
        match = re.fullmatch(r"([^=]+)/([^/=]+=.*)", name)
        if match is None:
            raise
    wanted = [each.partition("=") for each in re.split(r",\s*(?=[\w.]+=)", match[2])]

    def fits(trial: Trial) -> bool:
        own = {(key.rpartition("/")[2], canonical(text)) for key, text in trial.params.items()}
        return all((key.strip(), canonical(text.strip())) in own for key, _, text in wanted)

    found = list(filter(fits, find_trials(client, match[1])))
    if not found:
        raise NotFoundError(f"No trial of {match[1]!r} has {match[2]}. The report lists them.")
    return found


@dataclass
class _Side:
    """What one of the two counts with."""

    studies: list[Study]  # One for each env
    best: Recipe
    picked_from: int

    @property
    def seeds(self) -> int:
        return self.best.scores.seeds

    @property
    def trials(self) -> list[Trial]:
        return [trial for each in self.best.on_envs for trial in each.trials]


def compare_studies(
    names: tuple[str, str],
    ours: Sequence[Study],
    theirs: Sequence[Study],
    *,
    margin: float = 0,
    step: float | None = None,
    ranges: Mapping[str, tuple[float, float]] | None = None,
) -> Comparison:
    matched = _matched(names, ours, theirs)
    a, b, scales = _sides(
        names, [_at_one_step(names, pair, step) for pair in matched], ranges or {}
    )
    is_suite, seeds = len(matched) > 1, min(a.seeds, b.seeds)
    lead = a.best.scores.lead_over(b.best.scores) if is_suite else _lead_on_one_env(a, b)
    # Luck has helped whichever was picked, so each end allows for the choices of one side.
    low, high = lead.interval(a.picked_from)[0], lead.interval(b.picked_from)[1]
    needed = None if low > margin else lead.seeds_to_show(margin, seeds, a.picked_from)
    if seeds < FEWEST_SEEDS:
        low, high, needed = math.nan, math.nan, needed or FEWEST_SEEDS
    obstacles, verdict = list(_obstacles(names, a, b, ours, theirs, matched)), UNDECIDED
    if low > margin and not obstacles:
        verdict = BETTER if low > 0 else NOT_WORSE
    elif high < min(margin, 0):
        verdict = WORSE
    shown = scales if is_suite else [None]
    on_envs = zip(a.studies, a.best.on_envs, b.best.on_envs, shown, strict=True)
    comparison = Comparison(
        a=names[0],
        b=names[1],
        verdict=verdict,
        margin=margin,
        lead=Estimate(lead.value, low, high),
        seeds_needed=needed,
        obstacles=obstacles,
        envs=[EnvComparison.of(*each) for each in on_envs],
        notes=[*_notes(names[0], a, ours, matched), *_notes(names[1], b, theirs, matched)],
    )
    if not is_suite:
        return comparison
    first, second = a.best.scores, b.best.scores
    return replace(
        comparison,
        iqm_a=Estimate(first.iqm, *first.iqm_interval()),
        iqm_b=Estimate(second.iqm, *second.iqm_interval()),
        probability_of_improvement=Estimate(*first.improvement_on(second)),
    )


def _sides(
    names: Sequence[str], pairs: Sequence[_Pair], ranges: Mapping[str, tuple[float, float]]
) -> tuple[_Side, _Side, list[Scale]]:
    ours, theirs = ([pair[side] for pair in pairs] for side in (0, 1))
    mine, others = _choices(names[0], ours), _choices(names[1], theirs)
    scales = _scales(ours, [*mine.values(), *others.values()], ranges)

    def side(studies: list[Study], recipes: list[Recipe]) -> _Side:
        return _Side(studies, recipes[0], len(recipes) if len(studies) > 1 else studies[0].field)

    a = side(ours, ranked_recipes(mine, scales))
    return a, side(theirs, ranked_recipes(others, scales, first_stream=len(mine))), scales


def _lead_on_one_env(a: _Side, b: _Side) -> Lead:
    mode = a.studies[0].mode
    ours, theirs = ([merit(x, mode) for x in side.best.on_envs[0].finals] for side in (a, b))
    return leads(ours, [theirs])[0]


def _why_incomparable(first: Study, second: Study) -> str | None:
    def objective(study: Study) -> Objective:
        return replace(study.scored[0].objective, metric=study.metric, mode=study.mode)

    if first.step_unit != second.step_unit:
        return f"their steps differ ({first.step_unit} and {second.step_unit})"
    return objective(first).why_incomparable(objective(second))


def _matched(names: Sequence[str], ours: Sequence[Study], theirs: Sequence[Study]) -> list[_Pair]:
    """For each task, the largest studies of both sides that measure the same thing on it."""
    ours, theirs = ([study for study in side if study.ranked] for side in (ours, theirs))
    for name, studies in zip(names, (ours, theirs), strict=True):
        if not studies:
            raise NotFoundError(f"No trial of {name!r} has a score. metric= names one (--metric).")
    pairs: dict[str, _Pair] = {}
    for study in ours:
        if match := next((each for each in theirs if not _why_incomparable(study, each)), None):
            pairs.setdefault(study.task, (study, match))
    if not pairs:
        raise ArgumentError(
            f"{names[0]!r} and {names[1]!r} cannot be compared, since "
            f"{_why_incomparable(ours[0], theirs[0])}. To compare by a metric that both have, pass "
            "metric= (--metric). If they solve one problem, train both with the same task=."
        )
    return sorted(pairs.values(), key=lambda pair: pair[0].task)


def _at_one_step(names: Sequence[str], pair: _Pair, step: float | None) -> _Pair:
    step = step or min(study.step for study in pair)
    first, second = (study.at(step) for study in pair)
    for name, study in zip(names, (first, second), strict=True):
        where = f"{study.step_text(step)} on {study.task or 'its task'}"
        if not study.ranked:
            raise ArgumentError(f"No trial of {name!r} has reached {where}. Give an earlier step.")
        best = study.contenders[0]
        if not all(has_begun(best.scores[trial.run_id], step) for trial in best.trials):
            raise ArgumentError(
                f"{name!r} has no score as early as {where}. Train the shorter side for longer, "
                "or give a later step."
            )
    return first, second


def _choices(name: str, studies: Sequence[Study]) -> dict[str, list[Configuration]]:
    """A side's configurations, each with its seeds on every env. One env has picked its best."""
    if len(studies) == 1 or all(len(study.contenders) == 1 for study in studies):
        return {studies[0].contenders[0].label: [study.contenders[0] for study in studies]}
    if shared := shared_configurations(studies):
        return shared
    command = "`rl-tracking rerun` trains each env's best again, and those then count"
    raise ArgumentError(f"{name!r} has no configuration that was trained on every env. {command}.")


def _scales(
    studies: Sequence[Study],
    choices: Sequence[Sequence[Configuration]],
    ranges: Mapping[str, tuple[float, float]],
) -> list[Scale]:
    if not ranges:
        by_env = zip(*choices, strict=True)
        return [Scale.of(own, study.mode) for own, study in zip(by_env, studies, strict=True)]
    if len(studies) == 1:
        raise ArgumentError("Ranges are for several envs, and these share one. Leave them out.")
    scales = []
    for study in studies:
        ends = ranges.get(study.scored[0].task_name) or ranges.get(study.env)
        if ends is None:
            raise ArgumentError(
                f"The ranges lack {study.env!r}, and have {listed([*ranges])}. Give one for each."
            )
        worst, best = sorted(ends, key=lambda end: merit(end, study.mode))
        scales.append(Scale(worst, best))
    return scales


def _obstacles(
    names: Sequence[str],
    a: _Side,
    b: _Side,
    ours: Sequence[Study],
    theirs: Sequence[Study],
    matched: Sequence[_Pair],
) -> Iterator[str]:
    """What keeps the first side from passing, whatever its lead."""
    if {trial.run_id for trial in a.trials} & {trial.run_id for trial in b.trials}:
        yield "Both sides count the same runs. Name a sweep, or a configuration as SWEEP/lr=0.001."
    if lost := _unfinished(a, ours):
        yield (
            f"Of its runs, {listed([trial.name for trial in lost])} had no score at that step, as "
            "after a crash or a NaN, so the others may flatter it. Train those seeds again, or "
            "delete the runs."
        )
    sweeps = {trial.sweep for trial in b.trials}
    unmet = [s for s in _unmatched(theirs, matched) if any(t.sweep in sweeps for t in s.trials)]
    if unmet:
        yield f"It has no score on {listed([s.task for s in unmet])}, where {names[1]} has one."


def _unmatched(studies: Sequence[Study], matched: Sequence[_Pair]) -> list[Study]:
    used = {id(study) for pair in matched for study in pair}
    return [study for study in studies if study.ranked and id(study) not in used]


def _unfinished(side: _Side, every: Sequence[Study]) -> list[Trial]:
    """Its seeds that did not reach the step, also on an env where none has a score."""
    on_envs = zip(side.studies, side.best.on_envs, strict=True)
    sweeps = {trial.sweep for trial in side.trials}
    unscored = (trial for study in every if not study.ranked for trial in study.trials)
    return [
        *(trial for study, best in on_envs for trial in _lost(study, best)),
        *(trial for trial in unscored if trial.sweep in sweeps),
    ]


def _lost(study: Study, best: Configuration) -> list[Trial]:
    """The seeds that did not reach the step. They may be the bad ones, so the rest would flatter.

    A short run of another sweep that ended well is a smoke test, and no loss.
    """
    whole = next(each for each in study.ranked if each.label == best.label)
    sweeps, done = {t.sweep for t in best.trials}, {seed_of(t) for t in whole.trials}
    short = [t for each in study.shorter if each.label == best.label for t in each.trials]

    def searched(trial: Trial) -> list[str]:
        return [canonical(trial.params.get(name, "")) for name in study.varied]

    unscored = [trial for trial in study.trials if trial.run_id not in best.scores]
    alike = [trial for trial in unscored if searched(trial) == searched(best.trials[0])]
    is_rerun = best.first_seeds is None
    found = [
        *(t for t in short if t.sweep in sweeps or (t.status == "FAILED" and not is_rerun)),
        *(t for t in alike if t.sweep in sweeps),
    ]
    return [trial for trial in found if seed_of(trial) not in done]


def _notes(
    name: str, side: _Side, studies: Sequence[Study], matched: Sequence[_Pair]
) -> Iterator[str]:
    if all(each.first_seeds is None for each in side.best.on_envs):
        yield f"{name} counts with the new seeds of its rerun alone."
    if side.picked_from > 1:
        yield (
            f"{name} counts with the best of its {side.picked_from:,} configurations, and the "
            "interval allows for that choice."
        )
    if lost := _unfinished(side, studies):
        yield f"Left out of {name}, for want of a score there: {counted(len(lost), 'seed')}."
    if left := _unmatched(studies, matched):
        trials = counted(sum(len(study.trials) for study in left), "trial")
        what = listed([f"{study.metric} on {study.task}" for study in left])
        yield f"Left out of {name}, for want of a match: {trials} ({what})."
