"""The command that trains a configuration again."""

from typing import Any

import click

from rl_tracking.cli._common import given_options, store_options


@click.command("rerun")
@click.argument("uri")
@click.option(
    "--seeds",
    type=click.IntRange(1),
    metavar="N",
    help="How many new seeds to train. [default: 5]",
)
@click.option(
    "--seed",
    "chosen",
    type=click.IntRange(0),
    multiple=True,
    metavar="SEED",
    help="Train this seed instead, such as the original's own. Repeatable.",
)
@click.option(
    "--top",
    type=click.IntRange(1),
    metavar="N",
    help="How many of a sweep's or an experiment's best configurations. [default: 1]",
)
@click.option("--no-stage", is_flag=True, help="Move no stage, even if the original did.")
@click.option("--storage-path", metavar="PATH", help="Tune's storage. [default: ~/ray_results]")
@store_options
def rerun_command(uri: str, chosen: tuple[int, ...], no_stage: bool, **options: Any) -> None:
    """Train a configuration again on new seeds, into the same experiment.

    URI is a version such as models:/NAME/Staging, a trial's run as runs:/ID, or a sweep or an
    experiment by its name. It exits with 1 if a trial fails or is interrupted.
    """
    if chosen and options["seeds"]:
        raise click.UsageError("Give --seeds or --seed, not both.")
    from rl_tracking.reruns import rerun

    given = given_options(options)
    if chosen:
        given["seeds"] = list(chosen)
    if no_stage:
        given["stage"] = None
    results = rerun(uri, **given)
    unfinished = sum(bool(each.error) or not (each.metrics or {}).get("done") for each in results)
    if unfinished:
        raise click.ClickException(
            f"{unfinished} of {len(results)} trials did not finish. See `rl-tracking diagnose`."
        )
