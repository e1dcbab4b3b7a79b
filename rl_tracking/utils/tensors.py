"""The user's tensors as NumPy takes them. This does not import torch."""

import sys
from typing import Any


def without_torch(value: Any) -> Any:
    """A tensor as an array, and any other value as it is.

    NumPy itself refuses a tensor that is on a GPU, has a gradient, or is in bfloat16.
    """
    if not isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return value
    tensor: Any = value
    if tensor.dtype is sys.modules["torch"].bfloat16:
        tensor = tensor.float()
    return tensor.numpy(force=True)
