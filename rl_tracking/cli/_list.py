"""rl-tracking list"""

from typing import TYPE_CHECKING

import click

from rl_tracking.cli._common import json_option, print_table, store_options

if TYPE_CHECKING:
    import pandas as pd

_ORIGIN = ("training_iteration", "env_steps", "trial_id")


@click.command()
@click.argument("name", required=False)
@click.option("--history", is_flag=True, help="List the moves of NAME's stages instead.")
@json_option
@store_options
def command(
    name: str | None,
    history: bool,
    as_json: bool,
    tracking_uri: str | None,
    registry_uri: str | None,
) -> None:
    """List a model's versions, best first. Without NAME, list the models."""
    from rl_tracking.registry import list_models, registered_models, stage_history

    if name is None and history:
        raise click.UsageError("--history needs the NAME of a model.")
    if name is None:
        table = registered_models(tracking_uri, registry_uri)
    elif history:
        table = stage_history(name, tracking_uri=tracking_uri, registry_uri=registry_uri)
        if not as_json:
            table["time"] = table["time"].dt.strftime("%Y-%m-%d %H:%M:%S UTC")
            table["evidence"] = table["evidence"].map(lambda given: "see --json" if given else None)
    else:
        table = list_models(name, tracking_uri=tracking_uri, registry_uri=registry_uri)
        if not as_json:
            table = _for_people(table)
    print_table(table, as_json)


def _for_people(table: "pd.DataFrame") -> "pd.DataFrame":
    """The columns of `list_models` that say something about this model."""
    from rl_tracking.scores import Tag

    table.loc[table["provisional"] & (table["stage"] != ""), "stage"] += " (provisional)"
    shown = ["version", "stage", "headline"]
    if table["eval_ranks"].any():
        for end in ("low", "high"):
            table[f"ci_{end}"] = table[f"eval_ci_{end}"].where(table["eval_ranks"])
        shown += ["ci_low", "ci_high", "headline_basis", Tag.SCORE]
    else:
        shown += ["headline_basis"]
    shown += _ORIGIN
    shown += [each for each in (Tag.METRIC, Tag.MODE, "task") if table[each].nunique() > 1]
    return table[shown].rename(
        columns={"headline_basis": "from", "training_iteration": "iteration"}
    )
