"""Three ways to open a checkpoint's pickles, with errors that name the file or the class.

RLlib's own loader hides a missing class behind a "version mismatch" and builds an empty module.
"""

import io
import pickle
import re
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from rl_tracking.errors import CheckpointError
from rl_tracking.packing import CodeCarrier
from rl_tracking.utils.text import error_text

_BY_VALUE = "<script>"
_HOW_TO_GET_THE_CODE = "Install the code that it was trained with, or put it on PYTHONPATH."


class Absent:
    """Stands in for a class or function that was not imported, and for whatever is built of it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __call__(self, *args: Any, **kwargs: Any) -> "Absent":
        return self

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)

    def __setitem__(self, key: Any, value: Any) -> None: ...

    def extend(self, items: Any) -> None: ...


def _stand_in(module: str, name: str) -> type[Absent]:
    return type(name, (Absent,), {"__module__": module})


def absent_name(value: Any, classes_only: bool = False) -> str | None:
    """The import path that `value` stands in for, or None if it is the real thing."""
    if classes_only and (not isinstance(value, type) or value.__module__ == _BY_VALUE):
        return None
    kind = value if isinstance(value, type) else type(value)
    return f"{kind.__module__}.{kind.__name__}" if issubclass(kind, Absent) else None


def _cpu_device(*_: Any) -> Any:
    import torch

    return torch.device("cpu")


def _cpu_storage(data: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


_ON_CPU = {("torch", "device"): _cpu_device, ("torch.storage", "_load_from_bytes"): _cpu_storage}


class _Complete(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == CodeCarrier.__module__:  # The caller has chosen the code, which may be newer.
            return _stand_in(module, name)
        try:
            return _ON_CPU.get((module, name)) or super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            raise CheckpointError(
                f"The checkpoint needs {module}.{name}, which cannot be imported here ({error}). "
                + _HOW_TO_GET_THE_CODE
            ) from error


def _import_if_there(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        return _stand_in(name, "*")


class _Tolerant(_Complete):
    def find_class(self, module: str, name: str) -> Any:
        if name == "subimport" and "cloudpickle" in module:  # A module that pickled code uses.
            return _import_if_there
        try:
            return super().find_class(module, name)
        except CheckpointError:
            return _stand_in(module, name)


class _Array(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        if _holds_numbers(state[2]):
            super().__setstate__(state)


def _holds_numbers(dtype: Any) -> bool:
    """An array of objects could be given any bytes as its pointers."""
    return isinstance(dtype, np.dtype) and dtype.kind in "biufcSUMm"


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any, *axes: Any) -> Any:
    if not _holds_numbers(dtype):
        return Absent()
    flat = np.frombuffer(data, dtype)
    return (
        flat.reshape(shape).transpose(*axes) if order == "K" else flat.reshape(shape, order=order)
    )


_ARRAY_MAKERS: dict[str, Any] = {
    "_reconstruct": lambda *_: _Array(0),
    "_frombuffer": _from_buffer,
    "scalar": lambda dtype, data: np.frombuffer(data, dtype)[0] if _holds_numbers(dtype) else None,
}
_HARMLESS = re.compile(
    r"collections\.(?:OrderedDict|defaultdict|deque)|gymnasium\.spaces\.[a-z_]+\.[A-Z]\w+"
    r"|numpy\.(?:dtype|bool_?|(?:u?int|float)\d+)"
    r"|numpy\.random\.(?:_pickle\.__(?:bit_)?generator_ctor|_pcg64\.PCG64"
    r"|bit_generator\.(?:__pyx_unpickle_)?SeedSequence)"
)


class _SpacesOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("numpy.") and name in _ARRAY_MAKERS:
            return _ARRAY_MAKERS[name]
        if "." not in name and _HARMLESS.fullmatch(f"{module}.{name}"):
            return super().find_class(module, name)
        if name == "_make_skeleton_class":  # A script's own class, which may have instances here.
            return lambda _, name, *rest: _stand_in(_BY_VALUE, name)
        if name == "_function_setstate":
            return _keep_attributes
        return _stand_in(module, name)


def _keep_attributes(function: Any, state: Any) -> None:
    """Give the stand-in for a function that was pickled by value the attributes of that."""
    if isinstance(function, Absent):
        function.__setstate__(state[0])


def _read(path: Path, unpickler: type[pickle.Unpickler]) -> Any:
    try:
        with path.open("rb") as file:
            return unpickler(file).load()
    except CheckpointError:
        raise
    except FileNotFoundError:
        raise CheckpointError(f"The checkpoint is incomplete: {path} is missing.") from None
    except ImportError as error:  # Code that was pickled by value imports its modules itself.
        raise CheckpointError(
            f"{path} needs code that cannot be imported here ({error}). " + _HOW_TO_GET_THE_CODE
        ) from error
    except Exception as error:  # A pickle calls any code.
        raise CheckpointError(
            f"{path} is damaged, or was written by other releases of Python or Ray. "
            f"{error_text(error)}"
        ) from error


def read(path: Path) -> Any:
    """Everything in the file, with torch's devices and tensors moved to the CPU."""
    return _read(path, _Complete)


def read_tolerantly(path: Path) -> Any:
    """As `read`, with `Absent` for what cannot be imported: a config names far more than we use."""
    return _read(path, _Tolerant)


def read_spaces_only(path: Path) -> Any:
    """Containers, arrays and Gymnasium spaces. The rest is `Absent`, so no code of its runs."""
    return _read(path, _SpacesOnly)


def read_arrays(path: Path) -> Any:
    """As `read_spaces_only`, in either of RLlib's encodings. Its msgpack reader would unpickle."""
    if path.suffix != ".msgpack":
        return read_spaces_only(path)
    from msgpack.fallback import unpackb

    def as_array(item: dict[Any, Any]) -> Any:
        is_array = item.get(b"nd") and item.get(b"kind") == b""
        return np.frombuffer(item[b"data"], item[b"type"]) if is_array else item

    try:
        return unpackb(path.read_bytes(), object_hook=as_array, strict_map_key=False)
    except Exception as error:
        raise CheckpointError(f"{path} cannot be read: {error}") from error


def read_state(folder: Path, stem: str) -> Any:
    """A component's state, in either of the two encodings that RLlib writes."""
    packed = folder / f"{stem}.msgpack"
    if not packed.exists():
        return read(folder / f"{stem}.pkl")
    from ray.rllib.utils.checkpoints import try_import_msgpack

    try:
        return try_import_msgpack(error=True).unpackb(packed.read_bytes(), strict_map_key=False)
    except Exception as error:
        raise CheckpointError(f"{packed} cannot be read: {error}") from error
