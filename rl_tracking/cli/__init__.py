"""The command line. Each command imports what it needs when it runs, so `--help` is instant."""

import io
import logging
import os
import sys
from typing import Any

import click

from rl_tracking import __version__
from rl_tracking.cli._choosing import (
    evaluate_command,
    playoff_command,
    promote_command,
    rate_command,
)
from rl_tracking.cli._comparing import compare_command
from rl_tracking.cli._experiments import diagnose_command, import_command, report_command
from rl_tracking.cli._journals import status_command, sync_command
from rl_tracking.cli._models import list_command, prune_command, rollback_command
from rl_tracking.cli._policies import export_command, play_command
from rl_tracking.cli._rerunning import rerun_command
from rl_tracking.cli._serving import serve_command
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


main.add_command(compare_command)
main.add_command(diagnose_command)
main.add_command(evaluate_command)
main.add_command(export_command)
main.add_command(import_command)
main.add_command(list_command)
main.add_command(play_command)
main.add_command(playoff_command)
main.add_command(promote_command)
main.add_command(prune_command)
main.add_command(rate_command)
main.add_command(report_command)
main.add_command(rerun_command)
main.add_command(rollback_command)
main.add_command(serve_command)
main.add_command(status_command)
main.add_command(sync_command)
