"""rl-tracking status"""

import json
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import click

from rl_tracking.cli._common import json_option
from rl_tracking.errors import NotFoundError
from rl_tracking.utils.text import printable_line


@click.command()
@click.argument("folder", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
@json_option
def command(folder: Path | None, as_json: bool) -> None:
    """Show what has not reached MLflow yet, and why. This changes nothing.

    A sweep's data waits in a local journal until MLflow has it. DIR is a journal or a folder of
    them; give it if the sweep set journal_dir.
    """
    from rich.filesize import decimal

    from rl_tracking.delivery import default_root, find_journals, status_of, successors_of

    # A journal's own folder goes when all is sent.
    if folder and not folder.is_dir() and not re.fullmatch(r"[0-9a-f]{24}\S*", folder.name):
        raise NotFoundError(f"There is no folder {folder}. Name the sweep's journal_dir.")
    folder, found = folder or default_root(), []
    for journal in find_journals(folder) or successors_of(folder):
        with suppress(FileNotFoundError):  # It has just been sent.
            found.append(status_of(journal))
    if as_json:
        click.echo(json.dumps([asdict(each) for each in found], indent=2))
        return
    if not found:
        click.echo(printable_line(f"Nothing waits: there is no journal in {folder}."))
    for each in found:
        lines = [
            f"{each.sweep or each.experiment or 'A run'} ({each.state}): {each.events:,} "
            f"{'event waits' if each.events == 1 else 'events wait'}, "
            f"{each.checkpoints} of them checkpoints, in {decimal(each.bytes)}",
            f"  Journal: {each.folder}",
            *([f"  For: {each.experiment} in {each.destination}"] if each.destination else []),
            f"  Why: {' '.join(each.why.split())}",
            *([f"  To send it: {each.fix}"] if each.fix else []),
        ]
        click.echo("\n".join(map(printable_line, lines)) + "\n" * (each is not found[-1]))
