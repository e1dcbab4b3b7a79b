"""The pictures. Each takes data that is already read, and returns a picture."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter

from rl_tracking.report._ancestry import Stretch, exploits_of
from rl_tracking.report._canvas import (
    COLOURS,
    GREY,
    legend,
    literal,
    panels,
    step_axis,
    thinned,
    title,
)
from rl_tracking.report._histograms import Distribution
from rl_tracking.report._pooling import Band
from rl_tracking.report._studies import Study, short_value
from rl_tracking.report._trials import Trial

MOST_CURVES = 8
MOST_PANELS = 12
_MOST_CHOICES = 12


def _draw_bands(axes: Any, bands: Sequence[Band]) -> list[Any]:
    lines, shading = [], []
    for band, colour in zip(bands, COLOURS, strict=False):
        steps, mean, low, high = map(thinned, band[:4])
        marker = "o" if len(steps) <= 12 else None
        lines += axes.plot(steps, mean, color=colour, linewidth=1.7, marker=marker, markersize=3.5)
        shading.append((steps, low, high, colour))
    bottom, top = axes.get_ylim()
    for steps, low, high, colour in shading:
        if len(steps) == 1:
            axes.vlines(steps, low, high, color=colour, alpha=0.4)
        elif np.isfinite(low).any():
            axes.fill_between(steps, low, high, color=colour, alpha=0.13, linewidth=0)
    # The interval of two seeds is so wide that it would flatten the curves.
    room, (lowest, highest) = 0.3 * (top - bottom), axes.get_ylim()
    axes.set_ylim(max(lowest, bottom - room), min(highest, top + room))
    return lines


def score_curves(study: Study, heading: str | None = None) -> Figure:
    """The best configurations in colour, and the rest in grey."""
    picture, (axes,) = panels(1, height=4.2)
    best, rest = study.ranked[:MOST_CURVES], study.ranked[MOST_CURVES:]
    paths = [thinned(np.column_stack(each.curve[:2]), 100) for each in rest]
    others = LineCollection(paths, colors=GREY, linewidths=0.6, alpha=0.6, zorder=1)
    if rest:
        axes.add_collection(others)
    lines = _draw_bands(axes, [each.curve for each in best])
    labels = [
        f"{rank}. {each.label}" + (f" ({len(each.finals)} seeds)" if len(each.finals) > 1 else "")
        for rank, each in enumerate(best, 1)
    ]
    legend(axes, lines + [others] * bool(rest), labels + [f"{len(rest)} more"] * bool(rest))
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
        if list(bands) != [""]:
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


def score_against_params(study: Study) -> Figure:
    """A dot for each seed of each configuration."""
    names = study.varied[:MOST_PANELS]
    picture, every = panels(len(names))
    dots = [(rank, each, y) for rank, each in enumerate(study.ranked) for y in each.finals][::-1]
    colours = [COLOURS[rank] if rank < MOST_CURVES else GREY for rank, _, _ in dots]
    for axes, name in zip(every, names, strict=True):
        texts = [each.settings[name] for _, each, _ in dots]
        if (places := _numbers(texts)) is None:
            choices = sorted(set(texts))
            places = [choices.index(text) for text in texts]
            ticks = list(range(len(choices)))[:: math.ceil(len(choices) / _MOST_CHOICES)]
            labels = [literal(short_value(choices[tick]), 18) for tick in ticks]
            slant = {"rotation": 30, "ha": "right"} if len("".join(labels)) > 30 else {}
            axes.set_xticks(ticks, labels, **slant)
            axes.set_xlim(-0.5, len(choices) - 0.5)
        else:
            if min(places) > 0 and max(places) / min(places) > 20:
                axes.set_xscale("log")
                axes.xaxis.set_minor_formatter(NullFormatter())
            else:
                axes.locator_params(axis="x", nbins=4)
            if len(values := sorted(set(places))) <= 4:
                axes.margins(x=0.2)
                axes.set_xticks(values, [f"{value:.5g}" for value in values])
            else:  # Plain labels: the default ones are formulas, which are slow to draw.
                axes.xaxis.set_major_formatter("{x:.5g}")
        axes.scatter(places, [y for _, _, y in dots], c=colours, s=26, alpha=0.85, linewidths=0)
        axes.set_xlabel(literal(name, 36), fontsize=10)
        if axes.get_subplotspec().is_first_col():
            axes.set_ylabel("final score", fontsize=9)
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
            legend(axes, areas[::-1], each.labels[::-1], limit=12)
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
        phase = "Evaluation" if each.name.startswith("evaluation/") else "Training"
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
