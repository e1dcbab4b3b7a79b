"""A measurement's scenarios, limits and baselines, as Markdown and as a picture."""

import math
import tempfile
from pathlib import Path
from typing import Any

from rl_tracking.registry._versions import Version
from rl_tracking.scores import Measurement, Point, contest_of
from rl_tracking.store import Client, Feature, StoreError, upload_files
from rl_tracking.utils.drawing import COLOURS, literal, panels, rendered
from rl_tracking.utils.text import digest, markdown_table, markdown_text

_MOST_PANELS = 3
_OWN, _BEYOND, _BASELINE, _OTHER = *COLOURS[:3], "#7B848C"


def fitness_markdown(played: Measurement, longest: int) -> str:
    """Its sentences and its table, with as many scenarios as `longest` characters allow."""
    assert played.fitness
    header, rows = played.fitness_table()
    said = markdown_text(" ".join(played.fitness.sentences()))[: longest // 2]
    head, *scenarios, last = (list(map(markdown_text, row)) for row in (header, *rows))
    for count in reversed(range(len(scenarios) + 1)):
        table = markdown_table(head, [*scenarios[:count], last])
        more = "`list_models` has all scenarios, in `measurements`." * (count < len(scenarios))
        text = "\n\n".join(filter(None, [said, table, more]))
        if len(text) <= longest:
            return text
    return said


def limit_picture(played: Measurement, at: int, axes: Any, label: str) -> None:
    """Draw the score against a limited metric, for one player and the others that it met."""
    fitness = played.fitness
    assert fitness
    own = fitness.tightest[at]
    limit = own.limit
    others = [each for each in fitness.others if math.isfinite(each.limited[at])]
    for point in others:
        _draw(axes, point, at)
    ends = (
        ((own.mean, own.at_worst), 2 * [played.value]),
        (2 * [own.mean], (played.mean.ci_low, played.mean.ci_high)),
    )
    for across, up in ends:
        axes.plot(across, up, color=_OWN, linewidth=1)
    axes.plot(own.mean, played.value, "o", color=_OWN, markersize=8)
    _name(axes, label, own.mean, played.value, _OWN, is_above=True)
    axes.axvline(limit.bound, color=_BEYOND, linewidth=1, linestyle="--")
    axes.margins(0.15)
    left, right = axes.get_xlim()
    axes.axvspan(limit.bound, right if limit.is_upper else left, color=_BEYOND, alpha=0.07, lw=0)
    axes.set_xlim(left, right)
    where = ", in the worst scenario" if fitness.scenarios else ""
    axes.set_xlabel(literal(f"{limit.metric}{where}"), fontsize=9)
    axes.set_ylabel(literal(played.objective.metric, 30), fontsize=9)


def _draw(axes: Any, point: Point, at: int) -> None:
    colour = _BASELINE if point.name else _OTHER
    axes.plot(point.limited[at], point.score, "s" if point.name else "o", color=colour, ms=5)
    if point.name:
        _name(axes, point.name, point.limited[at], point.score, colour)


def _name(axes: Any, text: str, x: float, y: float, colour: str, *, is_above: bool = False) -> None:
    place: dict[str, Any] = {"xytext": (6, 9 if is_above else -12), "textcoords": "offset points"}
    place["bbox"] = {"color": "white", "alpha": 0.7, "pad": 0}
    axes.annotate(literal(text, 20), (x, y), **place, color=colour, fontsize=9)


def picture_markdown(client: Client, version: Version, played: Measurement) -> str:
    """Markdown that shows the picture, once it is on the version's run. Empty if it cannot be."""
    has_room = client.supports(Feature.OWN_UI) and client.supports(Feature.FOLDERS)
    if not (played.fitness and played.fitness.limits and version.run_id and has_room):
        return ""
    path = f"limits/{digest(f'{version.uri} {contest_of(played).id}', 12)}.png"
    image = f"![Score against limits](get-artifact?path={path}&run_uuid={version.run_id})"
    if image not in version.description:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, path).parent.mkdir()
            Path(folder, path).write_bytes(_png(played, f"version {version.number}"))
            try:
                upload_files(client, version.run_id, Path(folder))
            except (StoreError, OSError):  # The table has the facts, and a run may be gone.
                return ""
    return image


def _png(played: Measurement, label: str) -> bytes:
    assert played.fitness
    limits = [each.limit for each in played.fitness.tightest[:_MOST_PANELS]]
    picture, every = panels(len(limits))
    picture.set_figwidth(2.5 + 2.7 * len(limits))
    picture.set_layout_engine("constrained", h_pad=0.15)  # MLflow puts it right below the table.
    for at, (limit, axes) in enumerate(zip(limits, every, strict=True)):
        axes.set_title(literal(str(limit)), loc="left", fontsize=10)
        limit_picture(played, at, axes, label)
    return rendered(picture, "png")
