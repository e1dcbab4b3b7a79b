"""Internal: events, their journal, and the sender that turns them into MLflow calls."""

from rl_tracking.delivery._session import Session, stores_in_use
from rl_tracking.delivery.journal._destination import Destination, with_password
from rl_tracking.delivery.journal._events import (
    Annotate,
    Best,
    Confirm,
    End,
    Event,
    Illustrate,
    Log,
    Register,
    Start,
    Upload,
)
from rl_tracking.delivery.journal._journal import (
    DamagedHeaderError,
    Journal,
    Sweep,
    default_root,
    find_journals,
    ranking_key,
)
from rl_tracking.delivery.journal._packs import PACK_KEY, StoredPack
from rl_tracking.delivery.journal._rejected import (
    has_damaged_lines,
    successors_of,
    warn_of_no_model,
)
from rl_tracking.delivery.journal._staging import Staged
from rl_tracking.delivery.journal._status import Status, status_of
from rl_tracking.delivery.sender._connection import environment, request_timeout
from rl_tracking.delivery.sender._drain import Drain, Outcome
from rl_tracking.delivery.sender._playoffs import Holding, Rival, RivalRequest

__all__ = [
    "PACK_KEY",
    "Annotate",
    "Best",
    "Confirm",
    "DamagedHeaderError",
    "Destination",
    "Drain",
    "End",
    "Event",
    "Holding",
    "Illustrate",
    "Journal",
    "Log",
    "Outcome",
    "Register",
    "Rival",
    "RivalRequest",
    "Session",
    "Staged",
    "Start",
    "Status",
    "StoredPack",
    "Sweep",
    "Upload",
    "default_root",
    "environment",
    "find_journals",
    "has_damaged_lines",
    "ranking_key",
    "request_timeout",
    "status_of",
    "stores_in_use",
    "successors_of",
    "warn_of_no_model",
    "with_password",
]
