"""What a sweep says about a playoff that has no verdict: why, and how to finish it later."""

from rl_tracking.playoff._plan import Plan
from rl_tracking.playoff._running import Ending


def why_no_playoff(ending: Ending, status: str, plan: Plan) -> str | None:
    """The line for a playoff that was planned. None if it has a verdict, or is no news."""
    is_playable = ending.top.shortlist and ending.top.shortlist.is_playable
    if ending.verdict or not (is_playable or plan.is_asked_for):
        return None
    if not ending.top.has_a_best:
        return None  # A warning has said why nothing is registered.
    reason = {"KILLED": "training was interrupted", "FAILED": "training failed"}.get(status)
    line = (
        f"The playoff{f' of {ending.model!r}' if ending.model else ''} has no verdict: "
        f"{reason or ending.failure}. The scores from training stand."
    )
    if ending.fix:
        line += f" {ending.fix}"
    if reason and ending.command and plan.can_be_restored:
        line += " Tuner.restore goes on with its shortlist."
    return f"{line} To finish the playoff, run: {ending.command}" if ending.command else line
