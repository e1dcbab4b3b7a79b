"""MLflow tracking and a model registry for Ray RLlib and Tune.

The names in `__all__` are the public API. Every submodule is internal and may change.
"""

import lazy_loader

__version__ = "0.1.0"

# The names in `__init__.pyi` are imported on first use: Ray, torch and MLflow each take seconds,
# and most programs need only some.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
