"""Options and output that the commands share."""

import json
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import printable, printable_line

if TYPE_CHECKING:
    import pandas as pd
    from rich.console import Console

Decorator = Callable[[Any], Any]
FILE = click.Path(dir_okay=False, path_type=Path)
_WIDTH = 100


def option_group(*options: Decorator) -> Decorator:
    """One decorator for several options, which `--help` lists in this order."""

    def add_all(command: Any) -> Any:
        for add in reversed(options):
            command = add(command)
        return command

    return add_all


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
mode_option = partial(
    click.option, "--mode", type=click.Choice(["max", "min"]), help="Whether high or low is best."
)
secret_option = click.option(
    "--secret",
    "secrets",
    metavar="KEY",
    multiple=True,
    callback=lambda context, parameter, keys: keys or None,
    help="One more config key whose value must stay out of MLflow. Repeatable.",
)
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    default=60,
    show_default=True,
    metavar="SECONDS",
    help="Give up when the server has failed for this long.",
)
store_options = option_group(
    click.option(
        "--tracking-uri",
        metavar="URI",
        help="The MLflow store. [default: MLFLOW_TRACKING_URI, else mlflow.db in this folder]",
    ),
    click.option(
        "--registry-uri", metavar="URI", help="The model registry, if it is another store."
    ),
)


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the user gave, so that Python's defaults hold for the rest."""
    return {name: value for name, value in options.items() if value is not None}


def echo(text: str, *, err: bool = False) -> None:
    """Print a command's result. The names and errors that it quotes may hold anything."""
    click.echo(printable(masked(text)), err=err)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else printable(str(value))


def _console(*, narrow: bool) -> "Console":
    from rich.console import Console

    console = Console()
    width = console.width if console.is_terminal else 10_000  # A pipe gets whole lines.
    return Console(width=min(width, _WIDTH) if narrow else width)


def print_note(text: str) -> None:
    """Print a sentence that goes with a narrow table."""
    from rich.text import Text

    _console(narrow=True).print(Text(printable_line(masked(text))))


def print_table(
    frame: "pd.DataFrame", as_json: bool, *, narrow: bool = False, numbers: Collection[str] = ()
) -> None:
    """A `narrow` table wraps its text to fit 100 columns. Its `numbers` stay whole."""
    from rich.table import Table
    from rich.text import Text

    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    if as_json:
        click.echo(json.dumps(rows, indent=2, default=str))
        return
    table = Table(box=None, header_style="bold", pad_edge=False)
    for column in frame.columns:
        side: Any = "right" if column in numbers or frame[column].dtype.kind in "iuf" else "left"
        heading = Text(printable(str(column)))
        table.add_column(heading, justify=side, overflow="fold", no_wrap=column in numbers)
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row.values()))
    _console(narrow=narrow).print(table)
