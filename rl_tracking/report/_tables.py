"""The page's tables, as text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rl_tracking._secrets import masked
from rl_tracking._student import what_is_unseen
from rl_tracking._text import number_text
from rl_tracking.registry import Version
from rl_tracking.report._ancestry import Stretch
from rl_tracking.report._studies import Study, short_value
from rl_tracking.report._trials import History, Trial
from rl_tracking.results import param_text
from rl_tracking.scores import MATCH_SCORE, RATING, Objective, Remeasurement, merit

_ROWS_IN_VIEW = 15
_MOST_PARAM_COLUMNS = 5


@dataclass
class Column:
    """A table's column, as text."""

    heading: str
    cells: list[str]
    is_number: bool = False


class Table:
    """A table without its empty columns. `folded` are the rows that a click opens."""

    def __init__(self, *columns: Column, pinned: Sequence[int] = ()) -> None:
        self.columns = [column for column in columns if any(column.cells)]
        rows = list(zip(*(column.cells for column in self.columns), strict=True))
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


def ranking(study: Study) -> Table:
    def peak(histories: list[History]) -> float:
        best = max(merit(history.values, study.mode).max() for history in histories)
        return float(merit(best, study.mode))

    ranked = study.ranked
    histories = [[each.scores[trial.run_id] for trial in each.trials] for each in ranked]
    own, joined = study.varied[:_MOST_PARAM_COLUMNS], study.varied[_MOST_PARAM_COLUMNS:]
    values = [{n: short_value(v) for n, v in each.settings.items()} for each in ranked]
    return Table(
        Column("Rank", [str(rank + 1) for rank in range(len(ranked))], True),
        *(Column(name, [brief(each[name], 80) for each in values]) for name in own),
        Column(
            "Other settings",
            [brief(", ".join(f"{name}={each[name]}" for name in joined), 400) for each in values],
        ),
        Column("Seeds", [str(len(each.finals)) for each in ranked], True),
        Column("Final score", [_number(each.estimate[0]) for each in ranked], True),
        Column("95% interval", [_interval(*each.estimate[1:]) for each in ranked], True),
        Column("Peak", [_number(peak(each)) for each in histories], True),
        Column(
            study.step_unit.capitalize(),
            [_number(max(history.steps[-1] for history in each)) for each in histories],
            True,
        ),
        Column("Best trial", [each.trials[0].id for each in ranked]),
    )


def leaderboard(versions: Sequence[Version]) -> Table:
    def column(heading: str, sources: Sequence[Any], field: str, varied: bool = False) -> Column:
        """One field of each source, which may be None. With `varied`, only if they differ."""
        values = [source and getattr(source, field) for source in sources]
        is_number = any(isinstance(value, int | float) for value in values)
        cells = [_number(value) if is_number else str(value or "") for value in values]
        return Column(heading, [] if varied and len(set(cells)) == 1 else cells, is_number)

    def counts(heading: str, tag: str) -> Column:
        texts = (version.tags.get(tag, "") for version in versions)
        return Column(heading, [_number(int(t)) if t.isdecimal() else "" for t in texts], True)

    scores = [version.tagged_score for version in versions]
    objectives = [Objective.from_tags(version.tags) for version in versions]
    again = [Remeasurement.from_tags(version.tags) for version in versions]
    stages = [", ".join(version.aliases) or version.stage or "" for version in versions]
    return Table(
        Column("Version", [str(version.number) for version in versions], True),
        Column("Stage", stages),
        column("Score", scores, "value"),
        column("Metric", objectives, "metric", varied=True),
        column("Env", objectives, "env", varied=True),
        column("Task", objectives, "task", varied=True),
        column("From", scores, "source"),
        column("Episodes", scores, "episodes"),
        column("Actions", scores, "actions"),
        column("Evaluated again", again, "mean"),
        Column("95% interval", [_interval(a.ci_low, a.ci_high) if a else "" for a in again], True),
        column("Over episodes", again, "episodes"),
        column("With actions", again, "actions"),
        Column("Note", list(map(_note, versions, again))),
        counts("Iteration", "training_iteration"),
        counts("Env steps", "env_steps"),
        Column("Trial", [version.tags.get("trial_id", "") for version in versions]),
        pinned=[place for place, stage in enumerate(stages) if stage],
    )


def _note(version: Version, again: Remeasurement | None) -> str:
    notes = ["provisional"] if version.evidence.is_provisional else []
    if again and not again.placing:
        notes.append(f"{brief(f'{again.metric} on {again.env}', 80)} does not rank")
    elif again and again.metric in (MATCH_SCORE, RATING):
        notes.append(f"evaluated again by {again.metric}")
    if again and again.is_constant:
        notes.append(f"equal scores {what_is_unseen(again.episodes)}")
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


def failures(trials: Sequence[Trial]) -> Table:
    errors = [trial.tags.get("error", "").strip().rpartition("\n")[2] for trial in trials]
    return Table(
        Column("Trial", [trial.name for trial in trials]),
        Column("Error", [brief(error) for error in errors]),
    )
