"""A policy as a function of flat arrays, and Stable-Baselines3's `predict` protocol around that.

The first axis of each array is the batch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_tracking.errors import ArgumentError, CheckpointError
from rl_tracking.runtime._spaces import (
    Array,
    Numbers,
    assemble,
    checked,
    checked_parts,
    follow,
    has_nan,
    is_list_of_rows,
    leaves,
)

# A slower way then names the part.
_MISFITS = LookupError, TypeError, ValueError, OverflowError, RuntimeError

EMPTY_BATCH = "The batch of observations is empty."
NO_REWARD = (
    "This policy reads its past rewards. Pass the reward that came with the observation, as "
    "`reward`, at each step but an episode's first."
)
NO_STATE = (
    "This policy has memory, so a step that begins no episode needs the state that predict() last "
    "returned, and not None or another model's. To begin one, pass episode_start=True."
)
NAN_OUTPUT = (
    "The policy computes NaN for this input, so it has no action. Look for an infinite or huge "
    "value in the input. If there is none, training had diverged: use an earlier checkpoint."
)


class Layout:
    """Goes between a space's values and one column for each of its leaves."""

    def __init__(self, space: Any) -> None:
        self.space = space
        self.routes = [route for route, _ in leaves(space)]
        self.arrays = [Array(tuple(leaf.shape), leaf.dtype) for _, leaf in leaves(space)]
        self._leaves = [(route, tuple(leaf.shape), Numbers(leaf)) for route, leaf in leaves(space)]
        self._is_array = self.routes == [()]
        self._places = assemble(space, iter(range(len(self.routes))))

    def names(self, prefix: str) -> list[str]:
        return ["/".join([prefix, *map(str, route)]) for route in self.routes]

    def read(self, given: Any) -> tuple[list[Any], bool]:
        """Checked copies of the columns of one observation or a batch, and whether it was one."""
        if isinstance(given, list) and not self._is_array and is_list_of_rows(self.space, given):
            return self._read_rows(given), True
        try:
            columns, rows = [], None
            for route, shape, numbers in self._leaves:
                column = numbers.of(follow(given, route) if route else given)
                if rows is None and column.shape == shape:
                    columns.append(column[None])
                elif column.shape[1:] == shape and rows == (len(column) if columns else None):
                    rows = len(column)
                    columns.append(column)
                else:
                    break
            else:
                return columns, rows is not None
        except _MISFITS:
            pass
        return checked_parts(self.space, given)[0], True

    def _read_rows(self, rows: list[Any]) -> list[Any]:
        with suppress(*_MISFITS):
            columns = [
                numbers.of([follow(row, r) for row in rows]) for r, _, numbers in self._leaves
            ]
            if [each.shape[1:] for each in columns] == [each.shape for each in self.arrays]:
                return columns
        return self.stack(
            [checked(self.space, row, "observation", n) for n, row in enumerate(rows)]
        )

    def stack(self, rows: Sequence[Any]) -> list[Any]:
        """The columns of values that are known to fit."""
        if self._is_array:
            return [np.array(rows)]
        return [np.array([follow(row, route) for row in rows]) for route in self.routes]

    def nest(self, values: Sequence[Any]) -> Any:
        """The first few of `values`, nested like the space."""
        return values[0] if self._is_array else _filled(self._places, values)

    def row(self, columns: Sequence[Any], index: int) -> Any:
        if self._is_array:
            return columns[0][index]
        return _filled(self._places, [column[index] for column in columns[: len(self.routes)]])

    def rows(self, columns: Sequence[Any]) -> list[Any]:
        if self._is_array:
            return list(columns[0])
        return [self.row(columns, index) for index in range(len(columns[0]))]


def _filled(places: Any, values: Sequence[Any]) -> Any:
    if type(places) is int:
        return values[places]
    if type(places) is dict:
        return {key: _filled(child, values) for key, child in places.items()}
    return tuple(_filled(child, values) for child in places)


@dataclass(frozen=True)
class Signature:
    """The arrays that a policy takes and gives.

    Inputs are the observation, the reward if it is read, and the state. Outputs are the action and
    the next state. A state of zeros begins an episode.
    """

    observation: Layout
    reward: Array | None
    state: list[Array]
    action: Layout

    @property
    def inputs(self) -> list[Array]:
        return [*self.observation.arrays, *filter(None, [self.reward]), *self.state]

    @property
    def input_names(self) -> list[str]:
        reward = ["reward"] if self.reward else []
        return self.observation.names("obs") + reward + self._state_names("state_in")

    @property
    def output_names(self) -> list[str]:
        return self.action.names("action") + self._state_names("state_out")

    def _state_names(self, prefix: str) -> list[str]:
        return [f"{prefix}/{index}" for index in range(len(self.state))]


@dataclass(repr=False, eq=False)
class _State:
    """What `predict` carries from one call to the next."""

    kinds: list[Array]
    arrays: list[Any]
    weights_id: int

    def __repr__(self) -> str:
        return f"<policy state of {len(self.arrays[0])} episode(s)>"


