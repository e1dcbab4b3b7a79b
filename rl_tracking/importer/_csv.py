"""Reading progress.csv, also after a spreadsheet saved it."""

import csv
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rl_tracking.errors import FormatError
from rl_tracking.importer._cells import AmbiguousError, cell_value, decimal_mark, has_unit
from rl_tracking.importer._text import open_text
from rl_tracking.utils.notices import Notices

_ITERATION = "training_iteration"
_TEXT_COLUMNS = {"checkpoint_dir_name", "date", "experiment_id", "experiment_tag", "hostname"}
_TEXT_COLUMNS |= {"node_ip", "trial_id"}
_HISTOGRAMS = "rl_tracking/action_histograms/"
_MOST_TITLE_LINES = 50
_SAMPLE_ROWS = 200
_LONGEST_CELL = 2**31 - 1  # The old API stack puts whole lists of episodes in a cell.


def _header(path: Path, lines: Iterator[str]) -> tuple[int, str, list[str]] | None:
    """The header's line number, its delimiter and its names. None if the file is empty."""
    is_empty = True
    for number, line in enumerate(itertools.islice(lines, _MOST_TITLE_LINES), 1):
        is_empty = is_empty and not line.strip()
        for delimiter in ",;\t|":
            cells = next(csv.reader([line.replace("\0", "")], delimiter=delimiter), [])
            names = [cell.strip() for cell in cells]
            if _ITERATION in names and len(names) > 1:
                return number, delimiter, names
    if is_empty:
        return None
    raise FormatError(
        f"{path} has no header with a column {_ITERATION!r}. Give the columns Tune's names again, "
        "or move the file away if it is not Tune's."
    )


def _rows(path: Path, warn: Callable[[str], None]) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    with open_text(path) as file:
        if (header := _header(path, file)) is None:
            return
        above, delimiter, names = header
        named = [name for name in names if name]
        if twice := [name for place, name in enumerate(named) if name in named[:place]]:
            raise FormatError(f"{path} has the column {twice[0]!r} twice. Delete one of them.")
        line = ""
        # Each line is kept in `line`, to tell whether the last one has its end.
        lines = ((line := each).replace("\0", "").replace("\x1a", "") for each in file)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            number = above + reader.line_num
            row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            if not "".join(cells).strip() or row.get(_ITERATION, "").strip() == _ITERATION:
                continue
            if len(cells) < len(names) and not line.endswith(("\n", "\r")):
                warn(f"{path}, line {number}: a result was cut off, and is left out.")
            elif "".join(cells[len(names) :]).strip() or _ITERATION not in row:
                raise _misaligned(path, number, f"has {len(cells)} cells for {len(names)} columns")
            else:
                yield number, row


def _misaligned(path: Path, number: int, symptom: str) -> FormatError:
    return FormatError(
        f"{path}, line {number}, {symptom}. Either the line is no result, or the trial was "
        "restored and Tune went on with other columns. Delete such lines, or put the trial's "
        "result.json beside the file."
    )


def count_rows(path: Path) -> int:
    """How many results the file has, as far as it can be read."""
    count = 0
    with suppress(FormatError, OSError):
        for _ in _rows(path, lambda message: None):
            count += 1
    return count


def _decimal_mark(path: Path, notices: Notices) -> str | None:
    rows = (row for _, row in itertools.islice(_rows(path, notices.warn), _SAMPLE_ROWS))
    cells = [cell for row in rows for name, cell in row.items() if name not in _TEXT_COLUMNS]
    with open_text(path) as file:
        header = _header(path, file)
    return decimal_mark(cells, is_comma_separated=header is not None and header[1] == ",")


def _place(result: dict[str, Any], name: str, value: Any) -> None:
    """Nest a value again by its column's name, so that stale evaluations can be told apart."""
    *parents, leaf = name.split("/")
    if name.startswith(_HISTOGRAMS):  # A series has slashes in its name.
        parents = [*parents[:2], "/".join(parents[2:])]
    branch = result
    if all([*parents, leaf]):
        for parent in parents:
            if not isinstance(branch := branch.setdefault(parent, {}), dict):
                break
        else:
            if leaf not in branch:
                branch[leaf] = value
                return
    result.setdefault(name, value)


def read_csv(path: Path, notices: Notices) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each result, with its line number."""
    decimal = _decimal_mark(path, notices)
    numeric: set[str] = set()
    texts: dict[str, tuple[int, str]] = {}
    trial_id = None
    for number, row in _rows(path, notices.warn):
        result: dict[str, Any] = {}
        for name, cell in row.items():
            try:
                value = (
                    (cell.strip() or None) if name in _TEXT_COLUMNS else cell_value(cell, decimal)
                )
            except AmbiguousError:
                raise FormatError(
                    f"{path}, line {number}: {cell!r} in the column {name!r} may have a decimal "
                    "mark or a thousands separator, and the other numbers do not tell. Save the "
                    "file with commas between cells, decimal points and no thousands separators."
                ) from None
            if isinstance(value, float):
                numeric.add(name)
            elif isinstance(value, str):
                texts.setdefault(name, (number, cell))
            if value is not None:
                _place(result, name, value)
        if not (isinstance(iteration := result.get(_ITERATION), float) and iteration.is_integer()):
            raise _misaligned(path, number, f"has {row[_ITERATION][:40]!r} as its {_ITERATION}")
        if result.get("trial_id", trial_id) != (trial_id := trial_id or result.get("trial_id")):
            raise _misaligned(path, number, f"has {row['trial_id'][:40]!r} as its trial_id")
        yield number, result
    for name, (number, cell) in texts.items():
        if name not in _TEXT_COLUMNS and (name in numeric or has_unit(cell)):
            notices.warn(
                f"{path}, line {number}: {cell[:40]!r} in the column {name!r} is no number. Such "
                "cells are left out. To have them, correct them and import into another experiment."
            )
