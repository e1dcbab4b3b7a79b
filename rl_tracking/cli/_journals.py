"""The commands for what has not reached MLflow yet: status and sync."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rl_tracking.cli._common import echo, json_option, store_options, timeout_option
from rl_tracking.errors import ArgumentError, FormatError, NotFoundError
from rl_tracking.store import check_uri
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import printable_line

if TYPE_CHECKING:
    from rl_tracking.delivery import Destination, Journal, Outcome, Status

_FIRST_ANSWER_S = 8


def _checked_folder(folder: Path | None) -> Path:
    """DIR, or the default one. A missing DIR is a typo, unless it is a journal that was sent."""
    from rl_tracking.delivery import default_root

    if folder is None:
        return default_root()
    is_a_journal = re.fullmatch(r"[0-9a-f]{24}\S*", folder.name) and folder.parent.is_dir()
    if not folder.is_dir() and not is_a_journal:
        raise NotFoundError(
            f"There is no folder {folder}. Name the sweep's journal_dir, or leave it out for the "
            f"default one, {default_root()}."
        )
    return folder


@click.command("status")
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@json_option
def status_command(folder: Path | None, as_json: bool) -> None:
    """Show what has not reached MLflow yet, and why. This changes nothing.

    A sweep's data waits in a local journal until MLflow has it. DIR is a journal or a folder of
    them; give it if the sweep set journal_dir.
    """
    from rl_tracking.delivery import find_journals, status_of, successors_of

    folder, found = _checked_folder(folder), []
    for journal in find_journals(folder) or successors_of(folder):
        with suppress(FileNotFoundError):  # It has just been sent.
            found.append(status_of(journal))
    if as_json:
        click.echo(json.dumps([asdict(each) for each in found], indent=2))
        return
    if not found:
        click.echo(printable_line(f"Nothing waits: there is no journal in {folder}."))
    for place, status in enumerate(found):
        if place:
            click.echo()
        for line in _status_lines(status):
            click.echo(printable_line(line))


def _status_lines(status: "Status") -> Iterator[str]:
    from rich.filesize import decimal

    waiting = "event waits" if status.events == 1 else "events wait"
    yield (
        f"{status.sweep or status.experiment or 'A run'} ({status.state}): {status.events:,} "
        f"{waiting}, {status.checkpoints} of them checkpoints, in {decimal(status.bytes)}"
    )
    yield f"  Journal: {status.folder}"
    if status.destination:
        yield f"  For: {status.experiment} in {status.destination}"
    yield f"  Why: {' '.join(status.why.split())}"
    if status.fix:
        yield f"  To send it: {status.fix}"


def _send(
    journal: "Journal",
    destination: "Destination",
    model_name: str | None,
    stall_timeout: float,
    first_answer: float,
) -> "Outcome":
    """Send one journal with a progress bar, and say how it went."""
    from rl_tracking.delivery import Drain, Outcome, has_damaged_lines
    from rl_tracking.utils.progress import progress_bar

    total = journal.events_left()
    if not total and has_damaged_lines(journal):
        message = "has only damaged lines and their files. Delete it once you have looked at them."
        echo(f"{journal.folder} {message}")
        return Outcome(delivered=True)
    with progress_bar("Sending", total) as advance:
        drain = Drain(
            journal,
            stall_timeout=stall_timeout,
            first_answer=first_answer,
            best_first=True,
            destination=destination,
            model_name=model_name,
            progress=advance,
        )
        outcome = drain.run()
    if outcome.in_use:
        message = "its sweep is running, and sends it by itself."
    elif not outcome.delivered:
        message = (
            f"{journal.events_left()} events are left, and are kept in {journal.folder}. "
            "Run this again to send them."
        )
    elif outcome.rejected:
        message = (
            f"{outcome.rejected} events are set aside, and {destination} has the rest. They are "
            "tried again by each sync, until you delete their folder."
        )
    else:
        message = f"{total} events are in {destination}."
    echo(f"{journal.folder.name}: {message}")
    return outcome


def _destination(
    journal: "Journal",
    experiment: str | None,
    workspace: str | None,
    tracking_uri: str | None,
    registry_uri: str | None,
) -> "Destination":
    """The journal's own destination, with what the command line changes."""
    from rl_tracking.delivery import DamagedHeaderError, Destination

    try:
        destination = journal.destination()
    except DamagedHeaderError:
        if not (tracking_uri and experiment):
            raise
        destination = Destination(None, None, "", None)
    is_elsewhere = tracking_uri and masked(tracking_uri) != destination.tracking_uri
    if is_elsewhere and destination.experiment_id and not experiment:
        raise ArgumentError(
            f"{journal.folder} names its experiment by an id, which means another one in "
            "another store. Add --experiment NAME."
        )
    if tracking_uri:
        destination = replace(destination, tracking_uri=tracking_uri, folder=str(Path.cwd()))
    if registry_uri:
        destination = replace(destination, registry_uri=registry_uri)
    if experiment:
        destination = replace(
            destination, experiment_name=experiment, experiment_id=None, joins_outer_run=False
        )
    if workspace is not None:
        destination = replace(destination, workspace=workspace)
    return destination


@click.command("sync")
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@click.option("--experiment", metavar="NAME", help="Send to this experiment instead.")
@click.option("--model-name", metavar="NAME", help="Register in this model instead.")
@click.option("--workspace", metavar="NAME", help="Send to this workspace instead; '' for none.")
@timeout_option
@store_options
def sync_command(
    folder: Path | None,
    experiment: str | None,
    model_name: str | None,
    workspace: str | None,
    timeout: float,
    tracking_uri: str | None,
    registry_uri: str | None,
) -> None:
    """Send what offline or interrupted sweeps left in their journals.

    DIR is a journal or a folder of them, by default the default journal_dir. Each goes to the
    store that its sweep named, unless --tracking-uri names another.
    """
    from rl_tracking.delivery import find_journals, successors_of
    from rl_tracking.registry import check_model_name

    if model_name is not None:
        check_model_name(model_name)
    check_uri(tracking_uri)
    check_uri(registry_uri)
    folder = _checked_folder(folder)
    journals = find_journals(folder) or successors_of(folder)
    if not journals:
        echo(f"Nothing to send: there is no journal in {folder}.")
    source = click.get_current_context().get_parameter_source("timeout")
    first_answer = _FIRST_ANSWER_S if source is click.core.ParameterSource.DEFAULT else timeout
    all_well, silent = True, set()
    for journal in journals:
        try:
            destination = _destination(journal, experiment, workspace, tracking_uri, registry_uri)
        except FileNotFoundError:  # Another sync has just finished it.
            continue
        except (ArgumentError, FormatError) as error:
            echo(f"Error: {error}", err=True)
            all_well = False
            continue
        if str(destination) in silent:
            echo(f"{journal.folder.name}: not tried, and kept.")
            continue
        outcome = _send(journal, destination, model_name, timeout, first_answer)
        all_well &= outcome.in_use or (outcome.delivered and not outcome.rejected)
        if outcome.never_answered:
            silent.add(str(destination))
    if not all_well:
        raise SystemExit(1)
