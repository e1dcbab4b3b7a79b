from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rl_tracking.cli._common import printable, store_options, timeout_option
from rl_tracking.errors import ArgumentError, FormatError, NotFoundError
from rl_tracking.results._secrets import masked

if TYPE_CHECKING:
    from rl_tracking.delivery._destination import Destination
    from rl_tracking.delivery._journal import Journal


def _send(journal: "Journal", destination: "Destination", timeout: float) -> bool:
    """Send one journal with a progress bar, and say how it went. True if nothing is amiss."""
    from rl_tracking._progress import progress_bar
    from rl_tracking.delivery._drain import drain
    from rl_tracking.report import illustrate

    total = journal.events_left()
    with progress_bar("Sending", total) as advance:
        outcome = drain(
            journal,
            patience=timeout,
            destination=destination,
            illustrate=illustrate,
            progress=advance,
        )
    if outcome.in_use:
        message = "its sweep is running, and sends it by itself."
    elif not outcome.delivered:
        message = f"{journal.events_left()} events are left, and are kept in {journal.folder}."
    else:
        set_aside = f", but for {outcome.rejected} that it rejected" if outcome.rejected else ""
        message = f"{total} events are in {destination}{set_aside}."
    click.echo(printable(f"{journal.folder.name}: {message}"))
    return outcome.in_use or (outcome.delivered and not outcome.rejected)


@click.command()
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@click.option("--experiment", metavar="NAME", help="Send to this experiment instead.")
@timeout_option
@store_options
def command(
    folder: Path | None,
    experiment: str | None,
    timeout: float,
    tracking_uri: str | None,
    registry_uri: str | None,
) -> None:
    """Send what offline or interrupted sweeps left in their journals.

    DIR is a journal or a folder of them, by default the default journal_dir. Each goes to the
    store that its sweep named, unless --tracking-uri names another.
    """
    from rl_tracking.delivery._journal import default_root, find_journals

    if folder and not folder.is_dir() and not folder.parent.is_dir():
        raise NotFoundError(f"There is no folder {folder}. Name the sweep's journal_dir.")
    folder = folder or default_root()
    journals = find_journals(folder)
    if not journals:
        click.echo(printable(f"Nothing to send: there is no journal in {folder}."))
    all_well = True
    for journal in journals:
        try:
            destination = journal.destination()
            is_elsewhere = tracking_uri and masked(tracking_uri) != destination.tracking_uri
            if is_elsewhere and destination.experiment_id and not experiment:
                raise ArgumentError(
                    f"{journal.folder} names its experiment by an id, which means another one in "
                    "another store. Add --experiment NAME."
                )
        except FileNotFoundError:  # Another sync has just finished it.
            continue
        except (ArgumentError, FormatError) as error:
            click.echo(printable(f"Error: {error}"), err=True)
            all_well = False
            continue
        if tracking_uri:
            here = str(Path.cwd())
            destination = replace(destination, tracking_uri=tracking_uri, folder=here)
        if registry_uri:
            destination = replace(destination, registry_uri=registry_uri)
        if experiment:
            destination = replace(destination, experiment_name=experiment, experiment_id=None)
        all_well &= _send(journal, destination, timeout)
    if not all_well:
        raise SystemExit(1)
