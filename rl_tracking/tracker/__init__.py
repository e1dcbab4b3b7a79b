"""Internal: decides what to record. Runs, scores and the top k become events."""

from rl_tracking.tracker._destination import destination_warnings, resolve_destination
from rl_tracking.tracker._links import detach_forgotten, link_checkpoint
from rl_tracking.tracker._objective import TuneObjective
from rl_tracking.tracker._options import TrackingOptions, checked_options
from rl_tracking.tracker._packing import SweepPacker
from rl_tracking.tracker._provenance import (
    Provenance,
    launch_for_the_cluster,
    provenance,
)
from rl_tracking.tracker._run import run_name
from rl_tracking.tracker._save_time import SaveTime
from rl_tracking.tracker._sink import EventSink
from rl_tracking.tracker._state import SweepState
from rl_tracking.tracker._top_k import ShortlistFor, TopK
from rl_tracking.tracker._tracker import Tracker, now_ms, recall_secrets
from rl_tracking.tracker._trial import CheckpointRef, Counters, TrialInfo, TrialState, iteration_of

__all__ = [
    "CheckpointRef",
    "Counters",
    "EventSink",
    "Provenance",
    "SaveTime",
    "ShortlistFor",
    "SweepPacker",
    "SweepState",
    "TopK",
    "Tracker",
    "TrackingOptions",
    "TrialInfo",
    "TrialState",
    "TuneObjective",
    "checked_options",
    "destination_warnings",
    "detach_forgotten",
    "iteration_of",
    "launch_for_the_cluster",
    "link_checkpoint",
    "now_ms",
    "provenance",
    "recall_secrets",
    "resolve_destination",
    "run_name",
]
