"""A trial's results: a first pass that checks them, and a second that streams them."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from rl_tracking.errors import FormatError
from rl_tracking.importer._formats import count_rows, read_csv, read_json
from rl_tracking.importer._search import ERROR_FILE, RESULT_FILES, LeftOut, Reason
from rl_tracking.results import (
    Flattener,
    as_number,
    env_steps,
    evaluated,
    is_rllib_result,
    read_score,
)
from rl_tracking.tracking import iteration_of
from rl_tracking.utils.notices import Notices

_YEAR_3000 = 3.25e10


class Mark(NamedTuple):
    """The few numbers by which a result is found again."""

    iteration: int | None
    timestamp: float | None
    env_steps: int | None
    time_total: float | None
    checkpoint: str | None  # Only a function trainable names its checkpoint.


@dataclass
class Results:
    """What a first pass over a trial's results found."""

    path: Path
    marks: list[Mark] = field(default_factory=list)
    trial_id: str | None = None
    config: Any = None  # Of the first result; progress.csv has none
    is_rllib: bool = False
    is_done: bool = False
    stamps_evaluations: bool = False
    # The key of the "training" and of the "evaluation" return, for those that were ever finite
    returns: dict[str, str] = field(default_factory=dict)
    metrics: set[str] = field(default_factory=set)  # Finite in the first or in the last result

    @property
    def is_csv(self) -> bool:
        return self.path.suffix == ".csv"

    @property
    def first_timestamp(self) -> float | None:
        return next((mark.timestamp for mark in self.marks if mark.timestamp), None)

    def read(self, notices: Notices) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each result, with its line number."""
        return (read_csv if self.is_csv else read_json)(self.path, notices)

    def stream(self, notices: Notices) -> Iterator[tuple[Mark, dict[str, Any], bool | None]]:
        """The results that were surveyed, even if the trial has gone on since.

        Each comes with whether its evaluation is fresh, or None if it says so itself.
        """
        previous = None
        for mark, (_, result) in zip(self.marks, self.read(notices), strict=False):
            is_fresh = None
            if not self.stamps_evaluations and isinstance(result.get("evaluation"), dict):
                # Older releases do not say which evaluations are fresh, but a stale one repeats.
                text = repr(result["evaluation"])
                is_fresh, previous = text != previous, text
            yield mark, result, is_fresh


def _timestamp(result: dict[str, Any]) -> float | None:
    seconds = as_number(result.get("timestamp"))
    if seconds and 0 < seconds < _YEAR_3000:
        return seconds
    with suppress(ValueError):  # It has no time zone. UTC reads the same on every machine.
        date = datetime.strptime(str(result.get("date")), "%Y-%m-%d_%H-%M-%S")
        return date.replace(tzinfo=timezone.utc).timestamp()
    return None


def is_restart(result: dict[str, Any]) -> bool:
    return result.get("iterations_since_restore") == 1


def _mark(result: dict[str, Any]) -> Mark:
    total, name = as_number(result.get("time_total_s")), result.get("checkpoint_dir_name")
    return Mark(
        iteration=iteration_of(result),
        timestamp=_timestamp(result),
        env_steps=env_steps(result),
        time_total=total if total is not None and math.isfinite(total) else None,
        checkpoint=name if isinstance(name, str) else None,
    )


def _finite_metrics(result: dict[str, Any]) -> set[str]:
    return {key for key, value in Flattener()(result).items() if math.isfinite(value)}


def _survey(path: Path, notices: Notices) -> Results:
    results, result = Results(path), dict[str, Any]()
    for number, result in results.read(notices):
        mark = _mark(result)
        if not results.marks:
            results.config = result.get("config")
            results.trial_id = str(result.get("trial_id") or "") or None
            results.metrics = _finite_metrics(result)
        else:
            _check_order(results, mark, result, f"{path}, line {number}", notices)
        results.marks.append(mark)
        results.is_rllib = results.is_rllib or is_rllib_result(result)
        results.stamps_evaluations = results.stamps_evaluations or evaluated(result)
        for source in {"training", "evaluation"} - results.returns.keys():
            if reading := read_score(result, None, source == "evaluation", is_fresh=True):
                results.returns[source] = reading.metric
    results.is_done = result.get("done") in (True, 1)
    results.metrics |= _finite_metrics(result)
    return results


def _check_order(
    results: Results, mark: Mark, result: dict[str, Any], where: str, notices: Notices
) -> None:
    before = results.marks[-1]
    went_back = (mark.iteration or 0) < (before.iteration or 0)
    is_earlier = (mark.timestamp or 0) < (before.timestamp or 0)
    if (
        went_back
        and (is_earlier or "iterations_since_restore" in result)
        and not is_restart(result)
    ):
        order = "timestamp, then by training_iteration" if mark.timestamp else "training_iteration"
        raise FormatError(
            f"{where}: iteration {mark.iteration} follows iteration {before.iteration}, and the "
            f"trial was not restored there. If the rows were sorted, sort them by {order}."
        )
    if is_restart(result) and results.is_rllib and results.is_csv:
        notices.warn(
            f"{where}: the trial was restored here. Tune then writes no new header, so later "
            "values may stand under the wrong names. result.json does not have this flaw.",
            f"restored {results.path}",
        )


def survey(folder: Path, notices: Notices) -> Results:
    """Check result.json, or progress.csv if that has no results. Raises for a damaged file."""
    for name in RESULT_FILES:
        if (folder / name).is_file():
            results = _survey(folder / name, notices)
            if results.marks:
                return results
    return Results(folder / RESULT_FILES[0])


def note_unread_results(results: Results, left_out: LeftOut) -> None:
    """Note the result files that are empty, or that hold more than the one that is read."""
    json_file, csv_file = (results.path.with_name(name) for name in RESULT_FILES)
    if not results.marks and not json_file.with_name(ERROR_FILE).exists():
        for file in filter(Path.is_file, (json_file, csv_file)):
            left_out.add(file, Reason.EMPTY_RESULTS)
    elif not results.is_csv and count_rows(csv_file) > len(results.marks):
        left_out.add(csv_file, Reason.LONGER_CSV)
