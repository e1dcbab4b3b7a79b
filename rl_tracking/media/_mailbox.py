"""The way from any process of a Ray job to its driver: Ray's own key-value store.

It needs no credential and no further process, and an item outlives the process that posted it.
A key says who posted what, and when, so listing the keys is cheap.
"""

import sys
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rl_tracking.errors import ArgumentError
from rl_tracking.media._items import Item, Kind

LARGEST_BACKLOG = 500 * 10**6  # In bytes
_MOST_WAITING = 2000
_NAMESPACE = b"rl_tracking"
_LISTENER = "listener"


@dataclass(frozen=True)
class Parcel:
    """An item that waits."""

    key: str
    group: str  # The placement group that it came from. A trial shares one with its runners.
    actor: str
    kind: Kind
    time: float
    size: int
    take: Callable[[], Item | None]  # None if another listener was first

    @classmethod
    def of(cls, item: Item) -> "Parcel":
        """An item of this very process."""
        return cls(uuid.uuid4().hex, "", "", item.kind, item.time, item.size, lambda: item)


def is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _store(action: str, key: str, *arguments: Any) -> Any:
    from ray.experimental import internal_kv

    call = getattr(internal_kv, f"_internal_kv_{action}")
    job = sys.modules["ray"].get_runtime_context().get_job_id()
    return call(f"{job}/{key}".encode(), *arguments, namespace=_NAMESPACE)


def own_address() -> tuple[str, str]:
    """This process's placement group and actor, each "" if it has none."""
    context = sys.modules["ray"].get_runtime_context()
    return context.get_placement_group_id() or "", context.get_actor_id() or ""


def listen() -> Callable[[], object]:
    """Tell the job that someone takes items, until the returned function is called."""
    _store("put", key := f"{_LISTENER}/{uuid.uuid4().hex}", b"1")
    return partial(_store, "del", key)


def look() -> tuple[bool, list[Parcel]]:
    """Whether anyone listens, and the parcels that wait, oldest first."""
    keys = [key.decode().partition("/")[2] for key in _store("list", "")]
    parcels = []
    for key in keys:
        if not key.startswith(_LISTENER):
            group, actor, kind, posted, size, _ = key.split("/")
            take = partial(_take, key)
            parcels.append(Parcel(key, group, actor, Kind(kind), float(posted), int(size), take))
    return len(parcels) < len(keys), sorted(parcels, key=lambda parcel: parcel.time)


def _take(key: str) -> Item | None:
    from ray import cloudpickle

    pickled = _store("get", key)
    return cloudpickle.loads(pickled) if discard(key) else None


def discard(key: str) -> bool:
    return bool(_store("del", key))


def require_room(waiting: Sequence[Parcel], item: Item) -> None:
    size = item.size + sum(parcel.size for parcel in waiting)
    if size > LARGEST_BACKLOG or len(waiting) >= _MOST_WAITING:
        raise ArgumentError(
            f"{len(waiting):,} artifacts with {size / 1e6:,.0f} MB still wait to be encoded. Log "
            "less often"
        )


def post(item: Item) -> bool:
    """Leave an item for the driver. False if none listens."""
    from ray import cloudpickle

    is_heard, waiting = look()
    if is_heard:
        require_room(waiting, item)
        facts = *own_address(), item.kind.value, repr(item.time), item.size, uuid.uuid4().hex[:8]
        _store("put", "/".join(map(str, facts)), cloudpickle.dumps(item))
    return is_heard
