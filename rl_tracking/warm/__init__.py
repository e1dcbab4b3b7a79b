"""Training on from a registered version. The driver reads it, and each trial takes its state."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
