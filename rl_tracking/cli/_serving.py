"""The command that serves a stage."""

from typing import Any

import click

from rl_tracking.cli._common import echo, store_options
from rl_tracking.cli._play_options import module_option


@click.command("serve")
@click.argument("name")
@click.argument("stage")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 picks one."
)
@click.option(
    "--every",
    type=float,
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="How often to look at the registry.",
)
@click.option(
    "--replicas",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help="How many processes act.",
)
@click.option(
    "--max-body-mb", type=float, default=10, show_default=True, help="Refuse a longer request."
)
@module_option("Who plays in a multi-agent env: a module id, or AGENT=ID for each of some agents.")
@store_options
def serve_command(name: str, stage: str, **options: Any) -> None:
    """Serve the version that holds a stage over HTTP, and follow promotions and rollbacks.

    POST /predict takes {"obs": ..., "state": ...}, and gives action, state and version.
    GET /health names the version. Ctrl-C or SIGTERM ends it.
    """
    from rl_tracking.serving import serve_here

    def ready(url: str) -> None:
        echo(f"Serving {stage} of {name} at {url}/predict")

    serve_here(name, stage, ready=ready, **options)
