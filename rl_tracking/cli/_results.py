"""What `evaluate` and `rate` do with their table and its winner."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rl_tracking.cli._play_options import NOT_PROMOTED

if TYPE_CHECKING:
    from rl_tracking.evaluation import Leaderboard, Ratings


@contextmanager
def reported(
    table: "Leaderboard | Ratings",
    as_json: bool,
    csv: Path | None,
    publish: bool,
    experiment: str | None,
) -> Iterator[str]:
    """Print, save and publish a table, and give its winner to the block that acts on it."""
    click.echo(table.to_json().rstrip() if as_json else str(table))
    if csv:
        table.to_csv(csv)
    winner = table.best.checkpoint  # Raises if there is none.
    # With --json, standard output holds the table and nothing else; MLflow prints links there.
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        if publish or experiment:
            click.echo(f"Published as run {table.publish(experiment)}.")
        yield winner


def challenge(winner: str, stage: str, **options: Any) -> None:
    """Send a registered version through a stage's gate, and exit unless it passes."""
    from rl_tracking.evaluation import promote

    _, name, version = winner.split("/")
    promotion = promote(name, stage, version=version, **options)
    click.echo(str(promotion))
    if not promotion:
        raise SystemExit(NOT_PROMOTED)
