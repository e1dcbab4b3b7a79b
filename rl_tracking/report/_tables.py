"""The page's tables, as text."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from rl_tracking.health import Finding
from rl_tracking.registry import Version
from rl_tracking.report._deployment import stages_of
from rl_tracking.report._verdict import BEST, CLOSE, TIED, study_standings, suite_standings
from rl_tracking.report.data._ancestry import Stretch
from rl_tracking.report.data._settings import short_names, short_value
from rl_tracking.report.data._studies import Configuration, Study
from rl_tracking.report.data._suites import Suite
from rl_tracking.report.data._trials import History, Trial
from rl_tracking.results import param_text
from rl_tracking.scores import MATCH_SCORE, RATING, Evidence, Measurement, merit
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.student import what_is_unseen
from rl_tracking.utils.text import number_text

_ROWS_IN_VIEW = 15
_MOST_PARAM_COLUMNS = 2


@dataclass
class Column:
    """A table's column, as text."""

    heading: str
    cells: list[str]
    is_number: bool = False
    is_main: bool = False


class Row(NamedTuple):
    """A table's row, as text."""

    cells: tuple[str, ...]
    is_marked: bool


class Table:
    """A table without its empty columns. `folded` are the rows that a click opens.

    On a phone only the columns at the places `main` stay columns, and the others go under each row.
    """

    def __init__(
        self,
        *columns: Column,
        main: Sequence[int] = (0, 1, 2),
        pinned: Sequence[int] = (),
        marked: Sequence[int] = (),
    ) -> None:
        self.columns = [column for column in columns if any(column.cells)]
        for place, column in enumerate(columns):
            column.is_main = place in main
        cells = zip(*(column.cells for column in self.columns), strict=True)
        rows = [Row(own, place in marked) for place, own in enumerate(cells)]
        in_view = {*range(_ROWS_IN_VIEW), *pinned}
        self.rows = [row for place, row in enumerate(rows) if place in in_view]
        self.folded = [row for place, row in enumerate(rows) if place not in in_view]


def brief(text: str, limit: int = 200) -> str:
    text = masked(text)
    return text if len(text) <= limit else f"{text[: limit - 1]}…"


def _number(value: float | None) -> str:
    return number_text(value, ",") if value is not None and math.isfinite(value) else ""


def _interval(low: float, high: float) -> str:
    return f"{_number(low)} to {_number(high)}" if _number(low) else ""


def _other_settings(study: Study, shown: Sequence[Configuration]) -> list[Column]:
    """The params that differ, but that the labels leave out or cut short."""
    is_labelled = all(each.label == study.labels.of(each.settings) for each in shown)
    names = [name for name in study.varied if not (is_labelled and study.labels.shows(name))]
    short = short_names(study.varied)

    def value(each: Configuration, name: str) -> str:
        text = each.settings[name]
        return study.labels.values[name][text] if short_value(text) != text else brief(text, 80)

    if len(names) <= _MOST_PARAM_COLUMNS:
        return [Column(short[name], [value(each, name) for each in shown]) for name in names]
    joined = (", ".join(f"{short[name]}={value(each, name)}" for name in names) for each in shown)
    return [Column("Other settings", [brief(text, 400) for text in joined])]


def _p_texts(p_values: Sequence[float], *, has_spread: bool = True) -> list[str]:
    """A cell for the best, and for each of the others."""

    def text(p: float) -> str:
        if math.isnan(p):
            return ""
        if not has_spread:
            return "no spread"
        return "< 0.001" if p < 0.001 else f"{p:.3f}"

    return ["", *map(text, p_values)]


def _contending(standings: Sequence[str]) -> list[int]:
    return [place for place, word in enumerate(standings) if word in (BEST, TIED, CLOSE)]


