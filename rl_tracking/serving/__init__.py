"""A policy that follows its stage, and that policy as a Ray Serve application."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
