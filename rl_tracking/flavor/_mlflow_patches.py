"""Has MLflow hand a request to our models as it was given.

MLflow would cut 3.7 to 3 for an integer tensor, refuse float64 for a float32 one, and drop a state.
It also fills in params, and older versions say that `episode_start` is true by default. It has no
hook for any of this, and a loader never sees the object that wraps its model. So we wrap two of its
functions, which pass other models' requests on, until the last of our models is gone.
"""

import inspect
import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from mlflow import __version__, pyfunc
from mlflow.pyfunc import scoring_server
from mlflow.types.schema import AnyType

from rl_tracking.utils.notices import warn

_PARAMS = {"deterministic", "episode_start", "state", "reward", "info", "module"}


def _validate(
    original: Callable[..., Any],
    data: Any,
    params: Any,
    input_schema: Any,
    params_schema: Any,
    flavor: str | None = None,
) -> Any:
    if flavor != __package__ or not isinstance(params, dict | None):
        return original(data, params, input_schema, params_schema, flavor)
    ours = {name: value for name, value in (params or {}).items() if name in _PARAMS}
    unknown = {name: value for name, value in (params or {}).items() if name not in _PARAMS}
    _, defaults = original(data, unknown, None, params_schema, flavor)
    return data, defaults | {"episode_start": None} | ours


def _parse(original: Callable[..., Any], data: Any, metadata: Any, input_schema: Any) -> Any:
    is_ours = metadata.flavors.get("python_function", {}).get("loader_module") == __package__
    if is_ours and input_schema and not isinstance(input_schema.inputs[0].type, AnyType):
        input_schema = None
    return original(data, metadata, input_schema)


class _Patches:
    """MLflow's functions are wrapped while this exists."""

    def __init__(self) -> None:
        self._wrap(pyfunc, "_validate_prediction_input", _validate)
        self._wrap(scoring_server, "_parse_json_data", _parse)

    def _wrap(self, module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(module, name, None)
        wrapped = partial(wrapper, original)
        if not callable(original) or _parameters(original) != _parameters(wrapped):
            warn(
                f"MLflow {__version__} has changed {name}, so it may cast this model's inputs and "
                "drop its state. Install the model's requirements, or use rl_tracking.load_model."
            )
            return
        setattr(module, name, wrapped)
        weakref.finalize(self, _unwrap, module, name, wrapped)

    def __reduce__(self) -> tuple[Any, ...]:
        return requests_as_given, ()  # A copy of a model needs them too.


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _unwrap(module: ModuleType, name: str, wrapped: "partial[Any]") -> None:
    if getattr(module, name, None) is wrapped:  # Else someone has wrapped ours in turn.
        setattr(module, name, wrapped.args[0])


_in_force: weakref.WeakSet[_Patches] = weakref.WeakSet()
_patching = threading.Lock()


def requests_as_given() -> object:
    """Patch MLflow for as long as the result is kept."""
    with _patching:
        patches = next(iter(_in_force), None) or _Patches()
        _in_force.add(patches)
        return patches
