"""Internal: decides what to record. Runs, scores and the top k become events."""

from rl_tracking.tracker._links import detach_forgotten, link_checkpoint
from rl_tracking.tracker._options import TrackingOptions, checked_options
from rl_tracking.tracker._tracker import Tracker, new_state
from rl_tracking.tracker._trial import TrialInfo, iteration_of

__all__ = [
    "Tracker",
    "TrackingOptions",
    "TrialInfo",
    "checked_options",
    "detach_forgotten",
    "iteration_of",
    "link_checkpoint",
    "new_state",
]
