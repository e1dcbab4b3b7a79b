"""The options of the commands that play episodes."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

NOT_PROMOTED = 3  # 1 is an error, and 2 is wrong usage.


bounds_option = click.option(
    "--bounds",
    nargs=2,
    type=float,
    metavar="LOW HIGH",
    help="The range of an episode's score. The gate then holds under rare, costly failures.",
)
opponent_option = click.option(
    "--opponent",
    help="Whom it meets, from each seat in turn: random, a module id, a checkpoint or a model URI.",
)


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


def _with(command: Command, *options: Callable[[Any], Any]) -> Command:
    for option in reversed(options):
        command = option(command)
    return command


def module_option(text: str) -> Callable[[Command], Command]:
    return click.option("--module", metavar="ID", multiple=True, callback=_module_choice, help=text)


def env_choice_options(command: Command) -> Command:
    return _with(
        command,
        click.option(
            "--env", help="Gymnasium id, MODULE:ID or MODULE:CLASS. Default: the checkpoint's."
        ),
        click.option(
            "--env-config", metavar="JSON", callback=_json_object, help="Overrides of its config."
        ),
    )


def env_options(command: Command) -> Command:
    """Add the env's options. Each is None unless given, and has its Python keyword's name."""
    return _with(
        command,
        env_choice_options,
        click.option(
            "--deterministic/--sample", default=None, help="Greedy actions (default), or sampled."
        ),
        click.option("--max-episode-steps", type=int, help="Cut episodes here. Default: 100000."),
        module_option(
            "Who plays in a multi-agent env: a module id, AGENT=ID for each of some agents, "
            "or 'training' for the training mapping.",
        ),
        click.option(
            "--opening-moves",
            type=int,
            help="Begin each game with so many random steps. Default: a few, if it would repeat.",
        ),
    )


def ranking_options(command: Command) -> Command:
    return _with(
        command,
        click.option(
            "--metric",
            help="What to rank by: return, length, agents/ID/return or modules/ID/win_rate. A gate "
            "also takes a custom metric of the training. Default: the learner's return; for "
            "promoting, the version's own.",
        ),
        click.option("--mode", type=click.Choice(["max", "min"]), help="Which is better."),
        opponent_option,
    )


def worker_options(command: Command) -> Command:
    return _with(
        command,
        click.option("--max-concurrent", type=int, help="One-CPU workers. Default: every CPU."),
        click.option(
            "--batch-size", type=int, help="Episodes a worker plays at once. Default: 10."
        ),
        click.option("--step-timeout", type=float, help="Seconds until an env counts as hung."),
    )


def result_options(command: Command) -> Command:
    return _with(
        command,
        click.option("--work-dir", help="Where finished episodes are kept for resuming."),
        click.option(
            "--resume/--no-resume", default=True, help="Reuse finished episodes (default)."
        ),
        click.option(
            "--csv", type=click.Path(dir_okay=False, path_type=Path), help="Write the table."
        ),
        click.option("--publish", is_flag=True, help="Store the result as an MLflow run."),
        click.option("--experiment", help="The experiment to publish in; implies --publish."),
    )


def import_from_working_folder() -> None:
    """Put the working folder on the import path, as `python -m` does, for the user's envs."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
