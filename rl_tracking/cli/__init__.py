"""The command line. Each command imports what it needs when it runs, so `--help` is instant."""

import io
import logging
import os
import sys
from typing import Any

import click

from rl_tracking import __version__
from rl_tracking.cli import (
    _evaluate,
    _export,
    _import,
    _list,
    _play,
    _playoff,
    _promote,
    _prune,
    _rate,
    _report,
    _rollback,
    _status,
    _sync,
)
from rl_tracking.errors import RLTrackingError
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import printable


class _Commands(click.Group):
    """The group of commands. It turns an expected error into one message."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (RLTrackingError, OSError) as error:
            raise click.ClickException(printable(masked(str(error)))) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="rl-tracking")
def main() -> None:
    """MLflow tracking and a model registry for Ray RLlib and Tune."""
    for stream in (sys.stdout, sys.stderr):  # A pipe has the locale's encoding, which may be ASCII.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # By default MLflow retries a dead server for four minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    # It would announce a wait of 300 seconds for each version, and then not wait.
    logging.getLogger("mlflow.store.model_registry.abstract_store").setLevel(logging.WARNING)


main.add_command(_import.command, "import")
main.add_command(_list.command, "list")
main.add_command(_promote.command, "promote")
main.add_command(_evaluate.command, "evaluate")
main.add_command(_rate.command, "rate")
main.add_command(_play.command, "play")
main.add_command(_playoff.command, "playoff")
main.add_command(_export.command, "export")
main.add_command(_report.command, "report")
main.add_command(_rollback.command, "rollback")
main.add_command(_prune.command, "prune")
main.add_command(_status.command, "status")
main.add_command(_sync.command, "sync")
