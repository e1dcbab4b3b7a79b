"""The commands that take one stored policy: play and export."""

import tempfile
from pathlib import Path
from typing import Any

import click

from rl_tracking.cli._common import (
    FILE,
    echo,
    given_options,
    json_option,
    print_table,
    store_options,
)
from rl_tracking.cli._play_options import (
    env_choice_options,
    env_options,
    import_from_working_folder,
    module_option,
    opponent_option,
)


@click.command("play")
@click.argument("uri")
@click.option("--episodes", type=click.IntRange(1), default=3, show_default=True, help="How many.")
@click.option("--seed", type=click.IntRange(0, 2**31), default=0, help="The first episode's seed.")
@click.option("--video", type=FILE, help="Record to this .mp4.")
@click.option("--window", is_flag=True, help="Let the env draw itself on the screen.")
@opponent_option
@env_options
@json_option
@store_options
def play_command(
    uri: str,
    episodes: int,
    seed: int,
    video: Path | None,
    window: bool,
    env: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Run one stored policy and print its returns. No Ray is started.

    URI is a models:/ or runs:/ URI, or a checkpoint's or a model's folder.
    """
    if video and window:
        raise click.UsageError("An env renders to --video or to a --window, not to both.")
    if video and video.suffix.lower() != ".mp4":
        raise click.BadParameter("the name must end in .mp4.", param_hint="--video")

    import pandas as pd

    from rl_tracking.evaluation import (
        CompressedFrames,
        EvaluationOptions,
        Finder,
        episode_record,
        play,
    )
    from rl_tracking.flavor import with_secrets
    from rl_tracking.rllib import encode_video, require_encoder

    if video:
        require_encoder()
    import_from_working_folder()
    chosen = EvaluationOptions.of(**options)
    found = Finder(chosen.tracking_uri, chosen.registry_uri).find(uri)
    if len(found) > 1:
        raise click.UsageError(
            f"That names {len(found)} checkpoints. Name one, such as {found[-1].label}, "
            "or rank them with `rl-tracking evaluate`."
        )
    frames = CompressedFrames() if video else None
    with tempfile.TemporaryDirectory() as scratch:
        folder, _ = with_secrets(found[0].fetch(Path(scratch)), Path(scratch), chosen.env_config)
        played = play(folder, env, chosen, range(seed, seed + episodes), frames, window)
        table = pd.DataFrame(map(episode_record, played))
    print_table(table, as_json)
    click.echo(f"Mean return: {table['return'].mean():g}", err=as_json)
    if video and frames:
        video.parent.mkdir(parents=True, exist_ok=True)
        encode_video(frames, video, frames.fps)
        click.echo(f"Wrote {click.format_filename(video)}.", err=as_json)


@click.command("export")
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
def export_command(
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
    given = given_options(options)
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
        held = f", which now holds {export.stage}" if export.stage else ""
        lines.append(f"Registered it as {export.model_uri}{held}.")
    echo("\n".join(lines))
