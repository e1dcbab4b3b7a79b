"""The user's code that travels with a model: finding it, packing it, and importing it elsewhere.

Importing this package imports neither MLflow, Ray nor torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
