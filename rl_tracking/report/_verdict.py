"""Which configuration won, in a sentence, and what to bear in mind."""

import math
from collections import Counter
from collections.abc import Sequence

from rl_tracking.report.data._studies import Configuration, Study
from rl_tracking.report.data._suites import Suite
from rl_tracking.report.data._trials import Trial
from rl_tracking.scores import direction, is_better
from rl_tracking.selection import LEVEL, are_equal
from rl_tracking.utils.text import counted, number_text, shell_command

BEST, TIED, CLOSE, WORSE, UNTESTED = "best", "tied", "≈ best", "worse", "untested"
ON_NEW_SEEDS = "On the new seeds alone, "
_ENDINGS = {"FAILED": "when it crashed", "RUNNING": "when it last reported"}
_MOST_TO_RERUN = 3


def standings(scores: Sequence[float], p_values: Sequence[float]) -> list[str]:
    """A word for each of the scores, which come best first."""

    def against_the_best(score: float, p: float) -> str:
        if are_equal([scores[0], score]):
            return TIED
        if math.isnan(p):
            return UNTESTED
        return WORSE if p < LEVEL else CLOSE

    return [BEST, *map(against_the_best, scores[1:], p_values)]


def study_standings(study: Study) -> list[str]:
    return standings([each.score for each in study.contenders], study.p_values)


def suite_standings(suite: Suite) -> list[str]:
    return standings([each.scores.iqm for each in suite.recipes], suite.p_values)


def _named(labels: Sequence[str]) -> str:
    # Two labels with commas of their own would run into each other.
    if len(labels) > (1 if "," in labels[0] else 2):
        return counted(len(labels), "other")
    return " and ".join(labels)


def _with(word: str, labels: Sequence[str], words: Sequence[str]) -> list[str]:
    return [label for label, own in zip(labels, words, strict=True) if own == word]


def _tie(labels: Sequence[str], words: Sequence[str], score: str) -> str:
    tied = _with(TIED, labels, words)
    who = f"{labels[0]} and {tied[0] if len(tied) == 1 else counted(len(tied), 'other')}"
    return f"configuration is best: {who} tie with {score}."


def _doubts(labels: Sequence[str], words: Sequence[str], seeds: int) -> str:
    """Why the best is not shown to beat all others. Empty if it is."""
    if seeds == 1:
        return "one seed cannot be tested, so the order may be luck"
    close, untested = _with(CLOSE, labels, words), _with(UNTESTED, labels, words)
    doubts = [f"cannot be told from {_named(close)}"] if close else []
    if untested:
        whose = "which has one seed" if len(untested) == 1 else "which have one seed each"
        doubts.append(f"cannot be tested against {_named(untested)}, {whose}")
    return ", and ".join(doubts)


def _beaten(labels: Sequence[str]) -> str:
    return labels[1] if len(labels) == 2 else f"all {len(labels) - 1:,} others"


def verdict(study: Study) -> str:
    """One sentence on which configuration is best, and whether the seeds bear that out."""
    best, *others = study.contenders
    labels, words = [each.label for each in study.contenders], study_standings(study)
    start = ON_NEW_SEEDS if study.is_rerun else ""
    score = f"{number_text(best.score, ',')} at {study.step_text(study.step)}"
    result = f"{score} ({counted(len(best.finals), 'seed')})"
    if study.is_rerun and not others:
        return f"{start}{best.label} scores {result}."
    if not others:
        which = "to get that far" if study.left_behind else "with a score"
        return f"{best.label} scores {result}, and is the only configuration {which}."
    if TIED in words:
        return f"{start}{'no' if start else 'No'} {_tie(labels, words, score)}"
    extreme = {"higher": "highest", "lower": "lowest"}[direction(study.mode)]
    lead = f"{start}{best.label} has the {extreme} score, {result}"
    if doubts := _doubts(labels, words, len(best.finals)):
        return f"{lead}, but {doubts}."
    beaten = _beaten(labels)
    if len(others) > 1 and study.is_rerun:
        beaten += " that were rerun"
    elif len(others) > 1 and study.left_behind:
        beaten += " that got that far"
    if all(each.is_constant for each in study.contenders):
        return f"{lead}, ahead of {beaten}, but equal seeds give the test no spread to judge by."
    return f"{lead}, and beats {beaten} (p < {LEVEL:g})."


