"""What the journal holds. Sending an event again changes nothing in MLflow.

These fields are a stored format: a change that an older release would misread needs a new
`FORMAT_VERSION`. `run` is our own key for a run, since the server picks run ids.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field, fields
from types import UnionType
from typing import Any, get_args, get_origin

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
    """A sweep has a new best score, which `tags` event_text."""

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
    seal: list[int] | None = None  # Shows whether the files were rewritten; see `_staging.py`.
    size: int | None = None  # Their bytes, which an interrupted copy of the journal lacks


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
_OPENING = b'{"event":"'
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
        event: Event = from_record(_TYPES[record["event"]], record)
    except (KeyError, TypeError) as error:
        raise ValueError(f"no event: {error!r}") from error
    # These become part of a query and of a path.
    if not (event.run.isalnum() and getattr(event, "staged", "none").isalnum()):
        raise ValueError("no event: its run or its folder has no key of ours")
    return event


def from_record(kind: Any, record: dict[str, Any]) -> Any:
    """The dataclass with a record's values. Raises TypeError for one that has the wrong type."""
    known = [each for each in fields(kind) if each.name in record]
    if wrong := [each.name for each in known if not _fits(record[each.name], each.type)]:
        raise TypeError(f"wrong {', '.join(wrong)}")
    return kind(**{each.name: record[each.name] for each in known})


def _fits(value: Any, kind: Any) -> bool:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return any(_fits(value, option) for option in arguments)
    if origin and isinstance(value, origin):
        items = value.values() if isinstance(value, dict) else value
        one_of_each_type = {type(item): item for item in items}.values()
        return all(_fits(item, arguments[-1]) for item in one_of_each_type)
    return kind is Any or type(value) is kind or (kind is float and type(value) is int)


def salvage(line: bytes) -> list[Event]:
    """The whole events in a damaged line. Damage to a line's end joins it with the next."""
    events = []
    for piece in line.split(_OPENING)[1:]:
        with suppress(ValueError):
            events.append(decode(_OPENING + piece.rstrip(b"\0\n")))
    return events


def opening(*kinds: type) -> tuple[bytes, ...]:
    """How the lines of these events begin, for reading past the others quickly."""
    return tuple(_OPENING + kind.__name__.encode() + b'"' for kind in kinds)
