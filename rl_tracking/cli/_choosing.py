"""The commands that choose among checkpoints by playing: evaluate, rate, promote and playoff."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rl_tracking.cli._common import given_options, json_option, store_options
from rl_tracking.cli._play_options import (
    bounds_option,
    env_choice_options,
    env_options,
    import_from_working_folder,
    max_steps_option,
    promote_option,
    ranking_options,
    result_options,
    worker_options,
)
from rl_tracking.cli._terms import GATE_KEYS, over, read_terms, terms_options
from rl_tracking.utils.spreadsheets import json_text
from rl_tracking.utils.text import printable_line

if TYPE_CHECKING:
    from rl_tracking.evaluation import Leaderboard, Ratings

_NOT_PROMOTED = 3  # 1 is an error, and 2 is wrong usage.


@click.command("evaluate")
@click.argument("sources", nargs=-1, required=True)
@click.option("--episodes", type=int, help="Episodes for each checkpoint. [default: 10]")
@click.option("--budget", type=int, help="Instead, spend so many episodes on finding the best.")
@click.option("--seed", type=int, default=0, help="The first episode's seed. [default: 0]")
@ranking_options
@terms_options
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
def evaluate_command(
    sources: tuple[str, ...],
    episodes: int | None,
    budget: int | None,
    seed: int,
    terms_file: Path | None,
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
    none is shown to meet the limits, or --promote left the stage where it was.
    """
    if episodes is not None and budget is not None:
        raise click.UsageError("Give --episodes or --budget, not both.")
    gate: dict[str, Any] = {"margin": margin, "episodes": gate_episodes, "bounds": bounds}
    if stage is None and given_options(gate):
        raise click.UsageError("--margin, --gate-episodes and --bounds need --promote STAGE.")
    import_from_working_folder()
    terms = read_terms(terms_file)
    filed = {key: terms.pop(key, None) for key in (*GATE_KEYS, "budget")}
    counts = over(filed, {"episodes": episodes, "budget": budget})
    gate, options = over({key: filed[key] for key in GATE_KEYS}, gate), over(terms, options)
    _check_destination(sources, register, stage, gate)

    from rl_tracking.evaluation import evaluate_checkpoints, named_metric, own_ranking, select_best
    from rl_tracking.results import CUSTOM
    from rl_tracking.scores import BROKEN, UNDECIDED

    # The winner is chosen by what its gate will measure, and versions know their custom metrics.
    metric = named_metric(options)
    is_custom = metric is not None and metric.namespace == CUSTOM
    if (stage and not register) or (_are_versions(sources) and is_custom):
        options |= own_ranking(list(sources), options)
    has_a_budget = episodes is None and counts["budget"] is not None
    job, quota = (select_best, "budget") if has_a_budget else (evaluate_checkpoints, "episodes")
    board = job(list(sources), seed=seed, **given_options(options | {quota: counts[quota]}))
    with _reported(board, as_json, csv, publish, experiment) as winner:
        # A gate plays more episodes, and so may yet decide a limit.
        if board.best.limits == BROKEN or (board.best.limits == UNDECIDED and not stage):
            raise SystemExit(_NOT_PROMOTED)
        if register:
            winner = f"models:/{register}/{board.register_best(register)}"
            click.echo(printable_line(f"The winner is {winner}."))
        if stage:
            _challenge(winner, stage, gate=True, **gate, **options)


def _are_versions(sources: tuple[str, ...]) -> bool:
    return all(source.startswith("models:/") for source in sources)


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
        if register is None and not _are_versions(sources):
            raise click.UsageError(
                "Only a registered version can hold a stage: evaluate models:/NAME, "
                "or add --register NAME."
            )


