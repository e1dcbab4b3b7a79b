"""Plain values from Tune's pickles, read without importing or running anything that they name.

Only a pickle says which result a class trainable's checkpoint belongs to. Metrics need none.
"""

import pickle
from typing import Any, BinaryIO

from rl_tracking.policy import Absent


class _SafeUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type("Inert", (Absent,), {})


def plain_values(file: BinaryIO) -> Any:
    """Objects come back as bags of their attributes. None if the pickle cannot be read so."""
    try:
        return _SafeUnpickler(file).load()
    except Exception:
        return None
