"""MLflow tracking and a model registry for Ray RLlib and Tune.

The names in `__all__` are the public API. Every submodule is internal and may change.
"""

import re
from importlib import import_module
from pathlib import Path

__version__ = "0.2.0"

# The names in `__init__.pyi` are imported on first use: Ray, torch and MLflow each take seconds,
# and most programs need only some. An exported policy runs where not even lazy_loader is installed.
_STUB = Path(__file__).with_suffix(".pyi").read_text("utf-8")
_HOMES = {name: home for home, name in re.findall(r"from (\.\w+) import (\w+)", _STUB)}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    return found


def __dir__() -> list[str]:
    return list(__all__)
