"""`follow`: `predict` with whichever version holds a stage."""

import os
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_tracking.errors import ArgumentError
from rl_tracking.policy import ModuleChoice, Policy
from rl_tracking.runtime import per_row
from rl_tracking.serving._follower import Follower, Loaded
from rl_tracking.serving._source import Following, Registry, VersionId

_forks: list[None] = []  # Those that led to this process. Asking for its id would slow every step.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _forks.append(None))


def follow(
    name: str,
    stage: str,
    *,
    every: float = 10,
    module: ModuleChoice = None,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
) -> "FollowedPolicy":
    """The policy that holds `stage`, now and after each promotion or rollback.

    A thread looks at the registry `every` so many seconds, and loads and tries a new holder before
    that acts. An episode with memory ends on the version that began it. Nothing that goes wrong
    after this call stops the working version. `module` is as for `load_model`.
    """
    return FollowedPolicy(Following.of(name, stage, every, module, tracking_uri, registry_uri))


class _Held(list[Loaded]):
    """Keeps versions loaded. A copy of a state shares them, and a pickle leaves them out."""

    def __deepcopy__(self, memo: object) -> "_Held":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, ()


@dataclass(repr=False, eq=False)
class _State:
    """Each version's own state for the whole batch, and each row's version if they differ."""

    states: dict[VersionId, Any]
    rows: list[VersionId] | None
    held: _Held

    @property
    def version(self) -> int | list[int]:
        """The version that acted last, or a list by row while the rows differ."""
        if self.rows:
            return [each.number for each in self.rows]
        return next(iter(self.states)).number

    def __repr__(self) -> str:
        return f"<policy state of version {self.version}>"


class FollowedPolicy:
    """A policy that tracks its stage. Get one from `follow`. Threads may share it."""

    def __init__(self, following: Following) -> None:
        self._own, self._forks = Follower(following, Registry(following)), len(_forks)
        self._own.start()
        weakref.finalize(self, self._own.close)

    @property
    def _follower(self) -> Follower:
        """A fork has no thread. It begins at its first use, since most forks never act."""
        if self._forks != len(_forks):
            self._forks = len(_forks)
            self._own.resume()
        return self._own

    @property
    def current(self) -> Policy:
        """The plain policy that begins episodes now. It never changes."""
        policy: Policy = self._follower.current.policy
        return policy

    @property
    def version(self) -> int:
        """The number of the version that begins episodes now."""
        return self._follower.current.id.number

    @property
    def uri(self) -> str | None:
        return self.current.uri

    @property
    def problem(self) -> str | None:
        """Why `version` may not be the stage's holder. None if all is well."""
        return self._follower.problem

    @property
    def observation_space(self) -> Any:
        return self.current.observation_space

    @property
    def action_space(self) -> Any:
        return self.current.action_space

    @property
    def is_multi_agent(self) -> bool:
        return self.current.is_multi_agent

    def predict(
        self,
        obs: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        *,
        reward: Any = None,
        info: Any = None,
    ) -> tuple[Any, Any]:
        """As `Policy.predict`. A state's `version` is the one that acts in its episode."""
        follower = self._own if self._forks == len(_forks) else self._follower
        now = follower.current
        if state is None:
            if follower.had_no_memory and now.served.has_memory:
                episode_start = None  # The version before gave no state to pass on.
            action, own = now.policy.predict(
                obs, None, episode_start, deterministic, reward=reward, info=info
            )
            if own is not None:
                state = _State({now.id: own}, None, _Held([now]))
        elif type(state) is not _State:
            raise ArgumentError(
                f"state must be None, or what this policy's predict() last returned; got {state!r}."
            )
        elif state.rows is None and now in state.held:
            action, state.states[now.id] = now.policy.predict(
                obs, state.states[now.id], episode_start, deterministic, reward=reward, info=info
            )
        else:
            step = {"deterministic": deterministic, "reward": reward, "info": info}
            action, state = self._across_versions(now, obs, state, episode_start, step)
        follower.calls.append((obs, reward, info))
        return action, state

    def _across_versions(
        self, now: Loaded, obs: Any, state: _State, episode_start: Any, step: dict[str, Any]
    ) -> tuple[Any, _State | None]:
        """Each row stays with its version until its episode ends.

        Every version that has a row acts on the whole batch, so no state needs to be cut up.
        """
        count = len(now.served.rows(obs)[0])
        before = state.rows or [next(iter(state.states))] * count
        if len(before) != count:
            raise ArgumentError(f"The state is of {len(before)} episodes, and obs has {count}.")
        starts = per_row("episode_start", episode_start, count)
        going_on = {each for each, start in zip(before, starts, strict=True) if not start}
        known = {each: self._follower.load(each) for each in going_on}
        owners = [
            known[each] if not start and known[each].served.has_memory else now
            for each, start in zip(before, starts, strict=True)
        ]
        actions, states = {}, {}
        for loaded in dict.fromkeys(owners):
            begins = [
                start or each != loaded.id for each, start in zip(before, starts, strict=True)
            ]
            own = state.states.get(loaded.id)
            actions[loaded], states[loaded.id] = loaded.policy.predict(obs, own, begins, **step)
        state.states, state.held = states, _Held(actions)
        if len(actions) > 1:
            state.rows = [each.id for each in owners]
            return _picked([actions[each] for each in owners]), state
        state.rows = None
        return actions[owners[0]], None if states[owners[0].id] is None else state

    def close(self) -> None:
        """Stop looking. The version that acts now goes on."""
        self._own.close()

    def __enter__(self) -> "FollowedPolicy":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return FollowedPolicy, (self._follower.following,)

    def __repr__(self) -> str:
        return f"FollowedPolicy({self._follower.following}, at version {self.version})"


def _picked(batches: list[Any]) -> Any:
    """A batch of actions that has the first row of the first batch, and so on."""
    first = batches[0]
    if isinstance(first, dict):
        return {key: _picked([each[key] for each in batches]) for key in first}
    if isinstance(first, tuple):
        return tuple(_picked(list(parts)) for parts in zip(*batches, strict=True))
    rows = [each[row] for row, each in enumerate(batches)]
    return rows if isinstance(first, list) else np.array(rows)