def suite_verdict(suite: Suite) -> str:
    """The same over all envs."""
    best = suite.recipes[0].scores
    labels, words = [each.label for each in suite.recipes], suite_standings(suite)
    start = f"{f'{ON_NEW_SEEDS}over' if suite.is_rerun else 'Over'} {len(suite.studies):,} envs,"
    score = f"an interquartile mean of {best.iqm:.2f}"
    if len(labels) == 1:
        return f"{start} {labels[0]} has {score}."
    if TIED in words:
        return f"{start} no {_tie(labels, words, score)}"
    lead = f"{start} {labels[0]} leads with {score}"
    if doubts := _doubts(labels, words, best.seeds):
        return f"{lead}, but {doubts}."
    return f"{lead}, and beats {_beaten(labels)} (p < {LEVEL:g})."


def _was_ahead(study: Study, ahead: Sequence[Configuration]) -> str:
    """Names the one that came furthest of the shorter configurations that led at their end."""
    first = max(ahead, key=lambda each: each.step)
    ending = _ENDINGS.get(first.trials[0].status, "when it stopped")
    sentence = f"{first.label} was ahead {ending}, at {study.step_text(first.step)}."
    if len(ahead) == 1:
        return sentence
    verb = "was" if len(ahead) == 2 else "were"
    return f"{sentence} So {verb} {counted(len(ahead) - 1, 'other')} at the end."


def _about_the_first_seeds(study: Study) -> list[str]:
    said, best = [], study.ranked[0]
    if first := best.first_seeds:
        seeds = counted(len(first.finals), "seed")
        said.append(f"On its first {seeds} it had {number_text(first.score, ',')}.")
    if rest := study.ranked[len(study.contenders) :]:
        had = f"had {number_text(rest[0].score, ',')}"
        if len(rest) == 1:
            said.append(f"{rest[0].label} was not rerun, and {had}.")
        else:
            said.append(f"{len(rest):,} others were not rerun. Their best, {rest[0].label}, {had}.")
    return said


def caveats(study: Study) -> str:
    """Sentences on the trials that the verdict leaves out, or that may change it."""
    said = _about_the_first_seeds(study) if study.is_rerun else []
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


def rerun_command(studies: Sequence[Study], name: str) -> str:
    """The command that would settle which is best, if luck may have picked a winner."""
    unsettled = [study for study in studies if not study.is_rerun and not study.is_population]
    close = [len(words) - words.count(WORSE) for words in map(study_standings, unsettled)]
    if max(close, default=0) < 2:
        return ""
    return shell_command("rerun", name, "--top", str(min(max(close), _MOST_TO_RERUN)))


def opening(
    trials: Sequence[Trial], studies: Sequence[Study], suite: Suite | None = None
) -> tuple[str, str]:
    """The sentence on all trials, and its caveats. `studies` are those with a score."""
    if len(studies) == 1:
        return verdict(studies[0]), caveats(studies[0])
    if suite:
        return suite_verdict(suite), "On each env, 0 is where training began and 1 the best seed."
    if studies:
        groups = f"{len(studies):,} groups whose scores do not compare"
        return f"There is no overall winner: the trials are in {groups}, each with its verdict.", ""
    statuses = {trial.status for trial in trials}
    if statuses == {"FAILED"}:
        return "No trial has a score, because all failed before their first one.", ""
    advice = "Name the metric to rank by with --metric."
    return f"No trial has a score{' yet' if 'RUNNING' in statuses else ''}.", advice
