"""What the journal holds. Sending an event again changes nothing in MLflow.

These fields are a stored format: a change that an older release would misread needs a new
`FORMAT_VERSION`. `run` is our own key for a run, since the server picks run ids.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, get_type_hints

from pydantic import TypeAdapter
from pydantic_core import to_json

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
    """A run's metrics at one step."""

    run: str
    time_ms: int
    step: int
    metrics: dict[str, float]


@dataclass
class Annotate:
    """Tags and params for a run."""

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
    """A run ends with this status."""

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
    model: str | None  # The first env's; None: named after the experiment
    path: str
    tags: dict[str, str]
    description: dict[str, Any]
    keep: int | None
    stage: str | None
    seal: list[int] | None = None  # Shows whether the files were rewritten; see `_staging.py`.
    size: int | None = None  # Their bytes, which an interrupted copy of the journal lacks
    other_env: str | None = None  # Its env, if not the sweep's first. `sweep` is then that env's.
    params: dict[str, str] = field(default_factory=dict)  # Those that its weights were trained with
    # What the driver knows of the secrets in its files; see `utils.secrets.Clues`.
    clues: dict[str, list[str]] = field(default_factory=dict)


@dataclass
class Confirm(Register):
    """A playoff's verdict. It registers the best of the sweep's own, and the winner takes `stage`.

    It is an event of its own, so an older release reports it instead of misreading it.
    """

    # By a checkpoint's key, the tags of its score and its place. `rival_key` gives the rival's.
    standings: dict[str, dict[str, str]] = field(default_factory=dict)
    rival: int | None = None  # The number of a registered version that also played
    sweeps_best: float | None = None  # The sweep's best score from training


@dataclass
class Illustrate:
    """A request for pictures of what a run holds."""

    run: str
    subject: str  # "sweep" or "actions"


RunEvent = Start | Log | Annotate | Best | End
FileEvent = Upload | Register | Confirm | Illustrate
Event = RunEvent | FileEvent

# Each lane has its own files, cursor and thread, so that uploads never hold metrics up.
LANES = ("runs", "files")
_DECODER = json.JSONDecoder()
_TYPES = {kind.__name__: kind for kind in Event.__args__}


def lane_of(event: Event) -> str:
    return "files" if isinstance(event, FileEvent) else "runs"


def encode(event: Event) -> bytes:
    record = {"event": type(event).__name__, **vars(event)}
    # Python's own encoder takes several times as long for a result's numbers.
    if isinstance(event, Log) and (line := to_json(record)).isascii():
        return line + b"\n"
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> Event:
    """The event on a journal's line. Raises ValueError for a line that is no event."""
    return _event_from(json.loads(line))


def decode_if(line: bytes, *kinds: type) -> Event | None:
    """The event on a line if it is one of these kinds, else None."""
    with suppress(ValueError, KeyError, TypeError):
        record = json.loads(line)
        if issubclass(_TYPES[record["event"]], kinds):
            return _event_from(record)
    return None


def _event_from(record: Any) -> Event:
    try:
        event: Event = from_record(_TYPES[record["event"]], record)
    except (KeyError, TypeError) as error:
        raise ValueError(f"no event: {error!r}") from error
    # These become part of a query and of a path.
    if not (event.run.isalnum() and getattr(event, "staged", "none").isalnum()):
        raise ValueError("no event: its run or its folder has no key of ours")
    return event


def from_record(kind: Any, record: dict[str, Any]) -> Any:
    """The dataclass with a record's values. Raises ValueError or TypeError if they do not fit."""
    values = {
        name: adapter.validate_python(record[name], strict=True)
        for name, adapter in _adapters(kind).items()
        if name in record
    }
    return kind(**values)


@cache
def _adapters(kind: Any) -> dict[str, TypeAdapter[Any]]:
    """One for each field. A dataclass's own takes only JSON text, which refuses lone surrogates."""
    return {name: TypeAdapter(hint) for name, hint in get_type_hints(kind).items()}


def salvage(line: bytes) -> list[Event]:
    """The whole events in a damaged line. Damage to a line's end joins it with the next."""
    events, text, end = [], line.decode(errors="replace"), 0
    for brace in re.finditer(r"\{", text):
        if brace.start() >= end:
            with suppress(ValueError, RecursionError):
                record, after = _DECODER.raw_decode(text, brace.start())
                if text[brace.start() : after].isascii():  # As it was written, so not damaged
                    events.append(_event_from(record))
                    end = after
    return events
