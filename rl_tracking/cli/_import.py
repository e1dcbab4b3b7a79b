"""rl-tracking import"""

import sys
from pathlib import Path
from typing import Any

import click

from rl_tracking.cli._common import mode_option, secret_option, store_options, timeout_option
from rl_tracking.errors import ArgumentError, FormatError
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import printable


def _show_warning(message: str) -> None:
    # A progress bar redirects sys.stderr to print above itself, and click.echo goes around it.
    print(printable(f"Warning: {masked(message)}"), file=sys.stderr)


def _keep(context: click.Context, parameter: click.Parameter, text: str) -> int | None:
    if text != "all" and not text.isdecimal():
        raise click.BadParameter("give a whole number, or 'all'")
    return None if text == "all" else int(text)


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--experiment", metavar="NAME", required=True, help="The MLflow experiment.")
@click.option(
    "--metric", metavar="KEY", help="The score. [default: evaluation return, else training return]"
)
@mode_option(default="max", show_default=True)
@click.option(
    "--model-name", metavar="NAME", help="The registered model. [default: as --experiment]"
)
@click.option(
    "--keep-top-k",
    metavar="K|all",
    default="5",
    show_default=True,
    callback=_keep,
    help="How many checkpoints of each sweep to register.",
)
@click.option(
    "--stage", default="Staging", show_default=True, help="The stage for the best, or 'none'."
)
@click.option("--include", metavar="GLOB", multiple=True, help="Only these metrics. Repeatable.")
@click.option("--exclude", metavar="GLOB", multiple=True, help="Not these metrics. Repeatable.")
@secret_option
@timeout_option
@store_options
def command(folder: Path, experiment: str, stage: str, timeout: float, **given: Any) -> None:
    """Bring old Tune experiments into MLflow.

    DIR is an experiment's folder, or a folder of them. Importing it again adds only what is new in
    it. The folder is never changed.
    """
    from rl_tracking.delivery import environment, request_timeout
    from rl_tracking.importer import LeftOut, find_experiments, import_experiment
    from rl_tracking.store import connect
    from rl_tracking.tracking import checked_options

    options = checked_options(
        **given | {"include": given["include"] or None},
        experiment_name=experiment,
        stage=None if stage.lower() == "none" else stage,
        offline=True,
    )
    left_out = LeftOut()
    context = click.get_current_context()

    @context.call_on_close  # Also when nothing is found, since this then says why.
    def say_what_is_left_out() -> None:
        for message in left_out.warnings():
            _show_warning(message)

    experiments = find_experiments(folder.expanduser(), left_out)
    client = connect(given["tracking_uri"], given["registry_uri"], create=True)
    context.with_resource(environment(request_timeout(timeout)))
    all_well = True
    for place, (path, trial_folders) in enumerate(experiments.items(), 1):
        try:
            went_well, message = import_experiment(
                path,
                trial_folders,
                client,
                options,
                timeout=timeout,
                left_out=left_out,
                show_warning=_show_warning,
            )
        except (FormatError, ArgumentError, OSError) as error:
            went_well, message = False, f"not imported. {masked(str(error))}"
        line = f"[{place}/{len(experiments)}] {path.name}: {message}"
        click.echo(printable(line), err=not went_well)
        all_well &= went_well
    if not all_well:
        raise SystemExit(1)