def ranking(study: Study) -> Table:
    def peak(histories: list[History]) -> float:
        best = max(merit(history.values, study.mode).max() for history in histories)
        return float(merit(best, study.mode))

    def interval(each: Configuration) -> str:
        """One that is wider than all that was ever scored says nothing."""
        _, low, high = each.estimate
        return _interval(low, high) if 0 < high - low < spread else ""

    ranked, contenders = [each.judged for each in study.ranked], study.contenders
    not_rerun = len(ranked) - len(contenders)
    histories = [[each.scores[trial.run_id] for trial in each.trials] for each in ranked]
    spread = np.ptp(np.concatenate([history.values for own in histories for history in own]))
    standings = study_standings(study) + ["not rerun"] * not_rerun
    has_spread = not all(each.is_constant for each in contenders)
    firsts = [each.new_seeds and each.first_seeds for each in study.ranked]
    new = [" new" if each.new_seeds else "" for each in study.ranked]
    return Table(
        Column("#", [str(rank + 1) for rank in range(len(ranked))], True),
        Column("Configuration", [each.label for each in ranked]),
        Column("Score", [_number(each.score) for each in ranked], True),
        Column("Seeds", [f"{len(e.finals)}{n}" for e, n in zip(ranked, new, strict=True)], True),
        Column("Standing", standings if len(ranked) > 1 else [], True),
        Column("p", _p_texts(study.p_values, has_spread=has_spread) + [""] * not_rerun, True),
        Column("95% interval", list(map(interval, ranked)), True),
        Column(
            "On its first seeds", [_number(each.score if each else None) for each in firsts], True
        ),
        Column("Peak", [_number(peak(each)) for each in histories], True),
        Column(
            "Trained to",
            [_number(max(history.steps[-1] for history in each)) for each in histories],
            True,
        ),
        *_other_settings(study, ranked),
        Column("Best run", [brief(each.trials[0].name) for each in ranked]),
        main=range(5),
        marked=_contending(standings) if len(ranked) > 1 else (),
    )


def over_envs(suite: Suite) -> Table:
    def interval(low: float, high: float) -> str:
        return f"{low:.2f} to {high:.2f}" if low < high else ""

    best, *others = scores = [each.scores for each in suite.recipes]
    chances, standings = [best.improvement_on(each) for each in others], suite_standings(suite)
    return Table(
        Column("#", [str(rank + 1) for rank in range(len(scores))], True),
        Column("Configuration", [each.label for each in suite.recipes]),
        Column("IQM", [f"{each.iqm:.2f}" for each in scores], True),
        Column("Standing", standings, True),
        Column("p", _p_texts(suite.p_values), True),
        Column("95% interval", [interval(*each.iqm_interval()) for each in scores], True),
        Column("Probability of improvement", ["", *(f"{each[0]:.2f}" for each in chances)], True),
        Column("Its interval", ["", *(interval(*each[1:]) for each in chances)], True),
        main=range(4),
        marked=_contending(standings),
    )


def shorter(study: Study) -> Table:
    def states(each: Configuration) -> str:
        counts = Counter(
            "scores stopped, as at a NaN"
            if trial.status == "FINISHED" and trial.last_step >= study.step
            else trial.status.lower()
            for trial in each.trials
        )
        return ", ".join(
            f"{n} {state}" if len(each.trials) > 1 else state for state, n in counts.items()
        )

    shown = study.shorter
    return Table(
        Column("Configuration", [each.label for each in shown]),
        Column(study.step_unit.capitalize(), [_number(each.step) for each in shown], True),
        Column("Score", [_number(each.score) for each in shown], True),
        Column("Best then", [_number(study.best_at(each.step)) for each in shown], True),
        Column("Seeds", [str(len(each.finals)) for each in shown], True),
        Column("Status", [states(each) for each in shown]),
        *_other_settings(study, shown),
        Column("Best run", [brief(each.trials[0].name) for each in shown]),
        main=range(4),
    )


