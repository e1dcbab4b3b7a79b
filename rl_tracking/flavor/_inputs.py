"""Lets pyfunc take float64, lists and DataFrames.

MLflow holds input to a tensor signature's exact dtype before a model sees it, and has no hook for
converting it. A looser signature would lose the shapes that servers and registries read. So we wrap
MLflow's check, for our own models alone.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np


@cache
def accept_any_numbers() -> None:
    from mlflow import pyfunc

    if (check := vars(pyfunc).get("_enforce_schema")) is None:
        return

    def convert_and_check(data: Any, schema: Any, flavor: str | None = None, **more: Any) -> Any:
        if flavor == __package__ and schema.is_tensor_spec():
            with suppress(LookupError, TypeError, ValueError):  # MLflow then says what is wrong.
                data = _as_tensors(data, schema)
        return check(data, schema, flavor, **more)

    vars(pyfunc)["_enforce_schema"] = convert_and_check


def _as_tensors(data: Any, schema: Any) -> Any:
    if not schema.has_input_names():
        return _as_tensor(data, schema.inputs[0])
    if isinstance(data, list) and data and isinstance(data[0], Mapping):
        data = {name: [row[name] for row in data] for name in data[0]}
    if not hasattr(data, "keys") and len(schema.inputs) == 1:
        data = {schema.inputs[0].name: data}
    return {**data} | {spec.name: _as_tensor(data[spec.name], spec) for spec in schema.inputs}


def _as_tensor(values: Any, spec: Any) -> Any:
    if hasattr(values, "iloc"):  # A row has an observation's numbers, or a cell has them all.
        array = np.array(values.to_numpy().tolist()).reshape(len(values), *spec.shape[1:])
    else:
        array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError
    with np.errstate(invalid="ignore"):
        converted = array.astype(spec.type, copy=False)
    return converted if spec.type.kind == "f" or np.array_equal(converted, array) else array
