"""rl-tracking promote"""

from typing import Any

import click

from rl_tracking.cli._common import store_options
from rl_tracking.cli._play_options import (
    NOT_PROMOTED,
    bounds_option,
    env_options,
    import_from_working_folder,
    ranking_options,
    worker_options,
)


@click.command("promote")
@click.argument("name")
@click.argument("stage")
@click.option("--version", help="Its number, or a stage that it holds. Default: the best by score.")
@click.option("--gate", is_flag=True, help="Move only if it beats the holder on fresh seeds.")
@click.option("--margin", type=float, help="By how much it must be better. Default: 0.")
@click.option("--episodes", type=int, help="Episodes for each of the two. Default: 100.")
@click.option("--confidence", type=float, help="Of the two-sided interval. Default: 0.95.")
@click.option("--seed", type=int, help="Repeat the seeds of an earlier gate.")
@click.option(
    "--matches/--no-matches",
    default=None,
    help="Whether the two play each other. Default: in a competitive game of two sides.",
)
@bounds_option
@ranking_options
@env_options
@worker_options
@store_options
def command(name: str, stage: str, gate: bool, **options: Any) -> None:
    """Move STAGE of the model NAME to a version.

    --gate, or any option about playing, makes the move depend on evidence. The exit code is then
    3 if the version is worse than the holder, or not distinguishable from it.
    """
    from rl_tracking.evaluation import promote

    import_from_working_folder()
    promotion = promote(name, stage, gate=gate or None, **options)
    click.echo(str(promotion))
    if not promotion:
        raise SystemExit(NOT_PROMOTED)
