"""Internal: the end of a live sweep. Its shortlists play, and a few lines give the outcome."""

from rl_tracking.playoff._finale import Finale
from rl_tracking.playoff._later import finish_playoff
from rl_tracking.playoff._terms import PlayoffTerms

__all__ = ["Finale", "PlayoffTerms", "finish_playoff"]
