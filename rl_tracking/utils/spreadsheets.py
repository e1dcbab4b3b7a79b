"""Tables as files: CSV that is safe to open, and JSON."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def spreadsheet_text(table: "pd.DataFrame") -> str:
    """CSV in which a spreadsheet finds no formula."""

    def defused(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
        return f"'{cell}" if is_formula else cell

    safe = table.apply(
        lambda column: column if column.dtype.kind in "iufb" else column.map(defused)
    ).rename(columns=defused)
    return str(safe.to_csv(index=False, lineterminator="\n"))


def json_text(records: Iterable[Mapping[str, Any]]) -> str:
    def plain(value: Any) -> Any:
        return None if isinstance(value, float) and not math.isfinite(value) else value

    rows = [{name: plain(value) for name, value in record.items()} for record in records]
    return json.dumps(rows, indent=2) + "\n"


def written(text: str, path: str | os.PathLike[str] | None) -> str:
    """The text, which also goes to `path` if there is one."""
    if path is not None:
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8", errors="backslashreplace")
    return text
