"""Reading result.json and progress.csv, as kills, editors and spreadsheets leave them.

Another encoding, delimiter or number format, empty rows or columns, title rows and a repeated
header change no result. Text among numbers is left out with a warning. What has more than one
reading is an error, such as a doubled column, or a `1.234` that may be thousands.
"""

import ast
import csv
import itertools
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import chardet

from rl_tracking.errors import FormatError
from rl_tracking.utils.notices import Notices

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
_SAMPLE_BYTES = 2**20
_DECODER = json.JSONDecoder()
_TRUTH = {
    **dict.fromkeys(("true", "wahr", "vrai", "verdadero", "vero", "waar"), True),
    **dict.fromkeys(("false", "falsch", "faux", "falso", "onwaar"), False),
}
_MISSING = {"", "none", "null", "na", "n/a", "#n/a", "-", "\u2013", "\u2014"}
_NOT_FINITE = re.compile(r"[+-]?(?:nan|inf|infinity)")
_TIDY = str.maketrans({"\u2212": "-", "'": " ", "\u2019": " "})  # Swiss thousands marks too
_ACCOUNTANTS_MINUS = re.compile(r"^(?:\(([\d., ]*\d)\)|([\d., ]*\d)-)$")
_WITH_UNIT = re.compile(r"[^\w\s]?-?\d[\d.,]*(?:e[+-]?\d+)? ?[^\d\s]{0,8}|[A-Z]{3} -?\d[\d.,]*")
_ITERATION = "training_iteration"
_TEXT_COLUMNS = {"checkpoint_dir_name", "date", "experiment_id", "experiment_tag", "hostname"}
_TEXT_COLUMNS |= {"node_ip", "trial_id"}
_HISTOGRAMS = "rl_tracking/action_histograms/"
_MOST_TITLE_LINES = 50
_SAMPLE_ROWS = 200
_LONGEST_CELL = 2**31 - 1  # The old API stack puts whole lists of episodes in a cell.


def open_text(path: Path) -> TextIO:
    """Open a file in its own encoding. Lines keep their endings, which the csv module needs."""
    with path.open("rb") as file:  # A crash leaves zeros, and DOS an end mark. Neither is text.
        sample = file.read(_SAMPLE_BYTES).replace(b"\0\0", b"").rstrip(b"\x1a")
    found = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)
    return path.open(encoding=found["encoding"], errors="replace", newline="")


