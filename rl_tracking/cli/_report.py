"""rl-tracking report"""

from pathlib import Path

import click

from rl_tracking.cli._common import FILE, mode_option, store_options
from rl_tracking.errors import NotFoundError
from rl_tracking.utils.text import printable


@click.command()
@click.argument("experiment")
@click.option(
    "--output", "-o", type=FILE, default="report.html", show_default=True, help="The page to write."
)
@click.option("--sweep", metavar="NAME", help="Only this sweep, by its run's name or id.")
@click.option("--metric", metavar="KEY", help="Draw and rank by this metric instead of the score.")
@mode_option(help="Whether high or low is best. [default: as in training; max with --metric]")
@store_options
def command(
    experiment: str,
    output: Path,
    sweep: str | None,
    metric: str | None,
    mode: str | None,
    tracking_uri: str | None,
    registry_uri: str | None,
) -> None:
    """Write an experiment's curves and rankings as one HTML page."""
    from rl_tracking.report import render_page
    from rl_tracking.store import connect

    if not output.parent.is_dir():
        raise NotFoundError(f"There is no folder {output.parent}. Create it, or change --output.")
    client = connect(tracking_uri, registry_uri)
    page = render_page(client, experiment, sweep=sweep, metric=metric, mode=mode)
    output.write_text(page, "utf-8", "backslashreplace")
    click.echo(printable(f"Wrote {output}"))
