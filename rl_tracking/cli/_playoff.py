"""rl-tracking playoff"""

from pathlib import Path
from typing import Any

import click

from rl_tracking.cli._play_options import env_choice_options, max_steps_option, worker_options


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--budget", type=int, help="The most episodes. [default: as in the sweep]")
@click.option("--timeout", type=float, help="The most seconds. [default: no limit]")
@env_choice_options
@max_steps_option
@worker_options
def command(folder: Path, **changes: Any) -> None:
    """Finish a playoff that was interrupted or ran out of time.

    DIR is the shortlist that the sweep's last lines name. The winner is registered and staged as
    the sweep would have done. The exit code is 1 if there is no verdict again.
    """
    from rl_tracking.playoff import finish_playoff

    given = {name: value for name, value in changes.items() if value is not None}
    if not finish_playoff(folder, given):
        raise SystemExit(1)
