"""Internal: the end of a live sweep. Its shortlists play, and a few lines give the outcome."""

from rl_tracking.playoff._advice import why_no_playoff
from rl_tracking.playoff._lines import closing_lines, opening_line
from rl_tracking.playoff._plan import Plan
from rl_tracking.playoff._running import Ending, hold_playoffs

__all__ = ["Ending", "Plan", "closing_lines", "hold_playoffs", "opening_line", "why_no_playoff"]
