"""From a compiled policy to an ONNX graph, around what torch's tracer gets wrong.

The graph has only standard operators, and float64 only for float64 spaces or a filter on integers.
"""

import io
import logging
import re
import traceback
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import tree
from torch.overrides import TorchFunctionMode

from rl_tracking import __version__
from rl_tracking.errors import CheckpointError
from rl_tracking.policy._compiled import CompiledPolicy
from rl_tracking.policy.export._guard import nodes_in, refuse_nan, refuse_outsiders
from rl_tracking.utils.text import listed

# The oldest that torch's exporter writes, so that the most runtimes read them.
OPSET, _IR_VERSION = 18, 8
_EXAMPLE_ROWS = 7  # Unlike 0 and 1, torch does not take this size for a constant.
_LIBRARIES = re.compile(r"/(site-packages|lib/python[\d.]+|rl_tracking/policy)/|^<(?!ipy)")
_RANDOM = ("Random", "Bernoulli", "Multinomial")

_NUMBERS = int, float, np.number, np.ndarray, torch.Tensor, list, dict, deque, count
_TORCHS_OWN = vars(torch.nn.Module()).keys()


def build_graph(compiled: CompiledPolicy) -> Any:
    """The ONNX model. An error names the module that is in the way, and why."""
    runner = compiled.runner
    signature, name = runner.signature, type(runner.module).__name__
    names = signature.input_names + signature.output_names
    twice = sorted({each for each in names if names.count(each) > 1})
    if twice:
        raise CheckpointError(f"two parts of its spaces would both be named {twice[0]!r}")
    if not isinstance(runner.module, torch.nn.Module):
        raise CheckpointError(f"the module {name} is not a torch module")
    inputs = tuple(map(torch.from_numpy, runner.example(_EXAMPLE_ROWS)))
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),)
    try:
        runner.check_state()  # This first step also lets a module set itself up.
        _require_no_counter(compiled)
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                _Traceable(compiled).eval(),
                inputs,
                input_names=signature.input_names,
                output_names=signature.output_names,
                dynamic_shapes=shapes,
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
            model = program.model_proto
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"torch cannot trace the module {name}: {_cause(error)}{_place(error)}"
        ) from error
    for node in nodes_in(model.graph):
        if node.op_type.startswith(_RANDOM):
            raise CheckpointError(f"the module {name} draws random numbers for its greedy action")
        if node.domain not in ("", "ai.onnx"):
            raise CheckpointError(f"the module {name} needs {node.op_type}, which ONNX lacks")
    _restore_names(model.graph, signature.input_names)
    refuse_nan(model.graph, len(signature.action.routes))
    refuse_outsiders(model.graph, signature)
    _tidy(model)
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence the exporter. What matters is raised, or found by the check."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)


def _cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    kind, text = type(error).__name__, str(error).strip().partition("\n")[0]
    if "DataDependent" in kind:
        return "it branches on a tensor's value, or asserts one. Use torch.where"
    if "numpy()" in text:
        return "it computes in NumPy. Write that with torch"
    if "static shape" in str(error) or "specialized" in str(error):
        return "it fixes the size of the batch. Use x.shape[0], with no len, int or loop"
    return f"{kind}: {text.rstrip('.')}"


def _place(error: BaseException) -> str:
    """The last line of the user's own code that was running."""
    frames = []
    for each in (error, error.__cause__):
        frames += traceback.extract_tb(each.__traceback__) if each else []
    own = [f for f in frames if not _LIBRARIES.search(f.filename.replace("\\", "/"))]
    return f" (at {Path(own[-1].filename).name}:{own[-1].lineno})" if own else ""


def _restore_names(graph: Any, names: list[str]) -> None:
    """Undo torch's renaming of an input that is also an output, such as a constant state."""
    wanted = {value.name: name for value, name in zip(graph.input, names, strict=True)}
    for value in graph.input:
        value.name = wanted[value.name]
    for node in nodes_in(graph):
        node.input[:] = [wanted.get(name, name) for name in node.input]


def _tidy(model: Any) -> None:
    """Name the batch axis, and drop torch's notes, which have the paths of this machine."""
    graph = model.graph
    del graph.value_info[:]
    for part in (model, graph, *nodes_in(graph), *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]
        part.ClearField("doc_string")
    for value in (*graph.input, *graph.output):
        for axis in value.type.tensor_type.shape.dim[:1]:
            axis.dim_param = "batch"
    model.ir_version = _IR_VERSION
    model.producer_name, model.producer_version = "rl_tracking", __version__
    onnx.checker.check_model(model)


