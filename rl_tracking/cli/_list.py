"""rl-tracking list"""

import click

from rl_tracking.cli._common import json_option, print_table, store_options

_ORIGIN = ("training_iteration", "env_steps", "trial_id")


@click.command()
@click.argument("name", required=False)
@click.option("--history", is_flag=True, help="List the moves of its stages instead.")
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
    from rl_tracking.scores import Tag

    if name is None:
        table = registered_models(tracking_uri, registry_uri)
    elif history:
        table = stage_history(name, tracking_uri=tracking_uri, registry_uri=registry_uri)
        if not as_json:
            table["time"] = table["time"].dt.strftime("%Y-%m-%d %H:%M:%S UTC")
    else:
        table = list_models(name, tracking_uri=tracking_uri, registry_uri=registry_uri)
        if not as_json:
            shown = ["version", "stage", Tag.SCORE, Tag.EPISODES, *_ORIGIN]
            shown += [each for each in (Tag.METRIC, Tag.MODE, "task") if table[each].nunique() > 1]
            names = {Tag.EPISODES: "episodes", "training_iteration": "iteration"}
            table = table[shown].rename(columns=names)
    print_table(table, as_json)
