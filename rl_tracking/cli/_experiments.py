"""The commands that take a whole experiment: import, report and diagnose."""

from pathlib import Path
from typing import Any

import click

from rl_tracking.cli._common import (
    FILE,
    echo,
    json_option,
    mode_option,
    print_table,
    secret_option,
    store_options,
    timeout_option,
)
from rl_tracking.errors import ArgumentError, FormatError, NotFoundError
from rl_tracking.utils.notices import warn
from rl_tracking.utils.secrets import masked_uri
from rl_tracking.utils.text import counted, printable_line


def _keep(context: click.Context, parameter: click.Parameter, text: str) -> int | None:
    if text != "all" and not text.isdecimal():
        raise click.BadParameter("give a whole number, or 'all'")
    return None if text == "all" else int(text)


@click.command("import")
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
def import_command(folder: Path, experiment: str, stage: str, timeout: float, **given: Any) -> None:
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
            warn(message)

    experiments = find_experiments(folder.expanduser(), left_out)
    client = connect(given["tracking_uri"], given["registry_uri"], create=True)
    context.with_resource(environment(request_timeout(timeout)))
    all_well = True
    for place, (path, trial_folders) in enumerate(experiments.items(), 1):
        try:
            went_well, message = import_experiment(
                path, trial_folders, client, options, timeout=timeout, left_out=left_out
            )
        except (FormatError, ArgumentError, OSError) as error:
            went_well, message = False, f"not imported. {error}"
        line = f"[{place}/{len(experiments)}] {path.name}: {message}"
        echo(line, err=not went_well)
        all_well &= went_well
    if not all_well:
        raise SystemExit(1)


@click.command("report")
@click.argument("experiment")
@click.option(
    "--output", "-o", type=FILE, default="report.html", show_default=True, help="The page to write."
)
@click.option("--sweep", metavar="NAME", help="Only this sweep, by its run's name or id.")
@click.option("--metric", metavar="KEY", help="Draw and rank by this metric instead of the score.")
@mode_option(help="Whether high or low is best. [default: as in training; max with --metric]")
@store_options
def report_command(
    experiment: str,
    output: Path,
    sweep: str | None,
    metric: str | None,
    mode: str | None,
    tracking_uri: str | None,
    registry_uri: str | None,
) -> None:
    """Write what to deploy, which configuration won, and the curves as one HTML page."""
    from rl_tracking.report import render_page
    from rl_tracking.store import connect

    if not output.parent.is_dir():
        raise NotFoundError(f"There is no folder {output.parent}. Create it, or change --output.")
    client = connect(tracking_uri, registry_uri)
    given = {"tracking_uri": tracking_uri, "registry_uri": registry_uri}
    uris = {name: uri for name, uri in given.items() if uri and masked_uri(uri) == uri}
    page = render_page(client, experiment, sweep=sweep, metric=metric, mode=mode, uris=uris)
    output.write_text(page, "utf-8", "backslashreplace")
    echo(f"Wrote {output}")


@click.command("diagnose")
@click.argument("experiment")
@click.option("--sweep", metavar="NAME", help="Only this sweep, by its run's name or id.")
@json_option
@store_options
def diagnose_command(
    experiment: str,
    sweep: str | None,
    as_json: bool,
    tracking_uri: str | None,
    registry_uri: str | None,
) -> None:
    """Say why an experiment's runs do not learn, or why they died.

    It exits with 3 if there is a finding.
    """
    from rl_tracking.report import diagnosis
    from rl_tracking.store import connect

    table, trials = diagnosis(connect(tracking_uri, registry_uri), experiment, sweep)
    failed = [trial for trial in trials if trial.status == "FAILED"]
    if as_json:
        print_table(table, as_json)
        if failed:
            warn(f"{counted(len(failed), 'trial')} failed. Without --json, this shows why.")
    else:
        for row in table.itertuples():
            _echo_entry(f"{row.trial}: {row.kind} at step {row.step:,}", str(row.message))
        for trial in failed:
            _echo_entry(f"{trial.name}: failed", trial.cause or "Its error was not logged.")
        sick = f"Findings in {table['run_id'].nunique()} of" if len(table) else "No finding in"
        echo(
            f"{sick} {counted(len(trials), 'trial')}{f'; {len(failed)} failed' if failed else ''}."
        )
    if len(table):
        raise SystemExit(3)


def _echo_entry(heading: str, text: str) -> None:
    echo(f"{printable_line(heading)}\n  {printable_line(text)}\n")
