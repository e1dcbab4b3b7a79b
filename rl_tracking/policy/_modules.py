"""Rebuild a checkpoint's RLModule as an env runner holds it: for inference only."""

import logging
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any
from zlib import crc32

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule

from rl_tracking.errors import CheckpointError
from rl_tracking.policy._layout import CONSTRUCTOR, MODULE_STATE, MODULES
from rl_tracking.policy._pickles import read, read_state
from rl_tracking.rllib import bare_inference_of

_nn = torch.nn
_LAYERS_OF_ONE_DTYPE = _nn.Linear, _nn.Conv1d, _nn.Conv2d, _nn.Conv3d, _nn.RNNBase, _nn.RNNCellBase


def load_module(checkpoint: Path, multi_agent: bool, only: Collection[str] | None = None) -> Any:
    """The module; for several agents, the one that holds them all, or `only` some."""
    root = checkpoint / MODULES
    if not multi_agent:
        module = _build(read(root / DEFAULT_MODULE_ID / CONSTRUCTOR))
        _restore(module, root / DEFAULT_MODULE_ID)
        return module

    stored = read(root / CONSTRUCTOR)
    _, options = stored["ctor_args_and_kwargs"]
    # Each module's own file has its class; the list in the root may name a learner's wrapper.
    specs = {
        module_id: _spec(root / module_id)
        for module_id, spec in options["rl_module_specs"].items()
        if not spec.learner_only and (only is None or module_id in only)
    }
    modules = _build(stored, rl_module_specs=specs)
    for module_id in specs:
        _restore(modules[module_id], root / module_id)
    return modules


def weights_id(module: Any) -> int:
    """Marks a state as this module's. It is a checksum of a sample from each of the weights."""
    if hasattr(module, "items"):
        return sum(weights_id(each) for _, each in module.items()) % 2**32
    number = 0
    for weight in getattr(module, "state_dict", dict)().values():
        with suppress(AttributeError, RuntimeError, TypeError, ValueError):  # Sparse, or no tensor
            sample = weight.flatten()[:: weight.numel() // 1000 + 1]
            number = crc32(sample.double().numpy().tobytes(), number)
    return number


def inference_method(module: Any) -> Any:
    """The fastest method that infers. Our modules are in eval mode already."""
    if type(module).forward_inference is TorchRLModule.forward_inference:
        return bare_inference_of(module)
    return module.forward_inference


def _build(stored: dict[str, Any], **overrides: Any) -> Any:
    arguments, options = stored["ctor_args_and_kwargs"]
    if "inference_only" in options:
        overrides["inference_only"] = True
    # RLModule's constructor warns about an argument that it passes itself.
    logger = logging.getLogger("ray._common.deprecation")
    logger.addFilter(_is_not_about_module_config)
    try:
        module = stored["class"](*arguments, **{**options, **overrides})
    finally:
        logger.removeFilter(_is_not_about_module_config)
    if isinstance(module, torch.nn.Module):
        module.eval()  # Else every forward pass switches it there and back.
    return module


def _is_not_about_module_config(record: logging.LogRecord) -> bool:
    return "RLModuleConfig" not in record.getMessage()


def _spec(folder: Path) -> Any:
    stored = read(folder / CONSTRUCTOR)
    _, options = stored["ctor_args_and_kwargs"]
    names = ("observation_space", "action_space", "model_config", "catalog_class")
    return RLModuleSpec(
        module_class=stored["class"],
        inference_only=True,
        **{name: options.get(name) for name in names},
    )


def _restore(module: Any, folder: Path) -> None:
    state = read_state(folder, MODULE_STATE)
    try:
        module.set_state(state)
    except Exception as error:
        raise CheckpointError(
            f"The weights in {folder} do not fit {type(module).__name__}; "
            f"has the class changed since training? {error}"
        ) from error
    for layer in module.modules() if isinstance(module, torch.nn.Module) else ():
        if isinstance(layer, _LAYERS_OF_ONE_DTYPE):
            _TakePrecision(layer)


class _TakePrecision:
    """Gives a layer the precision of its first input.

    A checkpoint does not say that a callback had called `half()`: its weights are always float32.
    """

    def __init__(self, layer: Any) -> None:
        self._hook = layer.register_forward_pre_hook(self)

    def __call__(self, layer: Any, inputs: tuple[Any, ...]) -> None:
        is_float = inputs and torch.is_tensor(inputs[0]) and inputs[0].is_floating_point()
        if is_float and not torch.is_autocast_enabled("cpu"):
            layer.to(inputs[0].dtype)
        self._hook.remove()
