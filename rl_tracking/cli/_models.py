"""The commands that look after a registered model: list, rollback and prune."""

import sys
import time
from typing import TYPE_CHECKING

import click

from rl_tracking.cli._common import json_option, print_table, store_options
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import printable_line

if TYPE_CHECKING:
    import pandas as pd

    from rl_tracking.registry import PruningStep

_PLAYED = ["eval_mean", "eval_metric"]  # It need not be what ranks a version, so only JSON has it.


@click.command("list")
@click.argument("name", required=False)
@click.option("--history", is_flag=True, help="List the moves of NAME's stages instead.")
@json_option
@store_options
def list_command(
    name: str | None,
    history: bool,
    as_json: bool,
    tracking_uri: str | None,
    registry_uri: str | None,
) -> None:
    """List a model's versions, best first. Without NAME, list the models."""
    from rl_tracking.cli._listing import print_versions
    from rl_tracking.registry import list_models, registered_models, stage_history
    from rl_tracking.store import connect

    if name is None and history:
        raise click.UsageError("--history needs the NAME of a model.")
    if name is None:
        table = registered_models(tracking_uri, registry_uri)
    elif history:
        table = stage_history(name, tracking_uri=tracking_uri, registry_uri=registry_uri)
        if not as_json:
            table["time"] = table["time"].dt.strftime("%Y-%m-%d %H:%M:%S UTC")
            table["scores"] = table.pop("evidence").map(lambda its: "see --json" if its else None)
    elif as_json:
        table = list_models(name, tracking_uri=tracking_uri, registry_uri=registry_uri)
    else:
        print_versions(connect(tracking_uri, registry_uri), name)
        return
    print_table(table, as_json, narrow=True)


@click.command("rollback")
@click.argument("name")
@click.argument("stage")
@store_options
def rollback_command(
    name: str, stage: str, tracking_uri: str | None, registry_uri: str | None
) -> None:
    """Give a stage back to the version that held it before."""
    from rl_tracking.registry import rollback

    move = rollback(name, stage, tracking_uri=tracking_uri, registry_uri=registry_uri)
    line = f"{stage} of {name} went back from version {move.previous} to {move.version}."
    click.echo(printable_line(line))


def _pruning_table(steps: "list[PruningStep]") -> "pd.DataFrame":
    import pandas as pd

    from rl_tracking.registry import headline_basis

    rows = [
        {
            "version": step.version.number,
            "created": time.strftime("%Y-%m-%d", time.localtime(step.version.created_ms / 1000)),
            "headline": step.version.evidence.headline and step.version.evidence.headline.value,
            "headline_basis": headline_basis(step.version.evidence),
            "score": step.version.score,
            **{name: step.version.evidence.columns()[name] for name in _PLAYED},
            "action": "keep" if step.why_it_stays else "delete",
            "why": step.why_it_stays,
        }
        for step in steps
    ]
    return pd.DataFrame(rows)


@click.command("prune")
@click.argument("name")
@click.option(
    "--keep",
    type=click.IntRange(min=0),
    default=5,
    show_default=True,
    help="How many of the best stay, in each group of scores that compare.",
)
@click.option(
    "--older-than",
    type=click.FloatRange(min=0),
    default=0,
    metavar="DAYS",
    help="Delete only versions that are at least this old.",
)
@click.option(
    "--outgrown",
    is_flag=True,
    help="Also delete versions that held a stage only until their own sweep did better.",
)
@click.option("--yes", "-y", is_flag=True, help="Delete without asking.")
@click.option("--dry-run", is_flag=True, help="Only show what would be deleted.")
@json_option
@store_options
def prune_command(
    name: str,
    keep: int,
    older_than: float,
    outgrown: bool,
    yes: bool,
    dry_run: bool,
    as_json: bool,
    tracking_uri: str | None,
    registry_uri: str | None,
) -> None:
    """Delete old versions of the model NAME, with their files.

    It shows which versions would go, and asks before it deletes. Whatever holds or held a stage, or
    was copied, stays.
    """
    from rl_tracking.registry import OUTGROWN, plan_pruning, prune
    from rl_tracking.store import Feature, connect

    def say(line: str) -> None:
        click.echo(printable_line(masked(line)), err=as_json)

    client = connect(tracking_uri, registry_uri)
    steps = plan_pruning(client, name, keep, older_than, outgrown=outgrown)
    table = _pruning_table(steps)
    if not as_json:
        table = table.drop(columns=_PLAYED, errors="ignore").dropna(axis=1, how="all")
        names = {"headline": "score", "headline_basis": "from", "score": "in training"}
        table = table.rename(columns=names)
    print_table(table, as_json)
    doomed = [step.version for step in steps if not step.why_it_stays]

    def with_files() -> str:  # A store may only show that it cannot delete when it is asked to.
        can_delete = client.supports(Feature.DELETION)
        return "with their files" if can_delete else "whose files stay: this store deletes none"

    what = f"{len(doomed)} of the {len(steps)} versions of {name}, {with_files()}"
    passing = sum(OUTGROWN in (step.why_it_stays or "") for step in steps)
    if passing:
        say(f"{passing} version(s) held a stage only{OUTGROWN}. --outgrown lets those go too.")
    if not doomed:
        say(f"There is nothing to delete in {name}.")
    elif dry_run or not (yes or (sys.stdin.isatty() and _agrees(what))):
        flags = "--yes, and no --dry-run" if dry_run else "--yes"
        say(f"Nothing was deleted. With {flags}, this deletes {what}.")
    else:
        problems = [f"Version {v.number}: {why}." for v, why in prune(client, doomed) if why]
        say(f"Deleted {len(doomed) - len(problems)} version(s) of {name}, {with_files()}.")
        for problem in problems:
            say(problem)
        if problems:
            raise SystemExit(1)


def _agrees(what: str) -> bool:
    return click.confirm(printable_line(f"Delete {what}?"), err=True)
