"""The way from any process of a Ray job to its driver: Ray's own key-value store.

A result would put items into Tune's logs, an object of Ray dies with its trial, and an actor would
cost every sweep a process. The store needs no credential. Its private names are only here.
The keys lie among the job's exported code, which Ray deletes when the job ends, however it ends.

index/listener/ID/ADDRESS    someone takes what is posted from this address
index/item/FACTS             who posted what, and when
value/FACTS                  the item. It is apart, since on Redis a listing downloads the values.
"""

import sys
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from rl_tracking.errors import ArgumentError
from rl_tracking.rllib import ended_jobs, maker_of_group
from rl_tracking.tracking.media._items import Item, Kind

LARGEST_BACKLOG = 500 * 10**6  # In bytes
_MOST_WAITING = 2000
_JOBS_CLEARED = 50
_NAMESPACE, _PREFIX = b"fun", "FunctionsToRun:{job}:rl_tracking/"


@dataclass(frozen=True)
class PendingItem:
    """An item that waits."""

    key: str
    kind: Kind
    time: float
    size: int
    take: Callable[[], Item | None]  # None if another listener was first
    group: str = ""  # The placement group that it came from. A trial shares one with its runners.
    actor: str = ""

    @classmethod
    def of(cls, item: Item) -> "PendingItem":
        """An item of this very process."""
        return cls(uuid.uuid4().hex, item.kind, item.time, item.size, take=lambda: item)


def is_connected() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _store(action: str, key: str, *arguments: Any, job: str = "", **options: Any) -> Any:
    from ray.experimental import internal_kv

    call = getattr(internal_kv, f"_internal_kv_{action}")
    prefix = _PREFIX.format(job=job or sys.modules["ray"].get_runtime_context().get_job_id())
    return call(f"{prefix}{key}".encode(), *arguments, namespace=_NAMESPACE, **options)


def clear_ended_jobs() -> None:
    """Delete what Ray has kept for a job's detached actor, or what came just as the job ended."""
    for job in ended_jobs()[-_JOBS_CLEARED:]:
        _store("del", "", job=job, del_by_prefix=True)


def own_address() -> tuple[str, str]:
    """This process's placement group and actor, each "" if it has none."""
    context = sys.modules["ray"].get_runtime_context()
    return context.get_placement_group_id() or "", context.get_actor_id() or ""


def own_trials() -> str:
    """The address of all placement groups that this process makes, as Tune does for its trials."""
    return f"made-by-{own_address()[1]}"


@cache
def _makers_trials(group: str) -> str:
    return f"made-by-{maker_of_group(group)}"


class Listener:
    """Tells the job from which addresses it takes items."""

    def __init__(self) -> None:
        self._key = f"index/listener/{uuid.uuid4().hex}"
        self._addresses: set[str] = set()

    def listen_to(self, addresses: set[str]) -> None:
        for address in addresses - self._addresses:
            _store("put", f"{self._key}/{address}", b"1")
        for address in self._addresses - addresses:
            _store("del", f"{self._key}/{address}")
        self._addresses = addresses


def look() -> tuple[set[str], list[PendingItem]]:
    """The addresses that someone listens to, and the items that wait, oldest first."""
    heard, items = set(), []
    for entry in _store("list", "index/"):
        what, _, key = entry.decode().partition("/index/")[2].partition("/")
        if what == "listener":
            heard.add(key.partition("/")[2])
        else:
            group, actor, kind, posted, size, _ = key.split("/")
            take = partial(_take, key)
            items.append(
                PendingItem(
                    key, Kind(kind), float(posted), int(size), take, group=group, actor=actor
                )
            )
    return heard, sorted(items, key=lambda each: each.time)


def _take(key: str) -> Item | None:
    from ray import cloudpickle

    pickled = _store("get", f"value/{key}")
    return cloudpickle.loads(pickled) if discard(key) else None


def discard(key: str) -> bool:
    was_there = bool(_store("del", f"index/item/{key}"))
    _store("del", f"value/{key}")
    return was_there


def require_room(waiting: Sequence[PendingItem], item: Item) -> None:
    size = item.size + sum(each.size for each in waiting)
    if size > LARGEST_BACKLOG or len(waiting) >= _MOST_WAITING:
        raise ArgumentError(
            f"{len(waiting):,} artifacts with {size / 1e6:,.0f} MB still wait to be encoded. Log "
            "less often"
        )


def post(item: Item) -> bool:
    """Leave an item for the driver. False if none takes it from this process."""
    from ray import cloudpickle

    heard, waiting = look()
    group, actor = own_address()
    # A trial may log before Tune tells us that it has started. A notice needs no trial.
    is_heard = bool(heard) and (
        item.kind is Kind.NOTICE
        or not heard.isdisjoint((group, actor))
        or (bool(group) and _makers_trials(group) in heard)
    )
    if not is_heard:
        return False
    # What nobody has claimed may never be taken, so it holds up only its own sender.
    counted = heard | {group or actor}
    require_room([each for each in waiting if counted & {each.group, each.actor}], item)
    facts = group, actor, item.kind.value, repr(item.time), item.size, uuid.uuid4().hex[:8]
    key = "/".join(map(str, facts))
    _store("put", f"value/{key}", cloudpickle.dumps(item))
    _store("put", f"index/item/{key}", b"1")
    # The driver may have ended meanwhile, and deleted what was left.
    return bool(_store("list", "index/listener/")) or not discard(key)
