"""Internal: the end of a live sweep. Its shortlists play, and a few lines give the outcome."""

from rl_tracking.playoff._ending import conclude
from rl_tracking.playoff._later import finish_playoff, save_for_later
from rl_tracking.playoff._lines import opening_line
from rl_tracking.playoff._plan import Plan
from rl_tracking.playoff._running import Ending
from rl_tracking.playoff._terms import PlayoffTerms

__all__ = [
    "Ending",
    "Plan",
    "PlayoffTerms",
    "conclude",
    "finish_playoff",
    "opening_line",
    "save_for_later",
]
