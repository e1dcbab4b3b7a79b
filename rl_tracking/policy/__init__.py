"""An RLlib checkpoint's module and connector pipelines, turned into actions.

Importing this package is cheap: Ray and torch are imported when a checkpoint is loaded.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
