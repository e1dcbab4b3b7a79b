"""The end of a live sweep: its playoffs, the delivery of what is left, and its last lines."""

import math
from contextlib import suppress

from rl_tracking.delivery import Session, shell_command
from rl_tracking.playoff._advice import why_no_playoff
from rl_tracking.playoff._lines import closing_lines
from rl_tracking.playoff._plan import Plan
from rl_tracking.playoff._running import Ending, hold_playoffs
from rl_tracking.utils.interrupts import terminable
from rl_tracking.utils.notices import Notices, say
from rl_tracking.utils.secrets import masked
from rl_tracking.utils.text import printable_line

_SENDING_AFTER_SIGTERM_S = 10


def conclude(
    endings: list[Ending],
    status: str,
    plan: Plan,
    session: Session,
    notices: Notices,
    *,
    quiet: bool = False,
) -> None:
    """Hold any playoffs, close the session, and say how each ranking ended."""
    with terminable() as terminated:
        try:
            with notices.guard("holding the playoff"):
                try:
                    if plan.folder and status == "FINISHED":
                        hold_playoffs(endings, plan, session, notices, terminated)
                finally:
                    _settle_the_shortlists(endings, status, plan, notices)
        finally:
            seconds = _SENDING_AFTER_SIGTERM_S if terminated.is_set() else math.inf
            with notices.guard("delivering to MLflow"):
                session.close(quiet=quiet, most_seconds=seconds)
    with notices.guard("summing up"):
        holdings = {holding.other_env: holding for holding in session.holdings}
        for ending in endings:
            if session.destination.host.registry.problem_with(ending.model or "NAME"):
                ending.model = None  # A warning has said where its checkpoints can go.
            for line in closing_lines(ending, holdings.get(ending.top.other_env), plan):
                say(masked(line, notices.secrets))


def _settle_the_shortlists(
    endings: list[Ending], status: str, plan: Plan, notices: Notices
) -> None:
    """Keep those whose playoff can still be played in full, and say how."""
    if plan.folder is None:
        return
    kept = set()
    for ending in endings:
        if ending.is_unfinished and plan.is_saved:
            ending.command = shell_command("playoff", str(plan.folder))
            kept.add(ending.top.key)
        if line := why_no_playoff(ending, status, plan):
            line = printable_line(masked(line, notices.secrets))
            notices.warn(line, f"no playoff {ending.top.key}")
    if status == "FINISHED" or not plan.can_be_restored:
        with suppress(OSError):
            plan.remove_shortlists(kept)
