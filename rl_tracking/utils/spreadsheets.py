"""Tables as files: CSV that is safe to open, and JSON."""

import json
import os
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


def json_text(data: Any) -> str:
    """JSON that any program can read, so with null for NaN."""
    plain = json.loads(json.dumps(data), parse_constant=lambda _: None)
    return json.dumps(plain, indent=2) + "\n"


def written(text: str, path: str | os.PathLike[str] | None) -> str:
    """The text, which also goes to `path` if there is one."""
    if path is not None:
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8", errors="backslashreplace")
    return text
