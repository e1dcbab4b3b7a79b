"""The pictures. Each takes data that is already read, and returns a picture."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from itertools import cycle
from operator import itemgetter
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter, PercentFormatter

from rl_tracking.registry import limit_picture
from rl_tracking.report.data._ancestry import Stretch, exploits_of
from rl_tracking.report.data._artifacts import Distribution, Rows
from rl_tracking.report.data._pooling import Band
from rl_tracking.report.data._settings import short_names
from rl_tracking.report.data._studies import Study
from rl_tracking.report.data._trials import Floats, Trial
from rl_tracking.report.plots._canvas import legend, step_axis, thinned, title
from rl_tracking.results import Metric
from rl_tracking.scores import Measurement
from rl_tracking.utils.drawing import COLOURS, GREY, literal, panels

MOST_CURVES = 8
MOST_PANELS = 12
FEW_SEEDS = 5
_FEW_VALUES = 4
_MOST_CHOICES = 12
_LETTERS_IN_A_PANEL = 32


def named(noun: str, name: str) -> str:
    """A name for a legend. A bare number would not say what it counts."""
    return f"{noun} {name}" if name.lstrip("-").isdecimal() else name


def _draw_seeds(axes: Any, steps: Floats, band: Band, colour: str) -> None:
    if len(steps) == 1:
        axes.plot(steps.repeat(len(band.each)), band.each, ".", color=colour, alpha=0.5)
        return
    paths = [np.column_stack([steps, thinned(row)]) for row in band.each]
    axes.add_collection(LineCollection(paths, colors=colour, linewidths=0.7, alpha=0.5))


def _draw_bands(axes: Any, bands: Sequence[Band]) -> list[Any]:
    """Each mean, with its seeds if they are few, and else with its interval."""
    lines, shading = [], []
    for band, colour in zip(bands, COLOURS, strict=False):
        steps, mean = thinned(band.steps), thinned(band.mean)
        if len(band.each) > FEW_SEEDS:
            # Where all but two or three have ended, the interval would be a slab.
            low = np.where(band.seeds > 3, band.low, np.nan)
            shading.append((steps, thinned(low), thinned(band.high), colour))
        elif len(band.each) > 1:
            _draw_seeds(axes, steps, band, colour)
        marker = "o" if len(steps) <= 12 else None
        lines += axes.plot(steps, mean, color=colour, linewidth=1.9, marker=marker, markersize=3.5)
    bottom, top = axes.get_ylim()
    for steps, low, high, colour in shading:
        if len(steps) == 1:
            axes.vlines(steps, low, high, color=colour, alpha=0.4)
        elif np.isfinite(low).any():
            axes.fill_between(steps, low, high, color=colour, alpha=0.13, linewidth=0)
    # A wide interval must not flatten the curves.
    room, (lowest, highest) = 0.3 * (top - bottom), axes.get_ylim()
    axes.set_ylim(max(lowest, bottom - room), min(highest, top + room))
    return lines


def score_curves(study: Study, heading: str | None = None) -> Figure:
    """The best configurations in colour, and the rest in grey. Shorter ones are dashed."""
    picture, (axes,) = panels(1, height=4.2)
    best, rest = study.configurations[:MOST_CURVES], study.configurations[MOST_CURVES:]
    if rest:
        paths = [thinned(np.column_stack(each.curve[:2]), 100) for each in rest]
        axes.add_collection(LineCollection(paths, colors=GREY, linewidths=0.6, alpha=0.6, zorder=1))
        if dots := [path[0] for path in paths if len(path) == 1]:
            axes.plot(*np.transpose(dots), ".", color=GREY, zorder=1)
    lines, labels = _draw_bands(axes, [each.curve for each in best]), []
    for rank, (each, line) in enumerate(zip(best, lines, strict=True), 1):
        notes = [f"{len(each.finals)} seeds"] if len(each.finals) > 1 else []
        if rank > len(study.ranked):
            line.set_linestyle("--")
            notes.append(f"to {study.step_text(each.step)}")
        number = f"{rank}. " if rank <= len(study.ranked) else ""
        labels.append(number + each.label + (f" ({', '.join(notes)})" if notes else ""))
    if rest:
        lines.append(Line2D([], [], color=GREY))
        labels.append(f"{len(rest)} more")
    if any(each.curve.steps[-1] > 1.02 * study.step for each in study.ranked):
        lines.append(axes.axvline(study.step, color=COLOURS[-1], linewidth=0.9, linestyle=":"))
        labels.append(f"compared at {study.step_text(study.step)}")
    legend(axes, lines, labels, most_lines=2)
    step_axis(axes, study.step_unit)
    title(axes, f"{heading}: {study.metric}" if heading else study.metric)
    return picture


def named_curves(groups: Mapping[str, Mapping[str, Band]], unit: str) -> Figure:
    """A panel for each group, with a curve for each of its names."""
    shown = list(groups.items())[:MOST_PANELS]
    picture, every = panels(len(shown), height=3.2, columns=2)
    for axes, (heading, bands) in zip(every, shown, strict=True):
        lines = _draw_bands(axes, list(bands.values()))
        if len(bands) > len(lines):
            heading += f" ({len(lines)} of {len(bands)})"
        legend(axes, lines, list(bands)[: len(lines)], limit=20)
        step_axis(axes, unit)
        title(axes, heading, 48)
    return picture


def _numbers(texts: Sequence[str]) -> list[float] | None:
    try:
        numbers = [float(text) for text in texts]
    except ValueError:
        return None
    return numbers if all(abs(number) < 1e150 for number in numbers) else None


def _name_ticks(axes: Any, ticks: Sequence[int], names: Sequence[str]) -> None:
    room = _LETTERS_IN_A_PANEL // len(names)
    if len(names) > 3 and max(map(len, names)) > room:
        axes.set_xticks(ticks, list(map(literal, names)), rotation=30, ha="right")
    else:
        axes.set_xticks(ticks, ["\n".join(map(literal, textwrap.wrap(n, room))) for n in names])


def about_dots(study: Study) -> str:
    rings = " A ring is a shorter trial, at its own last step." if study.left_behind else ""
    return f"A dot for each seed, in the colour of its curve.{rings}"


def score_against_params(study: Study, names: Sequence[str] = ()) -> Figure:
    """A dot for each seed at the common step, and a ring for each that ended before it."""
    names = names or study.varied[:MOST_PANELS]
    picture, every = panels(len(names))
    shown = [*study.ranked, *study.left_behind]
    dots = [(rank, each, y) for rank, each in enumerate(shown) for y in each.finals][::-1]
    colours = [
        COLOURS[rank] if rank < min(MOST_CURVES, len(study.ranked)) else GREY for rank, _, _ in dots
    ]
    # One alpha for all would turn "none" black.
    fills = [
        to_rgba(colour, 0.85 if rank < len(study.ranked) else 0)
        for colour, (rank, _, _) in zip(colours, dots, strict=True)
    ]
    short = short_names(study.varied)
    for axes, name in zip(every, names, strict=True):
        texts = [each.settings[name] for _, each, _ in dots]
        numbers = _numbers(texts)
        # A few numbers stand evenly, as words do, so that their labels do not run together.
        if numbers is None or len(set(numbers)) <= _FEW_VALUES:
            choices = sorted(set(texts), key=float if numbers else str)
            places: Sequence[float] = [choices.index(text) for text in texts]
            ticks = list(range(len(choices)))[:: math.ceil(len(choices) / _MOST_CHOICES)]
            _name_ticks(axes, ticks, [study.labels.values[name][choices[tick]] for tick in ticks])
            axes.set_xlim(-0.5, len(choices) - 0.5)
        else:
            places = numbers
            if min(places) > 0 and max(places) / min(places) > 20:
                axes.set_xscale("log")
                axes.xaxis.set_minor_formatter(NullFormatter())
            else:
                axes.locator_params(axis="x", nbins=4)
            # Plain labels: the default ones are formulas, which are slow to draw.
            axes.xaxis.set_major_formatter("{x:.5g}")
        axes.scatter(places, [y for _, _, y in dots], c=fills, s=22, edgecolors=colours)
        axes.set_xlabel(literal(short[name], 36), fontsize=10)
        if axes.get_subplotspec().is_first_col():
            axes.set_ylabel("score", fontsize=9)
    return picture


def actions_over_time(distributions: Sequence[Distribution], unit: str) -> Figure:
    shown = distributions[:MOST_PANELS]
    picture, every = panels(len(shown), height=2.8, columns=2 if len(shown) <= 6 else 3)
    if len(shown) < len(distributions):
        picture.suptitle(f"The first {len(shown)} of {len(distributions)} series", fontsize=10)
    for axes, each in zip(every, shown, strict=True):
        steps, counts = thinned(each.steps, 200), thinned(each.counts, 200)
        shares = counts / counts.sum(axis=1, keepdims=True)
        # A histogram covers the steps since the one before it.
        width = steps[1] - steps[0] if len(steps) > 1 else max(steps[0], 1)
        borders = np.array([max(steps[0] - width, min(steps[0] - 1, 0)), *steps])
        if 0 < len(each.labels) <= len(COLOURS):
            layers = np.vstack([shares[:1], shares]).T
            areas = axes.stackplot(borders, layers, colors=COLOURS, step="pre", lw=0, alpha=0.8)
            legend(axes, areas[::-1], [named("action", x) for x in each.labels[::-1]], limit=12)
            axes.set_ylim(0, 1)
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            rows = each.edges or np.arange(len(each.labels) + 1) - 0.5
            axes.pcolormesh(borders, rows, shares.T, cmap="Blues", vmin=0, rasterized=True)
            axes.set_ylabel("action (darker: more often)", fontsize=8)
            if each.labels:
                ticks = range(0, len(each.labels), math.ceil(len(each.labels) / 8))
                axes.set_yticks(ticks, [literal(each.labels[tick], 12) for tick in ticks])
        axes.set_xlim(borders[0], borders[-1])
        step_axis(axes, unit)
        phase = "Evaluation" if Metric.logged(each.name).phase else "Training"
        part = each.name.partition("env_runners/actions")[2].lstrip("/")
        title(axes, f"{phase} actions: {part}" if part else f"{phase} actions", 36)
    return picture


def ancestry(
    population: Sequence[Trial], ends: Mapping[str, float], winner: Sequence[Stretch], unit: str
) -> Figure:
    """A lane for each trial, and an arrow for each copy. `ends` are last steps, by run id."""
    picture, (axes,) = panels(1, height=min(1.4 + 0.28 * len(population), 10))
    population = sorted(population, key=lambda trial: trial.id)
    lanes = {trial.id: lane for lane, trial in enumerate(population)}
    lengths = [ends.get(trial.run_id, 0) for trial in population]
    axes.hlines(range(len(population)), 0, lengths, color=GREY, linewidth=2)
    copies = [
        (exploit.step, lanes[exploit.donor], lane)
        for lane, trial in enumerate(population)
        for exploit in exploits_of(trial)
        if exploit.donor in lanes
    ]
    if copies:
        steps, donors, takers = np.array(copies).T
        axes.vlines(steps, donors, takers, color=COLOURS[5], linewidth=0.8, alpha=0.7)
        for marker, chosen in (("v", takers > donors), ("^", takers < donors)):
            axes.scatter(steps[chosen], takers[chosen], marker=marker, s=24, c=COLOURS[0], zorder=3)
    path = [
        (step, lanes[stretch.trial.id])
        for stretch in winner
        for step in (stretch.start, stretch.end or ends.get(stretch.trial.run_id, stretch.start))
    ]
    lines = axes.plot(*zip(*path, strict=True), color=COLOURS[1], linewidth=2.6)
    legend(axes, lines, ["the best trial's weights"])
    ticks = range(0, len(population), math.ceil(len(population) / 32))
    axes.set_yticks(ticks, [literal(population[tick].id, 24) for tick in ticks])
    axes.set_ylim(len(population) - 0.5, -0.5)
    axes.grid(False)
    step_axis(axes, unit)
    return picture


def rating_curves(rows: Rows) -> Figure:
    """A line for each trial, over its iterations or else its checkpoints' names."""
    picture, (axes,) = panels(1, height=3.8)
    has_iterations = all(row["iteration"] is not None for row in rows)
    trials: dict[str, Rows] = {row["trial"]: [] for row in rows}  # The best first
    in_order = itemgetter("iteration", "checkpoint") if has_iterations else itemgetter("checkpoint")
    for row in sorted(rows, key=in_order):
        trials[row["trial"]].append(row)
    lines = []
    for own, colour in zip(trials.values(), cycle(COLOURS)):
        steps = [row["iteration"] if has_iterations else n for n, row in enumerate(own, 1)]
        rating, low, high = ([row[key] for row in own] for key in ("rating", "ci_low", "ci_high"))
        lines += axes.plot(steps, rating, color=colour, marker="o", markersize=3.5, linewidth=1.5)
        axes.vlines(steps, low, high, color=colour, alpha=0.35)
    if len(trials) > 1:
        legend(axes, lines[: len(COLOURS)], list(trials)[: len(COLOURS)])
    step_axis(axes, "iteration" if has_iterations else "checkpoint")
    axes.set_ylabel("Elo rating", fontsize=9)
    return picture


def score_against_limits(played: Measurement, label: str) -> list[Figure]:
    """A picture for each of a measurement's limits."""
    drawn = []
    for at, result in enumerate(played.fitness.tightest[:MOST_PANELS] if played.fitness else ()):
        picture, (axes,) = panels(1)
        title(axes, f"{result.limit}: grey dots are other checkpoints, and squares baselines")
        limit_picture(played, at, axes, label)
        drawn.append(picture)
    return drawn
