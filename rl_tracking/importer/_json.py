"""Reading result.json, which has one result on each line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rl_tracking.errors import FormatError
from rl_tracking.importer._text import open_text
from rl_tracking.utils.notices import Notices

_DECODER = json.JSONDecoder()


def read_json(path: Path, notices: Notices) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each result, with its line number."""
    first_key = None
    with open_text(path) as lines:
        for number, line in enumerate(lines, 1):
            # A crash can leave zeros where the file system had not written yet.
            if not (text := line.strip(" \t\r\n\0\ufeff\x1a")):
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