def leaderboard(versions: Sequence[Version], trials: Sequence[Trial]) -> Table:
    def basis(score: Measurement | None) -> str:
        return ": ".join(filter(None, [score.source, score.sample])) if score else ""

    def origin(version: Version) -> str:
        iteration = version.tags.get("training_iteration")
        name = brief(names[version.run_id or ""])
        return f"{name}, iteration {iteration}" if iteration else name

    evidence = [version.evidence for version in versions]
    scores = [each.headline for each in evidence]
    means = [score.mean if score else None for score in scores]
    trained = [each.trained.value if each.trained and each.placed else None for each in evidence]
    names = {trial.run_id: trial.name for trial in trials}
    stages = list(map(stages_of, versions))
    objectives = [replace(each.objective, opponents="") for each in evidence]
    notes = [
        [*([brief(str(objective))] if len(set(objectives)) > 1 else []), *_notes(each)]
        for each, objective in zip(evidence, objectives, strict=True)
    ]
    return Table(
        Column("Version", [str(version.number) for version in versions], True),
        Column("Stage", stages),
        Column("Score", [_number(each.mean if each else None) for each in means], True),
        Column("95% interval", [_interval(m.ci_low, m.ci_high) if m else "" for m in means], True),
        Column("Measured in", list(map(basis, scores))),
        Column("In training", list(map(_number, trained)), True),
        Column("Run", list(map(origin, versions))),
        Column("Note", ["; ".join(each) for each in notes]),
        main=range(3),
        pinned=[place for place, stage in enumerate(stages) if stage],
    )


def fitness(header: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    """A row for each scenario, and a last one for all."""
    columns = zip(header, zip(*rows, strict=True), strict=True)
    last = [len(rows) - 1]
    return Table(
        *(Column(name, list(cells), bool(at)) for at, (name, cells) in enumerate(columns)),
        main=(0, 1),
        pinned=last,
        marked=last if len(rows) > 1 else (),
    )


def _notes(evidence: Evidence) -> list[str]:
    notes, headline = ["has not played off"] if evidence.is_provisional else [], evidence.headline
    if headline and headline.breach:
        notes.append("beyond a limit")
    if headline and headline.objective.metric in (MATCH_SCORE, RATING):
        notes.append(f"by {headline.objective.metric}")
    if evidence.other_env:
        notes.append(brief(f"measured on {evidence.other_env}", 80))
    if headline and headline.is_constant:
        notes.append(f"equal scores {what_is_unseen(headline.episodes or 0)}")
    for each in evidence.unranked[:2]:
        what = brief(f"{each.objective.metric} on {each.objective.env}", 80)
        notes.append(f"{what} is {_number(each.value)}, which does not change the order")
    return notes


def ratings(rows: Sequence[Mapping[str, Any]]) -> Table:
    def numbers(heading: str, name: str) -> Column:
        values = (row[name] for row in rows)
        return Column(heading, ["" if n is None else _number(round(n)) for n in values], True)

    def name(label: str) -> str:
        return brief(label if label.startswith("models:/") else "/".join(label.split("/")[-2:]))

    ends = [(round(row["ci_low"]), round(row["ci_high"])) for row in rows]
    worst = [f"{row['worst_score']:.0%} against {name(row['worst_opponent'])}" for row in rows]
    return Table(
        Column("Checkpoint", [name(row["checkpoint"]) for row in rows]),
        numbers("Iteration", "iteration"),
        numbers("Rating", "rating"),
        Column("95% interval", [_interval(*each) for each in ends], True),
        *(numbers(each.capitalize(), each) for each in ("wins", "draws", "losses")),
        Column("Worst matchup", worst),
    )


def lineage(stretches: Sequence[Stretch]) -> Table:
    def settings(stretch: Stretch) -> str:
        if stretch.exploit is None:
            values = {name: stretch.trial.params.get(name, "") for name in stretch.trial.searched}
        else:
            values = {name: param_text(pair[-1]) for name, pair in stretch.exploit.changes.items()}
        return brief(", ".join(f"{name}={short_value(value)}" for name, value in values.items()))

    return Table(
        Column("From step", [_number(stretch.start) for stretch in stretches], True),
        Column("In trial", [stretch.trial.id for stretch in stretches]),
        Column("New settings", [settings(stretch) for stretch in stretches]),
    )


def findings(found: Sequence[tuple[Trial, Finding]]) -> Table:
    return Table(
        Column("Run", [trial.name for trial, _ in found]),
        Column("Kind", [each.kind for _, each in found]),
        Column("Step", [_number(each.step) for _, each in found], True),
        Column("Finding", [brief(each.message, 600) for _, each in found]),
    )


def failures(trials: Sequence[Trial]) -> Table:
    return Table(
        Column("Run", [trial.name for trial in trials]),
        Column("Error", [brief(trial.cause) for trial in trials]),
        main=[0],
    )
