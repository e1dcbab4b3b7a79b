"""A policy behind MLflow's generic `predict(data, params)`.

The parts of an observation go by name, or are nested as the env does. Over HTTP, a Tuple whose
parts differ in shape needs the names. If other agents act in each row, the input is a list of
dicts, and an agent's action is None in the rows where it waits. The params `state`, `reward` and
`info` have an entry for each row, and `module` is written as `main` or `red=main,blue=old`.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from mlflow import MlflowException
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE

from rl_tracking.errors import ArgumentError, RLTrackingError
from rl_tracking.flavor._format import tensor_name
from rl_tracking.flavor._mlflow_patches import requests_as_given
from rl_tracking.policy import Policy, ServedPolicy, StateNeeded, parse_module
from rl_tracking.runtime import Route, assemble, follow, is_array, leaves, plain

_IN_ROW = Mapping, tuple, list, np.ndarray  # In a column, the last two hold the rows.


class RefusedRequest(MlflowException, ArgumentError):
    """MLflow's server answers 400 and passes the message on only for its own exceptions."""


class PyfuncPolicy:
    """A policy as MLflow's pyfunc: a batch of observations in, a batch of actions out."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._patches = requests_as_given()  # They last as long as a model holds them.
        self._served = lru_cache(16)(
            lambda text: ServedPolicy(policy.with_module(parse_module(text)))
        )
        self._served("")  # Before the server's threads begin, as it may try the policy out

    def get_raw_model(self) -> Policy:
        return self._policy

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> Any:
        try:
            return self._predict(data, params or {})
        except RLTrackingError as error:
            raise RefusedRequest(str(error), INVALID_PARAMETER_VALUE) from None

    def _predict(self, data: Any, params: dict[str, Any]) -> Any:
        module, deterministic = params.get("module") or "", params.get("deterministic", True)
        if not isinstance(module, str) or not isinstance(deterministic, bool | np.bool_):
            raise ArgumentError("The param module takes a text, and deterministic true or false.")
        policy, records = self._policy, _records(data, self._policy.observation_space)
        read = _acting if policy.is_multi_agent else _observation
        try:
            actions, state = self._served(module).act(
                [read(policy.observation_space, record) for record in records],
                state=params.get("state"),
                episode_start=params.get("episode_start"),
                deterministic=bool(deterministic),
                reward=params.get("reward"),
                info=params.get("info"),
            )
        except StateNeeded as error:
            raise ArgumentError(f"{error} {_how_to_begin(records[0], params)}") from None
        tensors = _tensors(policy, actions)
        return tensors if state is None else {"action": tensors, "state": state}


def _records(data: Any, space: Any) -> list[Mapping[Any, Any]]:
    """Each row's inputs by name, from any of MLflow's forms. A space of one part needs no name."""
    parts = {tensor_name(route): leaf for route, leaf in leaves(space)}
    if hasattr(data, "columns"):
        if len(parts) == 1 and not parts.keys() <= set(data.columns):
            data = _unnamed_rows(data, *parts.values())
        else:
            data = {name: _cells(data[name], parts.get(name)) for name in data.columns}
    if not isinstance(data, Mapping):
        rows = _rows(data, "The input")
        nests = _IN_ROW if isinstance(space, Sequence) and len(parts) > 1 else Mapping
        if rows and all(isinstance(row, nests) for row in rows):
            return [_named(row, parts, _IN_ROW) for row in rows]
        if len(parts) > 1:
            raise ArgumentError(f"Give each input under its name as text: {list(parts)}.")
        data = dict.fromkeys(parts, rows)
    named = _named(data, parts, (Mapping, tuple))
    columns = {name: _rows(each, f"The input {name!r}") for name, each in named.items()}
    columns = {name: rows for name, rows in columns.items() if rows}  # Empty for a waiting agent
    sizes = {name: len(rows) for name, rows in columns.items()}
    if len(set(sizes.values())) > 1:
        raise ArgumentError(f"The inputs have different numbers of rows: {sizes}.")
    records = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return [_named(record, parts, _IN_ROW) for record in records]


def _named(given: Any, parts: Mapping[Any, Any], nests: Any) -> dict[Any, Any]:
    if None in parts and len(given) == 1:  # Any name will do for the only input.
        return dict.fromkeys(parts, *given.values())
    found = dict(_flat(given, parts, nests, ""))
    if not found:
        names = "one batch, with no name" if None in parts else f"the names {list(parts)}"
        raise ArgumentError(f"The input takes {names}; got {list(given)}.")
    return found


def _flat(given: Any, parts: Mapping[Any, Any], nests: Any, start: str) -> Iterator[Any]:
    """Names and values. The parts of an observation may be nested in the types `nests`."""
    for key, value in given.items() if isinstance(given, Mapping) else enumerate(given):
        name = f"{start}{key}"
        if name in parts:
            yield name, value
        elif any(str(part).startswith(f"{name}/") for part in parts):
            is_wrapped = isinstance(value, np.ndarray) and not value.ndim  # By MLflow's server
            inner = value.item() if is_wrapped else value
            if isinstance(inner, nests):
                yield from _flat(inner, parts, nests, f"{name}/")
            else:
                yield name, inner


def _rows(values: Any, name: str) -> list[Any]:
    is_scalar = isinstance(values, np.ndarray) and not values.ndim
    if is_scalar or isinstance(values, str | Mapping) or not hasattr(values, "__iter__"):
        raise ArgumentError(f"{name} must be a batch, with an entry for each row.")
    return list(values)


def _unnamed_rows(frame: Any, leaf: Any) -> list[Any]:
    """A DataFrame's row has an observation's numbers, or its one cell has them all."""
    if len(frame.columns) == 1:
        return _cells(frame.iloc[:, 0], leaf)
    return _cells(frame.to_numpy(), leaf)


def _cells(column: Any, leaf: Any) -> list[Any]:
    """As in MLflow's own flavors, a cell may hold an observation's numbers flat."""
    cells = list(column)
    for row, cell in enumerate(cells):
        if is_array(leaf) and np.array(cell, object).size == np.prod(leaf.shape):
            cells[row] = np.reshape(cell, leaf.shape)
    return cells


def _observation(space: Any, record: Mapping[Any, Any], start: Route = ()) -> Any:
    names = [tensor_name(route) for route, _ in leaves(space, start)]
    missing = [name for name in names if name not in record]
    if missing:
        raise ArgumentError(f"Give every input of an observation. These are missing: {missing}.")
    return assemble(space, (record[name] for name in names))


def _acting(spaces: Mapping[Any, Any], record: Mapping[Any, Any]) -> dict[Any, Any]:
    """The observations of the agents that have inputs, since it is their turn."""
    return {
        agent: _observation(space, record, (agent,))
        for agent, space in spaces.items()
        if any(tensor_name(route) in record for route, _ in leaves(space, (agent,)))
    }


def _tensors(policy: Policy, actions: list[Any]) -> Any:
    """The actions by name. An agent that acts only in some rows has None in the others."""
    tensors: dict[str | None, Any] = {}
    for route, leaf in leaves(policy.action_space):
        acts = [not policy.is_multi_agent or route[0] in row for row in actions]
        column = [follow(row, route) if a else None for row, a in zip(actions, acts, strict=True)]
        if all(acts) and is_array(leaf):
            tensors[tensor_name(route)] = np.asarray(column, leaf.dtype)
        elif any(acts):
            tensors[tensor_name(route)] = column
    return tensors.get(None, tensors)


def _how_to_begin(record: Mapping[Any, Any], given: Mapping[str, Any]) -> str:
    inputs = {name: [plain(value)] for name, value in record.items()}
    params: dict[str, Any] = {"episode_start": True, "state": [None]}
    if given.get("module"):
        params["module"] = given["module"]
    info = given.get("info")
    if info is not None:
        params["info"] = plain(info[:1] if isinstance(info, list) else info)
    request = json.dumps({"inputs": inputs.get(None, inputs), "params": params}, default=str)
    return (
        "The reply has an action and a state. Send that state back as the param state at the next "
        "step. In Python, params is the second argument of predict. "
        f"This request begins an episode: {request}"
    )
