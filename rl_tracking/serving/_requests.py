"""The service's protocol: from a request's body to rows, and from their actions to its reply.

A client's state is a served policy's, with the `version` and `created` of the one that gave it.

For a batch, `action`, `state`, `reward` and `info` are lists by row, and so is `version` while the
rows' versions differ. In `info`, a list of numbers becomes an array.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from rl_tracking.errors import ArgumentError
from rl_tracking.runtime import EMPTY_BATCH, from_json, per_row, plain
from rl_tracking.serving._follower import Follower, Loaded
from rl_tracking.serving._source import VersionId
from rl_tracking.utils.text import listed

_KEYS = ["obs", "state", "episode_start", "deterministic", "reward", "info"]
_FORM = 'Send a JSON object such as {"obs": [0, 0, 0.1, 0]}.'
_BAD_STATE = (
    "The state is not one that this service gave. Send it back as it came, or leave it out to "
    "begin an episode."
)


class Row(NamedTuple):
    observation: Any
    state: Any  # None begins an episode.
    reward: Any
    info: Any
    version: VersionId | None  # The one that began its episode


class Step(NamedTuple):
    """A request."""

    rows: list[Row]
    is_batch: bool
    deterministic: bool


class Acted(NamedTuple):
    action: Any
    state: Any
    version: int


def read_request(body: bytes, follower: Follower) -> Step:
    given = _json_object(body)
    deterministic = given.get("deterministic")
    if not isinstance(deterministic, bool | None):
        raise ArgumentError("deterministic must be true or false.")
    served = follower.current.served
    observations, is_batch = served.rows(from_json(served.observations, given["obs"]))
    if not observations:
        raise ArgumentError(EMPTY_BATCH)

    if is_batch and isinstance(given.get("state"), dict):
        raise ArgumentError("obs is a batch, so state must be a list with an entry for each row.")

    def column(name: str) -> list[Any]:
        return per_row(name, given.get(name), len(observations)) if is_batch else [given.get(name)]

    rows = []
    columns = map(column, ("state", "episode_start", "reward", "info"))
    for observation, state, start, reward, info in zip(observations, *columns, strict=True):
        if not isinstance(start, bool | None):
            raise ArgumentError("episode_start must be true or false.")
        if not isinstance(info, dict | None):
            raise ArgumentError("info must be an object.")
        if start is False and state is None and not follower.had_no_memory:
            raise ArgumentError(
                "This policy has memory, so a step with episode_start false needs the state from "
                "the last reply."
            )
        own = None if start else state
        rows.append(Row(observation, own, reward, info, None if own is None else _version_of(own)))
    return Step(rows, is_batch, deterministic is not False)


def _json_object(body: bytes) -> dict[str, Any]:
    try:
        given = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"The body is not JSON ({error}). {_FORM}") from None
    if not isinstance(given, dict):
        raise ArgumentError(f"The body is no object. {_FORM}")
    unknown = [repr(key) for key in given if key not in _KEYS]
    if unknown:
        raise ArgumentError(f"Unknown key {listed(unknown)}. The keys are {', '.join(_KEYS)}.")
    if "obs" not in given:
        raise ArgumentError(f"The body has no obs. {_FORM}")
    return given


def _version_of(state: Any) -> VersionId:
    marks = state if isinstance(state, dict) else {}
    return VersionId(_whole(marks.get("version"), 2**31), _whole(marks.get("created"), 2**53))


def _whole(number: Any, end: int) -> int:
    """Some clients hold all numbers as floats."""
    if not (type(number) in (int, float) and 0 <= number < end and number % 1 == 0):
        raise ArgumentError(_BAD_STATE)
    return int(number)


class Job(NamedTuple):
    """The rows of one request that one version acts on."""

    loaded: Loaded
    deterministic: bool
    has_state: bool
    rows: list[Row]


def act_on(jobs: list[Job]) -> list[list[Acted] | Exception]:
    """Jobs that are alike share a forward pass. One that fails does not fail the others."""
    alike: dict[tuple[Any, ...], list[int]] = {}
    for number, job in enumerate(jobs):
        alike.setdefault((job.loaded, job.deterministic, job.has_state), []).append(number)
    results: dict[int, list[Acted] | Exception] = {}
    for numbers in alike.values():
        results.update(zip(numbers, _act_together([jobs[n] for n in numbers]), strict=True))
    return [results[number] for number in range(len(jobs))]


def _act_together(jobs: list[Job]) -> list[list[Acted] | Exception]:
    try:
        acted = iter(_act(jobs[0]._replace(rows=[row for job in jobs for row in job.rows])))
    except Exception as error:  # Acting changes nothing here, so each can try again alone.
        return [error] if len(jobs) == 1 else [_act_together([job])[0] for job in jobs]
    return [[next(acted) for _ in job.rows] for job in jobs]


def _act(job: Job) -> list[Acted]:
    rows, (number, created) = job.rows, job.loaded.id
    actions, states = job.loaded.served.act(
        [row.observation for row in rows],
        state=[row.state for row in rows] if job.has_state else None,
        episode_start=[row.state is None for row in rows] if job.has_state else None,
        deterministic=job.deterministic,
        reward=[row.reward for row in rows],
        info=[row.info for row in rows],
    )
    if states is None:
        return [Acted(action, None, number) for action in actions]
    mark = {"version": number, "created": created}
    return [Acted(a, mark | state, number) for a, state in zip(actions, states, strict=True)]


def reply_to(step: Step, acted: list[Acted]) -> dict[str, Any]:
    actions, states, versions = map(list, zip(*acted, strict=True))
    version = versions[0] if len(set(versions)) == 1 else versions
    if not step.is_batch:
        return {"action": _as_json(actions[0]), "state": states[0], "version": version}
    state = states if any(states) else None
    return {"action": list(map(_as_json, actions)), "state": state, "version": version}


def _as_json(action: Any) -> Any:
    """An agent's id may be a tuple, which JSON has no key for."""
    if isinstance(action, Mapping):
        return {str(key): _as_json(part) for key, part in action.items()}
    return plain(action)
