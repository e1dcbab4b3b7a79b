"""The page's tables, as text."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rl_tracking.health import Finding
from rl_tracking.registry import Version
from rl_tracking.report.data._ancestry import Stretch
from rl_tracking.report.data._pooling import LEVEL
from rl_tracking.report.data._settings import short_names, short_value
from rl_tracking.report.data._studies import Configuration, Study
from rl_tracking.report.data._trials import History, Trial
from rl_tracking.results import param_text
from rl_tracking.scores import MATCH_SCORE, RATING, Evidence, merit
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.student import what_is_unseen
from rl_tracking.utils.text import number_text

_ROWS_IN_VIEW = 15
_MOST_PARAM_COLUMNS = 2
_LONG_WORD = 14  # A longer one would be broken beside the numbers on a phone.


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
        texts = (cell for c in self.columns if c.is_main and not c.is_number for cell in c.cells)
        self.has_long_text = any(
            len(word) > _LONG_WORD or len(text) > 2 * _LONG_WORD
            for text in texts
            for word in text.split()
        )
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


def _against(best: Configuration, other: Configuration) -> str:
    if other is best:
        return "best"
    if other.ties(best):
        return "tied"
    p = other.p_value(best)
    if math.isnan(p):
        return "untested"
    return "worse" if p < LEVEL else "≈ best"


def _p_text(best: Configuration, other: Configuration) -> str:
    p = other.p_value(best)
    if other is best or math.isnan(p):
        return ""
    if best.is_constant and other.is_constant:
        return "no spread"
    return "< 0.001" if p < 0.001 else f"{p:.3f}"


def ranking(study: Study) -> Table:
    def peak(histories: list[History]) -> float:
        best = max(merit(history.values, study.mode).max() for history in histories)
        return float(merit(best, study.mode))

    ranked = study.ranked
    histories = [[each.scores[trial.run_id] for trial in each.trials] for each in ranked]
    standings = [_against(ranked[0], each) for each in ranked] if len(ranked) > 1 else []
    return Table(
        Column("#", [str(rank + 1) for rank in range(len(ranked))], True),
        Column("Configuration", [each.label for each in ranked]),
        Column("Score", [_number(each.score) for each in ranked], True),
        Column("Seeds", [str(len(each.finals)) for each in ranked], True),
        Column("Standing", standings, True),
        Column("p", [_p_text(ranked[0], each) for each in ranked], True),
        Column("95% interval", [_interval(*each.estimate[1:]) for each in ranked], True),
        Column("Peak", [_number(peak(each)) for each in histories], True),
        Column(
            "Trained to",
            [_number(max(history.steps[-1] for history in each)) for each in histories],
            True,
        ),
        *_other_settings(study, ranked),
        Column("Best trial", [each.trials[0].id for each in ranked]),
        main=range(5),
        marked=[p for p, word in enumerate(standings) if word in ("best", "tied", "≈ best")],
    )


def shorter(study: Study) -> Table:
    def states(each: Configuration) -> str:
        counts = Counter(trial.status.lower() for trial in each.trials)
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
        Column("Best trial", [each.trials[0].id for each in shown]),
        main=range(4),
    )


def leaderboard(versions: Sequence[Version], trials: Sequence[Trial]) -> Table:
    def column(heading: str, sources: Sequence[Any], field: str, varied: bool = False) -> Column:
        """One field of each source, which may be None. With `varied`, only if they differ."""
        values = [source and getattr(source, field) for source in sources]
        is_number = any(isinstance(value, int | float) for value in values)
        cells = [_number(value) if is_number else str(value or "") for value in values]
        return Column(heading, [] if varied and len(set(cells)) == 1 else cells, is_number)

    def counts(heading: str, tag: str) -> Column:
        texts = (version.tags.get(tag, "") for version in versions)
        return Column(heading, [_number(int(t)) if t.isdecimal() else "" for t in texts], True)

    evidence = [version.evidence for version in versions]
    headlines, objectives = (
        [each.headline for each in evidence],
        [each.objective for each in evidence],
    )
    overruled = [each.trained if each.placed else None for each in evidence]
    names = {trial.run_id: trial.name for trial in trials if trial.has_our_name}
    stages = [", ".join(version.aliases) or version.stage or "" for version in versions]
    return Table(
        Column("Version", [str(version.number) for version in versions], True),
        Column("Stage", stages),
        column("Score", headlines, "value"),
        Column("95% interval", [_interval(h.low, h.high) if h else "" for h in headlines], True),
        column("From", headlines, "source"),
        column("Episodes", headlines, "episodes"),
        column("Actions", headlines, "actions"),
        column("In training", overruled, "value"),
        column("Metric", objectives, "metric", varied=True),
        column("Env", objectives, "env", varied=True),
        column("Task", objectives, "task", varied=True),
        Column("Note", list(map(_note, evidence))),
        counts("Iteration", "training_iteration"),
        counts("Env steps", "env_steps"),
        Column("Trial", [version.tags.get("trial_id", "") for version in versions]),
        Column("Run", [brief(names.get(version.run_id or "", "")) for version in versions]),
        main=(0, 1, 2, 4),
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


def _note(evidence: Evidence) -> str:
    notes, headline = ["provisional"] if evidence.is_provisional else [], evidence.headline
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
        notes.append(f"{what} is {_number(each.value)}, and does not rank")
    return "; ".join(notes)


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
        Column("Trial", [trial.name for trial, _ in found]),
        Column("Kind", [each.kind for _, each in found]),
        Column("Step", [_number(each.step) for _, each in found], True),
        Column("Finding", [brief(each.message, 600) for _, each in found]),
    )


def failures(trials: Sequence[Trial]) -> Table:
    return Table(
        Column("Trial", [trial.name for trial in trials]),
        Column("Error", [brief(trial.cause) for trial in trials]),
    )
