"""rl-tracking evaluate"""

from pathlib import Path
from typing import Any

import click

from rl_tracking.cli._common import json_option, store_options
from rl_tracking.cli._play_options import (
    bounds_option,
    env_options,
    import_from_working_folder,
    promote_option,
    ranking_options,
    result_options,
    worker_options,
)
from rl_tracking.cli._results import challenge, reported
from rl_tracking.utils.text import printable_line


@click.command()
@click.argument("sources", nargs=-1, required=True)
@click.option("--episodes", type=int, help="Episodes for each checkpoint. [default: 10]")
@click.option("--budget", type=int, help="Instead, spend so many episodes on finding the best.")
@click.option("--seed", type=int, default=0, help="The first episode's seed. [default: 0]")
@ranking_options
@env_options
@worker_options
@result_options
@click.option("--register", metavar="NAME", help="Register the best as a version of this model.")
@promote_option
@click.option("--margin", type=float, help="The lead that --promote requires. [default: 0]")
@click.option("--gate-episodes", type=int, help="Episodes each plays for --promote. [default: 100]")
@bounds_option
@json_option
@store_options
def command(
    sources: tuple[str, ...],
    episodes: int | None,
    budget: int | None,
    seed: int,
    csv: Path | None,
    publish: bool,
    experiment: str | None,
    register: str | None,
    stage: str | None,
    margin: float | None,
    gate_episodes: int | None,
    bounds: tuple[float, float] | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Rank checkpoints by playing episodes on the same seeds.

    SOURCES are checkpoint folders, folders or globs that hold some (local or s3://), model URIs,
    or models:/NAME for all its versions. The exit code is 1 if no checkpoint could play, and 3 if
    --promote left the stage where it was.
    """
    if episodes is not None and budget is not None:
        raise click.UsageError("Give --episodes or --budget, not both.")
    terms: dict[str, Any] = {"margin": margin, "episodes": gate_episodes, "bounds": bounds}
    if stage is None and any(term is not None for term in terms.values()):
        raise click.UsageError("--margin, --gate-episodes and --bounds need --promote STAGE.")
    _check_destination(sources, register, stage, terms)

    from rl_tracking.evaluation import evaluate_checkpoints, is_custom, own_ranking, select_best

    import_from_working_folder()
    # The winner is chosen by what its gate will measure, and versions know their custom metrics.
    are_versions = all(source.startswith("models:/") for source in sources)
    if (stage and not register) or (are_versions and is_custom(options["metric"])):
        options |= own_ranking(list(sources), options)
    if budget is None:
        quota = {} if episodes is None else {"episodes": episodes}
        board = evaluate_checkpoints(list(sources), seed=seed, **{**quota, **options})
    else:
        board = select_best(list(sources), budget=budget, seed=seed, **options)
    with reported(board, as_json, csv, publish, experiment) as winner:
        if register:
            winner = f"models:/{register}/{board.register_best(register)}"
            click.echo(printable_line(f"The winner is {winner}."))
        if stage:
            challenge(winner, stage, gate=True, **terms, **options)


def _check_destination(
    sources: tuple[str, ...], register: str | None, stage: str | None, terms: dict[str, Any]
) -> None:
    """Check where the winner is to go, before any episode is played."""
    from rl_tracking.evaluation import GateTerms
    from rl_tracking.registry import alias_for, check_model_name

    if register is not None:
        check_model_name(register)
    if stage is not None:
        alias_for(stage)
        GateTerms.of(**terms)
        if register is None and not all(source.startswith("models:/") for source in sources):
            raise click.UsageError(
                "Only a registered version can hold a stage: evaluate models:/NAME, "
                "or add --register NAME."
            )