def read_json(path: Path, notices: Notices) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each result, with its line number."""
    first_key = None
    with open_text(path) as lines:
        for number, line in enumerate(lines, 1):
            # A crash can leave zeros where the file system had not written yet.
            text = line.strip(" \t\r\n\0\ufeff\x1a")
            if not text:
                continue
            try:
                result = json.loads(text)
            except (ValueError, RecursionError) as error:
                is_torn = text.startswith("{") and not line.endswith(("\n", "\r"))
                result = None if is_torn else _after_torn_result(text, first_key)
                if result is None and not is_torn:
                    raise _damaged(path, number, getattr(error, "msg", str(error))) from None
                notices.warn(f"{path}, line {number}: a result was cut off, and is left out.")
                if is_torn:
                    continue
            if not isinstance(result, dict):
                raise _damaged(path, number, f"it holds a {type(result).__name__}")
            if isinstance(result.get("training_iteration"), str):
                raise _damaged(path, number, "its numbers are in quotes")
            first_key = first_key or next(iter(result), None)
            yield number, result


def _after_torn_result(text: str, first_key: str | None) -> Any:
    """The result that a restored trial appended to the half line that a kill left."""
    opening = "{" + json.dumps(first_key)
    start = text.find(opening, 1)
    while first_key and start != -1:
        try:
            result, end = _DECODER.raw_decode(text, start)
            if end == len(text) and "training_iteration" in result:
                return result
        except ValueError:
            pass
        start = text.find(opening, start + 1)
    return None


def _damaged(path: Path, number: int, cause: str) -> FormatError:
    has_csv = path.with_name("progress.csv").is_file()
    return FormatError(
        f"{path}, line {number}, is not a result ({cause}). Tune writes one JSON object on each "
        "line. Repair or delete such lines"
        + (", or move the file away to have progress.csv read instead." if has_csv else ".")
    )


def _tidy(cell: str) -> str:
    text = cell.strip()
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text)
    # Python puts a space after the comma in a tuple, and no number has one there.
    return text if ", " in text else _ACCOUNTANTS_MINUS.sub(r"-\1\2", text.translate(_TIDY))


def _has_unit(cell: str) -> bool:
    return bool(_WITH_UNIT.fullmatch(_tidy(cell)))


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    whole = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{group} ]\d{{3}})+)"
    return re.compile(rf"[+-]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][+-]?\d+)?%?")


_GROUP_MARK = {".": ",", ",": "."}
_NUMBERS = {decimal: _pattern(decimal, group) for decimal, group in _GROUP_MARK.items()}


class _AmbiguousError(ValueError):
    """A number such as `1.234`, in a file that does not tell which mark is the decimal."""


def _readings(text: str) -> list[str]:
    """The decimal marks with which the text is a number."""
    return [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(text)]


def _proven_mark(cells: Iterable[str], *, is_comma_separated: bool) -> str | None:
    """The one mark that these cells show to be in use, if there is one."""
    readings = [(text, _readings(text)) for text in map(_tidy, cells)]
    proven = {marks[0] for _, marks in readings if len(marks) == 1}
    if is_comma_separated and not any(marks and "," in text for text, marks in readings):
        proven.add(".")  # As Tune writes it
    return proven.pop() if len(proven) == 1 else None


def _cell_value(cell: str, decimal: str | None) -> Any:
    """A number, truth value or list; None for an empty cell; else the text."""
    text = _tidy(cell)
    marks = _readings(text)
    if marks:
        if len(marks) == 2 and decimal is None and ("." in text or "," in text):
            raise _AmbiguousError(cell)
        mark = decimal if decimal in marks else marks[0]
        plain = text.replace(_GROUP_MARK[mark], "").replace(" ", "").replace(",", ".")
        return float(plain[:-1]) / 100 if plain.endswith("%") else float(plain)
    word = text.lower()
    if word in _MISSING:
        return None
    if _NOT_FINITE.fullmatch(word):
        return float(word)
    if text.startswith(("[", "(")):
        return _listed(cell.strip())
    return _TRUTH.get(word, cell)


def _listed(text: str) -> Any:
    """Python's repr of a list or tuple, or numpy's of an array."""
    text = re.sub(r"np\.\w+\(([^()]*)\)", r"\1", text)
    numbers = re.sub(r"\binf\b", "Infinity", re.sub(r"\bnan\b", "NaN", text))
    with suppress(ValueError, RecursionError):
        return json.loads(numbers)
    with suppress(ValueError):
        return [float(item) for item in text.strip("[]").split()]
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(text)
    return text


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def _header(path: Path, lines: Iterator[str]) -> _Header | None:
    """The header of a CSV file. None if the file is empty."""
    is_empty = True
    for number, line in enumerate(itertools.islice(lines, _MOST_TITLE_LINES), 1):
        is_empty = is_empty and not line.strip()
        for delimiter in ",;\t|":
            cells = next(csv.reader([line.replace("\0", "")], delimiter=delimiter), [])
            names = [cell.strip() for cell in cells]
            if _ITERATION in names and len(names) > 1:
                return _Header(number, delimiter, names)
    if is_empty:
        return None
    raise FormatError(
        f"{path} has no header with a column {_ITERATION!r}. Give the columns Tune's names again, "
        "or move the file away if it is not Tune's."
    )


def _rows(path: Path, warn: Callable[[str], None]) -> Iterator[tuple[int, dict[str, str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    with open_text(path) as file:
        header = _header(path, file)
        if header is None:
            return
        above, delimiter, names = header
        named = [name for name in names if name]
        twice = [name for place, name in enumerate(named) if name in named[:place]]
        if twice:
            raise FormatError(f"{path} has the column {twice[0]!r} twice. Delete one of them.")
        has_its_end = True  # Of the line that was read last

        def lines() -> Iterator[str]:
            nonlocal has_its_end
            for line in file:
                has_its_end = line.endswith(("\n", "\r"))
                yield line.replace("\0", "").replace("\x1a", "")

        reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True)
        for cells in reader:
            number = above + reader.line_num
            row = {name: cell for name, cell in zip(names, cells, strict=False) if name}
            if not "".join(cells).strip() or row.get(_ITERATION, "").strip() == _ITERATION:
                continue
            if len(cells) < len(names) and not has_its_end:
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
    return _proven_mark(cells, is_comma_separated=header is not None and header.delimiter == ",")


def _place(result: dict[str, Any], name: str, value: Any) -> None:
    """Nest a value again by its column's name, so that stale evaluations can be told apart."""
    *parents, leaf = name.split("/")
    if name.startswith(_HISTOGRAMS):  # A series has slashes in its name.
        parents = [*parents[:2], "/".join(parents[2:])]
    branch = result
    if all([*parents, leaf]):
        for parent in parents:
            branch = branch.setdefault(parent, {})
            if not isinstance(branch, dict):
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
            if name in _TEXT_COLUMNS:
                if cell.strip():
                    result[name] = cell.strip()
                continue
            try:
                value = _cell_value(cell, decimal)
            except _AmbiguousError:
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
        iteration = result.get(_ITERATION)
        if not (isinstance(iteration, float) and iteration.is_integer()):
            raise _misaligned(path, number, f"has {row[_ITERATION][:40]!r} as its {_ITERATION}")
        trial_id = trial_id or result.get("trial_id")
        if result.get("trial_id", trial_id) != trial_id:
            raise _misaligned(path, number, f"has {row['trial_id'][:40]!r} as its trial_id")
        yield number, result
    for name, (number, cell) in texts.items():
        if name in numeric or _has_unit(cell):
            notices.warn(
                f"{path}, line {number}: {cell[:40]!r} in the column {name!r} is no number. Such "
                "cells are left out. To have them, correct them and import into another experiment."
            )
