"""Internal: the end of a live sweep. Its shortlists play, and a few lines give the outcome."""

from rl_tracking.playoff._finale import Finale, finish_playoff
from rl_tracking.playoff._plan import PlayoffTerms

__all__ = ["Finale", "PlayoffTerms", "finish_playoff"]
