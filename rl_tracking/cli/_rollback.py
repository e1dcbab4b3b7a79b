"""rl-tracking rollback"""

import click

from rl_tracking.cli._common import store_options
from rl_tracking.utils.text import printable_line


@click.command()
@click.argument("name")
@click.argument("stage")
@store_options
def command(name: str, stage: str, tracking_uri: str | None, registry_uri: str | None) -> None:
    """Give a stage back to the version that held it before."""
    from rl_tracking.registry import rollback

    move = rollback(name, stage, tracking_uri=tracking_uri, registry_uri=registry_uri)
    line = f"{stage} of {name} went back from version {move.previous} to {move.version}."
    click.echo(printable_line(line))
