"""What the journal holds. Sending an event again changes nothing in MLflow.

These fields are a stored format: a change that an older release would misread needs a new
`FORMAT_VERSION`. `run` is our own key for a run, since the server picks run ids.
"""

import json
from dataclasses import dataclass, field, fields
from typing import Any

FORMAT_VERSION = 1


@dataclass
class Start:
    """A run begins, or with `resumed` goes on after `Tuner.restore`."""

    run: str
    time_ms: int
    name: str
    parent: str | None = None
    resumed: bool = False
    mode: str = "max"


@dataclass
class Log:
    run: str
    time_ms: int
    step: int
    metrics: dict[str, float]


@dataclass
class Annotate:
    run: str
    tags: dict[str, str] = field(default_factory=dict)
    params: dict[str, str] = field(default_factory=dict)


@dataclass
class Best:
    """A sweep has a new best score, which `tags` describe."""

    run: str
    time_ms: int
    step: int
    score: float
    tags: dict[str, str]


@dataclass
class End:
    run: str
    time_ms: int
    status: str


@dataclass
class Upload:
    """The contents of a staged folder go into the run's artifacts."""

    run: str
    staged: str


@dataclass
class Register:
    """A staged checkpoint becomes a version. With `stage`, it is the sweep's best so far."""

    run: str
    staged: str
    key: str
    sweep: str
    model: str | None  # None: named after the experiment
    path: str
    tags: dict[str, str]
    description: dict[str, Any]
    keep: int | None
    stage: str | None


@dataclass
class Illustrate:
    """Pictures are drawn from what the run holds."""

    run: str
    subject: str  # "sweep" or "actions"


RunEvent = Start | Log | Annotate | Best | End
FileEvent = Upload | Register | Illustrate
Event = RunEvent | FileEvent

# Each lane has its own files, cursor and thread, so that uploads never hold metrics up.
LANES = ("runs", "files")
_TYPES = {kind.__name__: kind for kind in Event.__args__}


def lane_of(event: Event) -> str:
    return "files" if isinstance(event, FileEvent) else "runs"


def encode(event: Event) -> bytes:
    record = {"event": type(event).__name__, **vars(event)}
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> Event:
    """Raises ValueError for a line that is no event."""
    try:
        record = json.loads(line)
        kind = _TYPES[record["event"]]
        event: Event = kind(**{f.name: record[f.name] for f in fields(kind) if f.name in record})
    except (KeyError, TypeError) as error:
        raise ValueError(f"no event: {error!r}") from error
    return event