class Predictor:
    """`predict` around `run(inputs, explore)`, which takes and gives a signature's arrays."""

    def __init__(
        self, signature: Signature, run: Callable[[list[Any], bool], list[Any]], weights_id: int = 0
    ) -> None:
        self._weights_id = weights_id
        self._observation, self._action = signature.observation, signature.action
        self._reward, self._state, self._run = signature.reward, signature.state, run
        actions = enumerate(signature.action.arrays)
        self._float_actions = [index for index, array in actions if array.dtype.kind == "f"]

    def predict(
        self,
        obs: Any,
        state: Any,
        episode_start: Any = None,
        explore: bool = False,
        reward: Any = None,
        info: Any = None,
    ) -> tuple[Any, Any]:
        inputs, is_batch = self._observation.read(obs)
        count = len(inputs[0])
        if not count:
            raise ArgumentError(EMPTY_BATCH)
        starts = None if episode_start is None else per_row("episode_start", episode_start, count)
        if info is not None:
            per_row("info", info, count)
        if self._reward:
            rewards = rewards_per_row(reward, count)
            for row, each in enumerate(rewards):
                if each is None and type(state) is _State and not (starts and starts[row]):
                    raise ArgumentError(NO_REWARD)
            inputs.append(np.array([each or 0.0 for each in rewards], self._reward.dtype))
        elif reward is not None:
            rewards_per_row(reward, count)
        if self._state:
            state, arrays = self._recall(state, starts, count)
            inputs += arrays
        else:
            state = None
        try:
            outputs = self._run(inputs, explore)
            for index in self._float_actions:
                require_numbers(outputs[index])
        except CheckpointError:
            if state and any(map(has_nan, arrays)):  # Looking first would slow every step.
                raise ArgumentError("The state has NaN. Begin again with state=None.") from None
            raise
        if state:
            state.arrays = outputs[-len(self._state) :]
        return self._action.nest(outputs) if is_batch else self._action.row(outputs, 0), state

    def state_of(self, rows: list[list[Any] | None]) -> _State:
        """The state that has these arrays in each row, and zeros for None."""
        arrays = [kind.zeros(len(rows)) for kind in self._state]
        for number, row in enumerate(rows):
            for column, array in zip(arrays, row or (), strict=False):
                column[number] = array
        return _State(self._state, arrays, self._weights_id)

    def _recall(self, state: Any, starts: list[Any] | None, count: int) -> tuple[_State, list[Any]]:
        """The state to advance, and its arrays with zeros where an episode starts."""
        if state is not None and not (
            type(state) is _State and len(state.arrays[0]) == count and state.kinds == self._state
        ):
            raise wrong_state(state, count)
        if state is None and starts and not all(each is None or each for each in starts):
            raise ArgumentError(NO_STATE)
        if state is None or (starts and all(starts)):
            state = _State(
                self._state, [array.zeros(count) for array in self._state], self._weights_id
            )
        elif state.weights_id != self._weights_id:
            raise ArgumentError(NO_STATE)
        elif starts and any(starts):
            arrays, rows = [each.copy() for each in state.arrays], np.flatnonzero(starts)
            for each in arrays:
                each[rows] = 0
            return state, arrays
        return state, state.arrays


def require_numbers(output: Any) -> None:
    if has_nan(output):
        raise CheckpointError(NAN_OUTPUT)


def rewards_per_row(given: Any, count: int, by_agent: bool = False) -> list[Any]:
    """For each row None or a float. `by_agent`, it is None or a dict of floats by agent."""
    rows = per_row("reward", given, count)
    for row, value in enumerate(rows):
        if value is None:
            continue
        if not by_agent:
            rows[row] = _reward(value, "reward", row)
        elif isinstance(value, Mapping):
            paid = ((agent, each) for agent, each in value.items() if each is not None)
            rows[row] = {agent: _reward(each, f"reward[{agent!r}]", row) for agent, each in paid}
        else:
            raise ArgumentError(f"reward must be a dict by agent id; got {value!r}.")
    return rows


def _reward(value: Any, name: str, row: int) -> float:
    try:
        number = float(value if isinstance(value, float) else np.asarray(value).item())
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if math.isnan(number):
        raise ArgumentError(f"The {name} in row {row} is {value!r}. It must be one number.")
    return number


def wrong_state(state: Any, count: int) -> ArgumentError:
    return ArgumentError(
        f"state must be None, or what predict() last returned for these {count} "
        f"episode(s); got {state!r}."
    )


def per_row(name: str, given: Any, count: int) -> list[Any]:
    """One value for each row, from one for all or from one for each."""
    if given is None or isinstance(given, int | float | np.generic):
        return [given] * count
    if isinstance(given, Mapping):  # A dict is one value, unless it holds batches by agent.
        if name == "reward" and any(np.ndim(value) for value in given.values()):
            columns = {agent: per_row(name, value, count) for agent, value in given.items()}
            return [{agent: columns[agent][row] for agent in columns} for row in range(count)]
        return [given] * count
    if not isinstance(given, list | tuple) and np.ndim(given) == 0:
        return [given] * count
    if len(given) != count:
        raise ArgumentError(f"{name} has {len(given)} entries for {count} observation(s).")
    return list(given)
