"""What an experiment shows, in a sentence, and what to bear in mind."""

import math
from collections import Counter
from collections.abc import Sequence

from rl_tracking.report.data._pooling import LEVEL
from rl_tracking.report.data._studies import Configuration, Study
from rl_tracking.report.data._trials import Trial
from rl_tracking.scores import direction, is_better
from rl_tracking.utils.text import counted, number_text

_ENDINGS = {"FAILED": "when it crashed", "RUNNING": "when it last reported"}


def _named(configurations: Sequence[Configuration]) -> str:
    # Two labels with commas of their own would run into each other.
    if len(configurations) > (1 if "," in configurations[0].label else 2):
        return counted(len(configurations), "other")
    return " and ".join(each.label for each in configurations)


def verdict(study: Study) -> str:
    """One sentence on which configuration is best, and whether the seeds bear that out."""
    best, *others = study.ranked
    seeds = len(best.finals)
    score = f"{number_text(best.score, ',')} at {study.step_text(study.step)}"
    result = f"{score} ({counted(seeds, 'seed')})"
    if not others:
        which = "to get that far" if study.left_behind else "with a score"
        return f"{best.label} scores {result}, and is the only configuration {which}."
    if tied := [each for each in others if each.ties(best)]:
        who = f"{best.label} and {_named(tied) if len(tied) == 1 else counted(len(tied), 'other')}"
        return f"No configuration is best: {who} tie with {score}."
    tests = [(each, each.p_value(best)) for each in others]
    close = [each for each, p in tests if p >= LEVEL]
    untested = [each for each, p in tests if math.isnan(p)]
    extreme = {"higher": "highest", "lower": "lowest"}[direction(study.mode)]
    lead = f"{best.label} has the {extreme} score, {result}"
    if seeds == 1:
        return f"{lead}, but one seed cannot be tested, so the order may be luck."
    doubts = [f"cannot be told from {_named(close)}"] if close else []
    if untested:
        whose = "which has one seed" if len(untested) == 1 else "which have one seed each"
        doubts.append(f"cannot be tested against {_named(untested)}, {whose}")
    if doubts:
        return f"{lead}, but {', and '.join(doubts)}."
    beaten = others[0].label if len(others) == 1 else f"all {len(others):,} others"
    if study.left_behind and len(others) > 1:
        beaten += " that got that far"
    if any(best.is_constant and each.is_constant for each in others):
        return (
            f"{lead}, ahead of {beaten}, but equal seeds give Welch's test no spread to judge by."
        )
    return f"{lead}, and beats {beaten} (Welch's test, p < {LEVEL:g})."


def _was_ahead(study: Study, ahead: Sequence[Configuration]) -> str:
    """Names the one that came furthest of the shorter configurations that led at their end."""
    first = max(ahead, key=lambda each: each.step)
    ending = _ENDINGS.get(first.trials[0].status, "when it stopped")
    sentence = f"{first.label} was ahead {ending}, at {study.step_text(first.step)}."
    if len(ahead) == 1:
        return sentence
    verb = "was" if len(ahead) == 2 else "were"
    return f"{sentence} So {verb} {counted(len(ahead) - 1, 'other')} at the end."


def caveats(study: Study) -> str:
    """Sentences on the trials that the verdict leaves out, or that may change it."""
    said = []
    if short := sum(len(each.trials) for each in study.shorter):
        verb = "is" if short == 1 else "are"
        said.append(f"{counted(short, 'trial')} did not reach that step, and {verb} shown apart.")
    ahead = [
        each
        for each in study.left_behind
        if is_better(each.score, study.best_at(each.step), study.mode)
    ]
    if ahead:
        said.append(_was_ahead(study, ahead))
    if unnamed := len(study.varied) - len(study.labels.names):
        said.append(f"The configurations also differ in {counted(unnamed, 'other param')}.")
    statuses = Counter(trial.status for trial in study.trials)
    if failed := statuses["FAILED"]:
        said.append(f"{counted(failed, 'trial')} failed.")
    if running := statuses["RUNNING"]:
        verb = "is" if running == 1 else "are"
        said.append(f"{counted(running, 'trial')} {verb} still running, so this may change.")
    return " ".join(said)


def opening(trials: Sequence[Trial], studies: Sequence[Study]) -> tuple[str, str]:
    """The page's first sentence and its caveats. `studies` are those with a score."""
    if len(studies) == 1:
        return verdict(studies[0]), caveats(studies[0])
    if studies:
        groups = f"{len(studies):,} groups whose scores do not compare"
        return f"There is no overall winner: the trials are in {groups}, each with its verdict.", ""
    statuses = {trial.status for trial in trials}
    if statuses == {"FAILED"}:
        return "No trial has a score, because all failed before their first one.", ""
    advice = "Name the metric to rank by with --metric."
    return f"No trial has a score{' yet' if 'RUNNING' in statuses else ''}.", advice
