"""The options of the commands that play episodes."""

import json
import sys
from pathlib import Path
from typing import Any

import click

from rl_tracking.cli._common import FILE, Decorator, mode_option, option_group, secret_option


def _json_object(_: Any, __: Any, text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        parsed = json.loads(text)
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise click.BadParameter("""give a JSON object, such as '{"map": "desert"}'.""")
    return parsed


def _module_choice(_: Any, __: Any, texts: tuple[str, ...]) -> Any:
    if not texts:
        return None
    from rl_tracking.policy import parse_module

    return parse_module(",".join(texts))


def module_option(text: str) -> Decorator:
    return click.option("--module", metavar="ID", multiple=True, callback=_module_choice, help=text)


bounds_option = click.option(
    "--bounds",
    nargs=2,
    type=float,
    metavar="LOW HIGH",
    help="An episode's lowest and highest score, so that a promotion allows for rare failures.",
)
opponent_option = click.option(
    "--opponent",
    help="Whom to play, from each seat in turn: random, a module id, a checkpoint or a model URI.",
)
promote_option = click.option(
    "--promote",
    "stage",
    metavar="STAGE",
    help="Give STAGE to the best if it beats the version that has it.",
)
max_steps_option = click.option(
    "--max-episode-steps", type=int, help="Cut longer episodes. [default: 100000]"
)
env_choice_options = option_group(
    click.option(
        "--env", help="Gymnasium id, MODULE:ID or MODULE:CLASS. [default: the checkpoint's]"
    ),
    click.option(
        "--env-config", metavar="JSON", callback=_json_object, help="Changes to the env's config."
    ),
)
# Each is None unless given, and has its Python keyword's name.
env_options = option_group(
    env_choice_options,
    click.option(
        "--deterministic/--sample", default=None, help="Greedy actions (default), or sampled."
    ),
    max_steps_option,
    secret_option,
    module_option(
        "Who plays in a multi-agent env: a module id, AGENT=ID for each of some agents, "
        "or 'training' for the training mapping.",
    ),
    click.option(
        "--opening-moves",
        type=int,
        help="Random steps that begin each game. [default: a few, if games would repeat]",
    ),
)
ranking_options = option_group(
    click.option(
        "--metric",
        help="What to rank by: return, length, agents/ID/return or modules/ID/win_rate. A "
        "promotion also takes a custom metric of the training. [default: the learner's return; "
        "for a promotion, the version's own]",
    ),
    mode_option(),
    opponent_option,
)
worker_options = option_group(
    click.option(
        "--max-concurrent", type=int, help="How many workers play. [default: as many as fit]"
    ),
    click.option(
        "--batch-size", type=int, help="Envs that a worker holds. [default: as a runner did]"
    ),
    click.option(
        "--step-timeout", type=float, help="Seconds until an env counts as hung. [default: 300]"
    ),
)
result_options = option_group(
    click.option("--work-dir", help="Where episodes wait until the end, for resuming."),
    click.option(
        "--resume/--no-resume", default=True, help="Go on after an interruption (default)."
    ),
    click.option("--csv", type=FILE, help="Save the table as CSV."),
    click.option("--publish", is_flag=True, help="Store the result as an MLflow run."),
    click.option("--experiment", help="The experiment to publish in; implies --publish."),
)


def import_from_working_folder() -> None:
    """Put the working folder on the import path, as `python -m` does, for the user's envs."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