@click.command("rate")
@click.argument("sources", nargs=-1, required=True)
@click.option("--games", type=int, help="About how many games each one plays. [default: 96]")
@click.option("--seed", type=int, default=0, help="The first game's seed. [default: 0]")
@env_options
@worker_options
@result_options
@promote_option
@json_option
@store_options
def rate_command(
    sources: tuple[str, ...],
    games: int | None,
    seed: int,
    csv: Path | None,
    publish: bool,
    experiment: str | None,
    stage: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Give Elo ratings to checkpoints that play each other.

    SOURCES are as for `evaluate`. The exit code is 1 if no match could be played, and 3 if
    --promote left the stage where it was.
    """
    from rl_tracking.evaluation import rate_checkpoints
    from rl_tracking.registry import alias_for

    if stage:
        alias_for(stage)
        if not _are_versions(sources):
            raise click.UsageError("Only a registered version can hold a stage: rate models:/NAME.")
    import_from_working_folder()
    options = given_options(options)
    quota: dict[str, Any] = {} if games is None else {"games": games}
    ratings = rate_checkpoints(list(sources), seed=seed, **quota, **options)
    with _reported(ratings, as_json, csv, publish, experiment) as winner:
        if stage:
            _challenge(winner, stage, matches=True, **options)


@click.command("promote")
@click.argument("name")
@click.argument("stage")
@click.option("--version", help="A version's number, or a stage it holds. [default: the best]")
@click.option(
    "--gate",
    is_flag=True,
    help="Move only if, in new episodes, it beats the version that has STAGE.",
)
@click.option("--margin", type=float, help="By how much it must beat that version. [default: 0]")
@click.option("--episodes", type=int, help="Episodes that each of the two plays. [default: 100]")
@click.option(
    "--confidence", type=float, help="The confidence level of the comparison. [default: 0.95]"
)
@click.option("--seed", type=int, help="Repeat the seeds of an earlier gate.")
@click.option(
    "--matches/--no-matches",
    default=None,
    help="Whether the two play each other. [default: in a competitive game of two sides]",
)
@bounds_option
@click.option("--dry-run", is_flag=True, help="Only say whether the stage would move.")
@ranking_options
@terms_options
@env_options
@worker_options
@json_option
@store_options
def promote_command(
    name: str, stage: str, gate: bool, terms_file: Path | None, **options: Any
) -> None:
    """Give a stage, such as Production, to a version of NAME.

    With --gate, or any option about playing, the version is first compared with the one that holds
    STAGE, and with any limits and baselines. The exit code is 3 if it does not pass.
    """
    import_from_working_folder()
    terms = read_terms(terms_file)
    terms.pop("budget", None)  # It is for choosing among many.
    _promote_or_exit(name, stage, gate=bool(gate or terms_file) or None, **over(terms, options))


@click.command("playoff")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--budget", type=int, help="The most episodes. [default: as in the sweep]")
@click.option("--timeout", type=float, help="The most seconds. [default: no limit]")
@env_choice_options
@max_steps_option
@worker_options
def playoff_command(folder: Path, **changes: Any) -> None:
    """Finish a playoff that was interrupted or ran out of time.

    DIR is the shortlist that the sweep's last lines name. The winner is registered and staged as
    the sweep would have done. The exit code is 1 if there is no winner again.
    """
    from rl_tracking.playoff import finish_playoff

    if not finish_playoff(folder, given_options(changes)):
        raise SystemExit(1)


@contextmanager
def _reported(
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


def _challenge(winner: str, stage: str, **options: Any) -> None:
    """Send a registered version through a stage's gate."""
    _, name, version = winner.split("/")
    _promote_or_exit(name, stage, version=version, **options)


def _promote_or_exit(name: str, stage: str, *, as_json: bool = False, **options: Any) -> None:
    from rl_tracking.evaluation import promote

    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        promotion = promote(name, stage, **options)
        click.echo(str(promotion))
    if as_json:
        click.echo(json_text(asdict(promotion)), nl=False)
    if not promotion:
        raise SystemExit(_NOT_PROMOTED)
