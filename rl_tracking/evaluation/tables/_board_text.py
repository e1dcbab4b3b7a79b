"""A leaderboard as it is printed: its columns, and what is said beneath them."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rl_tracking.evaluation.tables._rows import Row
from rl_tracking.evaluation.tables._table import ROWS_SHOWN, UNPAIRED, Layout, layout_of
from rl_tracking.results import CUSTOM, Metric
from rl_tracking.scores import FEWEST_FOR_AN_INTERVAL, MET, Fitness, Mean, actions_word, direction
from rl_tracking.utils.student import what_is_unseen
from rl_tracking.utils.text import number_text, printable_line

_MOST_MODULES = 3


def layout_of_a_board(rows: Sequence[Row], settings: Mapping[str, Any]) -> Layout:
    played = [row for row in rows if not (row.error or row.baseline)]
    baselines = [row for row in rows if row.baseline and not row.error]
    shown = [*played[:ROWS_SHOWN], *baselines]
    columns = _columns(shown) if shown else {}
    cells = [list(each) for each in zip(*columns.values(), strict=True)]
    notes = _about_the_scores(played, settings) if played else []
    checkpoints, count = [row for row in rows if not row.baseline], len(shown) - len(baselines)
    header, lines, notes = layout_of(checkpoints, list(columns), cells[:count], notes)
    for row, own in zip(baselines, cells[count:], strict=True):
        lines.append(["", *map(printable_line, [row.checkpoint, *own])])
    return header, lines, notes


def _columns(rows: Sequence[Row]) -> dict[str, list[str]]:
    """The cells under each heading. Scenarios and limits take the place of the spread."""
    fitness = [row.fitness or Fitness() for row in rows]
    columns = {
        "mean": [number_text(row.mean) for row in rows],
        "95% interval": [row.shown.interval_text for row in rows],
        "std": [number_text(row.std) for row in rows],
        "q10": [number_text(row.q10) for row in rows],
        "episodes": [str(row.episodes) for row in rows],
        "vs best": ["", *map(_difference_cell, rows[1:])],
    }
    if not any(columns["95% interval"]):
        del columns["95% interval"]
    if fitness[0].scenarios or fitness[0].limits:
        del columns["std"], columns["q10"]
    for name in fitness[0].scenarios:
        heading = f"in {name}" if name in columns else name
        columns[heading] = [number_text(each.scenarios[name].mean) for each in fitness]
    for results in zip(*(each.tightest for each in fitness), strict=True):
        columns[str(results[0].limit)] = [f"{r.verdict}: {number_text(r.mean)}" for r in results]
    limited = {f"{CUSTOM}/{each.metric}_mean" for each in fitness[0].limits}
    others = [name for name in _other_columns(rows) if name not in limited]
    for name, heading in zip(others, _headings(others), strict=True):
        columns[name if heading in columns else heading] = [_other_cell(row, name) for row in rows]
    return columns


def _difference_cell(row: Row) -> str:
    return str(Mean(row.diff, row.diff_low, row.diff_high).shown(row.episodes))


def _other_cell(row: Row, name: str) -> str:
    stem = name.removesuffix("_mean")
    names = name, f"{stem}_ci_low", f"{stem}_ci_high"
    mean = Mean(*(row.metrics.get(each, math.nan) for each in names))
    return str(mean.shown(row.episodes, row.metric_spans.get(stem)))


def _headings(names: Sequence[str]) -> list[str]:
    """The names without their namespaces, unless one could then be taken for another metric."""
    short = [re.sub("^(custom_metrics|agents|modules)/", "", name) for name in names]
    headings = []
    for name, brief in zip(names, short, strict=True):
        metric = Metric.logged(name)
        looks_built_in = metric.namespace == CUSTOM and str(metric) != metric.name
        headings.append(name if looks_built_in or short.count(brief) > 1 else brief)
    return headings


def _other_columns(rows: Sequence[Row]) -> list[str]:
    """The further metrics that a terminal has room for. A league has four for each module."""
    every = dict.fromkeys(name for row in rows for name in row.metrics)
    names = [name for name in every if not re.search("^(scenarios|limits)/|_ci_(low|high)$", name)]
    modules = [name for name in names if re.fullmatch("modules/.+/return_mean", name)]
    is_shown = "win_rate" not in names and 1 < len(modules) <= _MOST_MODULES
    return [n for n in names if not n.startswith("modules/") or (is_shown and n in modules)]


def _about_the_scores(rows: Sequence[Row], settings: Mapping[str, Any]) -> list[str]:
    better = direction(settings["mode"])
    actions = actions_word(sampled=not settings["deterministic"])
    against = f", against {settings['opponent']}" if "opponent" in settings else ""
    paired = [row for row in rows[1:] if row.opponents == rows[0].opponents]
    ties = sum(not _is_apart(row) for row in paired if row.limits == rows[0].limits)
    notes = [
        f"Ranked by {settings['metric']} ({better} is better) on {settings['env']}, "
        f"with {actions} actions{against}.",
        *_about_the_games(rows, settings),
    ]
    if rows[0].fitness:
        notes += _about_the_best(rows[0].fitness)
    if rows[0].selection_episodes:
        notes.append(
            f"The winner's score is from {rows[0].episodes} seeds unused in selection, where it "
            f"had {number_text(rows[0].selection_mean)}. Other rows show their selection episodes."
        )
    elif ties:
        notes.append(
            f"{ties} other(s) cannot be told from the first, whose score is partly luck. "
            "select_best() or --budget measures the winner again."
        )
    if not settings.get("paired", True):
        notes.append(UNPAIRED)
    if all(row.episodes < FEWEST_FOR_AN_INTERVAL for row in rows):
        notes.append(f"An interval takes at least {FEWEST_FOR_AN_INTERVAL} episodes.")
    varied = [row for row in rows if not _repeats(row)]
    repeating = sum(_repeats(row) and not row.distinct_games for row in rows)
    if repeating:
        notes.append(
            f"The seeds had no effect: {repeating} checkpoint(s) played one and the same episode "
            "every time, so their number adds no certainty, and they have no interval."
        )
    steady = [row.episodes for row in varied if not row.std > 1e-12 * abs(row.mean)]
    if steady:
        notes.append(
            f"{len(steady)} checkpoint(s) scored the same in every episode. That is no certainty: "
            f"{steady[0]} episode(s) {what_is_unseen(steady[0])}."
        )
    capped = sum(row.capped for row in rows)
    if capped:
        notes.append(f"{capped} episode(s) were cut at {settings['max_episode_steps']} steps.")
    return notes


def _about_the_best(fitness: Fitness) -> Iterator[str]:
    if fitness.limits and fitness.verdict != MET:
        yield "No checkpoint is shown to meet the limits. The first comes closest."
    yield from (re.sub("^It", "The first", each) for each in fitness.sentences())


def _repeats(row: Row) -> bool:
    return row.episodes > 1 and math.isnan(row.ci_low)


def _is_apart(row: Row) -> bool:
    if _repeats(row) and math.isnan(row.diff_low):
        return row.diff != 0
    return row.diff_high < 0 or row.diff_low > 0


def _about_the_games(rows: Sequence[Row], settings: Mapping[str, Any]) -> Iterator[str]:
    strangers = sum(row.opponents != rows[0].opponents for row in rows)
    if strangers:
        yield (
            f"{strangers} checkpoint(s) met other opponents than the first, so their scores do not "
            "compare with it. opponent= (--opponent) gives all the same."
        )
    if settings.get("returns_cancel"):
        yield (
            "The agents' returns cancel, so their sum ranks nothing. Pass opponent= (--opponent), "
            "or let the checkpoints play each other with rate_checkpoints (rl-tracking rate)."
        )
    games, distinct = (sum(row[name] for row in rows) for name in ("episodes", "distinct_games"))
    moves = settings.get("opening_moves")
    if moves:
        yield f"Each game began with {moves} random move(s); {distinct} of {games} were distinct."
    elif distinct and any(map(_repeats, rows)):
        yield (
            f"The seeds had no effect. Only {distinct} of {games} games were distinct, and repeats "
            "give no interval. deterministic=False (--sample) or opening_moves (--opening-moves) "
            "varies them."
        )
