"""Tables as CSV that is safe to open."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def spreadsheet_text(table: "pd.DataFrame") -> str:
    """CSV in which a spreadsheet finds no formula."""

    def defused(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_STARTS)
        return f"'{cell}" if is_formula else cell

    safe = table.apply(lambda column: column.map(defused)).rename(columns=defused)
    return str(safe.to_csv(index=False, lineterminator="\n"))
