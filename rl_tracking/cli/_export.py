"""rl-tracking export"""

from typing import Any

import click

from rl_tracking.cli._common import store_options
from rl_tracking.cli._play_options import (
    env_choice_options,
    import_from_working_folder,
    module_option,
)
from rl_tracking.utils.text import printable


@click.command()
@click.argument("uri")
@click.argument("path")
@module_option("Which module of a multi-agent policy: its id, or AGENT=ID for one agent's filter.")
@env_choice_options
@click.option("--play", is_flag=True, help="Check in the checkpoint's env, also if it is your own.")
@click.option("--no-env", is_flag=True, help="Check on sampled observations, and make no env.")
@click.option("--max-episode-steps", type=int, help="Cut the check's episodes. [default: 10000]")
@click.option("--register", is_flag=True, help="Also register it as the model NAME-onnx.")
@click.option("--register-as", metavar="NAME", help="Also register it under this name.")
@store_options
def command(
    uri: str,
    path: str,
    play: bool,
    no_env: bool,
    register: bool,
    register_as: str | None,
    **options: Any,
) -> None:
    """Write a policy as one ONNX file, after checking its actions. No Ray is started.

    URI is a models:/ or runs:/ URI, or a checkpoint's or a model's folder. PATH ends in .onnx.
    """
    if no_env and (play or options["env"] or options["env_config"]):
        raise click.UsageError(
            "--no-env makes no env, so leave out --play, --env and --env-config."
        )

    from rl_tracking import export_policy

    import_from_working_folder()
    given = {name: value for name, value in options.items() if value is not None}
    if play or no_env:
        given.setdefault("env", play)
    export = export_policy(uri, path, register=register_as or register, **given)
    facts, check = export.description, export.description["check"]
    who = f", module {facts['module']} for {', '.join(facts['agents'])}" if facts["module"] else ""
    lines = [
        f"Wrote {click.format_filename(path)} from {facts['source']}{who}.",
        f"It chose the policy's actions in {check['steps']} steps of {check['episodes']} episodes "
        f"on {check['env'] or 'sampled observations'}; the largest difference was "
        f"{check['largest_difference']:.2g}.",
    ]
    if check["ties"]:
        lines.append(f"In {check['ties']} of those steps, rounding decided between actions.")
    if export.model_uri:
        lines.append(f"Registered it as {export.model_uri}.")
    click.echo(printable("\n".join(lines)))
