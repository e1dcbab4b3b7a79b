"""Internal: pure rules that read a trial's metrics as they come, and say why it is sick."""

from rl_tracking.health._checkup import Checkup, Point, replay
from rl_tracking.health._findings import (
    FINDINGS_TAG,
    HEALTH_TAG,
    REVISION_TAG,
    Finding,
    findings_from,
    health_tags,
)
from rl_tracking.health._history import History, Settings, is_read
from rl_tracking.health._time import time_spent

__all__ = [
    "FINDINGS_TAG",
    "HEALTH_TAG",
    "REVISION_TAG",
    "Checkup",
    "Finding",
    "History",
    "Point",
    "Settings",
    "findings_from",
    "health_tags",
    "is_read",
    "replay",
    "time_spent",
]
