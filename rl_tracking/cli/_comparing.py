"""The command compare."""

import json
from typing import Any

import click

from rl_tracking.cli._common import echo, json_option, mode_option, store_options


@click.command("compare")
@click.argument("a")
@click.argument("b")
@click.option(
    "--margin",
    type=float,
    default=0,
    metavar="M",
    help="The lead to exceed. Over several envs, it is in normalised scores. [default: 0]",
)
@click.option("--metric", metavar="KEY", help="Compare by this metric instead of the score.")
@mode_option(help="Whether high or low is best. [default: as in training; max with --metric]")
@click.option(
    "--step", type=float, metavar="N", help="Where to compare. [default: the last that both reach]"
)
@click.option(
    "--range",
    "ranges",
    type=(str, float, float),
    multiple=True,
    metavar="ENV WORST BEST",
    help="An env's scores that count as 0 and 1. Repeat it for each env. "
    "[default: where training began, and the best seed]",
)
@json_option
@store_options
def compare_command(
    as_json: bool, ranges: list[tuple[str, float, float]], registry_uri: str | None, **given: Any
) -> None:
    """Say whether A beats B by more than the luck of their seeds.

    Each is an experiment or a sweep, by its name or id, or as EXPERIMENT/SWEEP. It exits with 3
    unless A is shown to beat B by more than the margin.
    """
    from rl_tracking.report import compare

    comparison = compare(**given, ranges={env: (worst, best) for env, worst, best in ranges})
    if as_json:
        click.echo(json.dumps(comparison.to_dict(), indent=2))
    else:
        echo(str(comparison))
    if not comparison:
        raise SystemExit(3)