def _require_no_counter(compiled: CompiledPolicy) -> None:
    """Refuse a module unless it can act without knowing the numbers that it changes.

    A graph has them fixed, which may matter only long after the check's episodes.
    """
    before = {place: _listed(value) for place, value in _numbers(compiled).items()}
    compiled.runner.check_state()
    changed = {
        place: value
        for place, value in _numbers(compiled).items()
        if before.get(place) != _listed(value)
    }
    if not changed:
        return
    try:
        for (part, key), value in changed.items():
            setattr(part, key, torch.as_tensor(value).to("meta"))  # It has a shape but no value.
        with _StayUnknown():
            compiled.runner.check_state()
    except Exception as error:
        names = sorted({f"{type(part).__name__}.{key}" for part, key in changed})
        raise CheckpointError(
            f"{listed(names)} changes at each step and may affect the actions, but a graph would "
            "have it fixed. Move it into the module's state"
        ) from error
    finally:
        for (part, key), value in changed.items():
            setattr(part, key, value)


def _numbers(compiled: CompiledPolicy) -> dict[tuple[Any, str], Any]:
    return {
        (part, key): value
        for part in compiled.modules()
        for key, value in (vars(part) | dict(part.named_buffers(recurse=False))).items()
        if isinstance(value, _NUMBERS) and key not in _TORCHS_OWN
    }


def _listed(value: Any) -> str:
    return repr(value.tolist() if hasattr(value, "tolist") else value)


class _StayUnknown(TorchFunctionMode):
    """Fails where a tensor without a value meets a known one. torch ignores some of those."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = [each for each in tree.flatten([args, kwargs]) if isinstance(each, torch.Tensor)]
        changed = args[0] if getattr(func, "__name__", "") == "__setitem__" else result
        is_known = isinstance(changed, torch.Tensor) and not changed.is_meta
        if is_known and any(each.is_meta for each in given):
            raise ValueError(f"{func} reads a number that changes.")
        return result


class _Traceable(torch.nn.Module):
    """The same policy, with workarounds for torch and ONNX Runtime while it is being traced."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, *inputs: Any) -> Any:
        with ExitStack() as undo:
            # Distributions branch on their arguments' values to validate them.
            validate = torch.distributions.Distribution.set_default_validate_args
            undo.callback(validate, vars(torch.distributions.Distribution)["_validate_args"])
            validate(False)
            for scope in _scopes(self.policy):
                if "len" not in scope:
                    scope["len"] = _length
                    undo.callback(scope.pop, "len")
            for layer in self.policy.modules():
                if isinstance(layer, torch.nn.RNNBase):
                    undo.enter_context(layer.register_forward_pre_hook(_with_plain_strides))
                    undo.enter_context(layer.register_forward_hook(_with_three_axes))
                    undo.enter_context(layer.register_forward_hook(_with_nan_kept))
            return self.policy(*inputs)


def _scopes(policy: Any) -> list[dict[str, Any]]:
    """The globals of the policy's classes, other than torch's own."""
    kinds = {base for part in policy.modules() for base in type(part).__mro__}
    own = (kind for kind in kinds if not kind.__module__.startswith("torch."))
    members = (member for kind in own for member in vars(kind).values())
    return [member.__globals__ for member in members if hasattr(member, "__globals__")]


def _length(value: Any) -> Any:
    """`len`, without fixing the size of the batch as it does in RLlib's `free_log_std`."""
    return value.shape[0] if isinstance(value, torch.Tensor) else len(value)


def _with_plain_strides(layer: Any, inputs: Any) -> Any:
    """Make a state contiguous. The tracer's loop over time fails for a view."""

    def plain(state: Any) -> Any:
        layers, _, size = state.shape
        return state.reshape(int(layers), -1, int(size)).clone(
            memory_format=torch.contiguous_format
        )

    return (inputs[0], *(_map(plain, state) for state in inputs[1:]))


def _with_three_axes(layer: Any, inputs: Any, outputs: Any) -> Any:
    """Drop the extra axis that the tracer gives a recurrent state in a batch of any size."""
    sequence, state = outputs
    return sequence, _map(lambda each: each.flatten(0, 1) if each.ndim == 4 else each, state)


def _with_nan_kept(layer: Any, inputs: Any, outputs: Any) -> Any:
    """Pass NaN on. ONNX Runtime's recurrent layers drop it, which would hide a broken sensor."""
    if inputs[0].ndim != 3:
        return outputs
    axis = 0 if layer.batch_first else 1
    given = [inputs[0].transpose(axis, 1), *filter(torch.is_tensor, tree.flatten(inputs[1:]))]
    count = sum(each.isnan().to(each.dtype).sum((0, 2), keepdim=True) for each in given)
    nan = torch.where(count > 0, torch.nan, count)
    sequence, state = outputs
    return sequence + nan.transpose(axis, 1), _map(lambda each: each + nan, state)


def _map(function: Any, state: Any) -> Any:
    """Apply a function to a layer's state, which is a tensor, an LSTM's pair, or None."""
    if isinstance(state, tuple | list):
        return tuple(map(function, state))
    return None if state is None else function(state)
