"""Internal: images, files and the load of a process, on their way from a trial to the driver."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
