"""The one result table, behind a leaderboard and ratings: its files, look and publishing."""

import html
import io
import os
import shutil
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rl_tracking.errors import CheckpointError
from rl_tracking.evaluation._evaluator import Evaluator
from rl_tracking.evaluation.tables._publishing import Measured, publish, store_for
from rl_tracking.store import connect
from rl_tracking.utils.spreadsheets import json_text, spreadsheet_text, written
from rl_tracking.utils.text import printable_line

if TYPE_CHECKING:
    import pandas as pd

ROWS_SHOWN = 20
UNPAIRED = "The env refuses our seeds or has luck of its own, so the episodes are unpaired."
_NARROWEST_COLUMN = 12

Layout = tuple[list[str], list[list[str]], list[str]]  # The header, the cells and the notes


class _Row(Protocol):
    @property
    def checkpoint(self) -> str: ...

    @property
    def error(self) -> str | None: ...


AnyRow = TypeVar("AnyRow", bound=_Row)


class ResultTable(ABC, Generic[AnyRow]):
    """A row for each checkpoint: the best first, and those that failed last."""

    _done: str  # What was done to the checkpoints, such as "rated"
    _kind: str  # Of its run in MLflow

    def __init__(
        self, evaluator: Evaluator, rows: Sequence[AnyRow], settings: Mapping[str, Any]
    ) -> None:
        self._rows, self._settings = list(rows), settings
        self._candidates = evaluator.candidates
        self._uris = evaluator.options.tracking_uri, evaluator.options.registry_uri

    @property
    def best(self) -> AnyRow:
        """The first row. Pass its `checkpoint` to `load_model` to load it."""
        self._require_a_result()
        return self._rows[0]

    def _require_a_result(self) -> None:
        error = self._rows[0].error
        if error:
            raise CheckpointError(f"No checkpoint could be {self._done}. The first said: {error}")

    @property
    def settings(self) -> dict[str, Any]:
        """How the episodes were played, with secrets masked."""
        return dict(self._settings)

    def to_pandas(self) -> "pd.DataFrame":
        """One row for each checkpoint."""
        import pandas as pd

        return pd.DataFrame(self._records())

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return the table as CSV, and write it to `path` if one is given."""
        return written(spreadsheet_text(self.to_pandas()), path)

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """Return the rows as a JSON list, and write it to `path` if one is given."""
        return written(json_text(self._records()), path)

    def publish(
        self,
        experiment_name: str | None = None,
        *,
        run_name: str | None = None,
        tracking_uri: str | None = None,
        registry_uri: str | None = None,
    ) -> str:
        """Store the table and every episode in a new MLflow run, and return the run's id.

        Registered versions get `eval_*` tags; their `score` from training stays as it is. If they
        played their own task and objective, the result ranks them from now on. Nothing is deleted.
        """
        files: dict[str, str | bytes] = {**self.files(), **self._pictures()}
        measured = [each for row in self._rows if not row.error and (each := self._measured(row))]
        client = connect(*store_for(self._uris, tracking_uri, registry_uri), create=True)
        names = experiment_name, run_name
        return publish(
            client, self._kind, measured, self._candidates, self._settings, files, *names
        )

    def __iter__(self) -> Iterator[AnyRow]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return as_text(self._layout())

    def _repr_html_(self) -> str:
        return _as_html(self._layout())

    @abstractmethod
    def files(self) -> dict[str, str]:
        """The tables as the text of files, by name."""

    def _pictures(self) -> dict[str, bytes]:
        return {}

    @abstractmethod
    def _measured(self, row: AnyRow) -> Measured | None: ...

    @abstractmethod
    def _records(self) -> list[dict[str, Any]]: ...

    @abstractmethod
    def _layout(self) -> Layout: ...


def as_text(layout: Layout) -> str:
    header, cells, notes = layout
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for name in header:
        is_label = name in ("checkpoint", "Scenario")
        table.add_column(Text(name), justify="left" if is_label else "right", overflow="fold")
    for line in cells:
        table.add_row(*map(Text, line))
    width = max(shutil.get_terminal_size((120, 0)).columns, _NARROWEST_COLUMN * len(header))
    buffer = io.StringIO()
    if cells:
        Console(file=buffer, width=width, color_system=None, force_jupyter=False).print(table)
    return "\n".join([*map(str.rstrip, buffer.getvalue().splitlines()), *notes])


def _as_html(layout: Layout) -> str:
    def line(tag: str, texts: Sequence[str]) -> str:
        return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

    header, cells, notes = layout
    body = "".join(f"<tr>{line('td', row)}</tr>" for row in cells)
    head = f"<thead><tr>{line('th', header)}</tr></thead>"
    return f"<table>{head}<tbody>{body}</tbody></table>{line('p', notes)}"


def layout_of(
    rows: Sequence[_Row], header: list[str], cells: list[list[str]], notes: list[str]
) -> Layout:
    """A table of the leading rows' `cells`, with each one's name, and notes on the other rows."""
    played = [row for row in rows if not row.error]
    folder = shared_folder([row.checkpoint for row in rows])
    lines = [
        [str(place), row.checkpoint.removeprefix(folder), *own]
        for place, (row, own) in enumerate(zip(played, cells, strict=False), 1)
    ]
    if len(played) > len(lines):
        notes = [
            f"{len(played) - len(lines)} more rows are in to_pandas(), --csv and --json.",
            *notes,
        ]
    notes = [f"Checkpoints are in {folder}", *notes] if folder else list(notes)
    failed = defaultdict(list)
    for row in rows[len(played) :]:
        failed[row.error].append(row.checkpoint.removeprefix(folder))
    for error, (first, *rest) in list(failed.items())[:ROWS_SHOWN]:
        notes.append(f"Failed: {first}{f' and {len(rest)} more' if rest else ''}: {error}")
    return _printable(["#", "checkpoint", *header]), list(map(_printable, lines)), _printable(notes)


def _printable(texts: list[str]) -> list[str]:
    return [printable_line(text) for text in texts]


def shared_folder(labels: list[str]) -> str:
    """The longest folder that all labels begin with. Model URIs have none."""
    if any(label.startswith(("models:/", "runs:/")) for label in labels):
        return ""
    first = labels[0].partition("?")[0]
    ends = (index + 1 for index, char in enumerate(first) if index and char in ("/", os.sep))
    shared = (first[:end] for end in ends if all(label.startswith(first[:end]) for label in labels))
    return max(shared, key=len, default="")
