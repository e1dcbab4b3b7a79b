"""From a compiled policy to an ONNX graph."""

import io
import logging
import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import onnx
import torch

from rl_tracking import __version__
from rl_tracking.errors import CheckpointError
from rl_tracking.export._counters import require_no_counter
from rl_tracking.export._guard import refuse_nan, refuse_outsiders
from rl_tracking.export._tracing import Traceable
from rl_tracking.policy import CompiledPolicy, check_state

# The oldest that torch's exporter writes, so that the most runtimes read them.
OPSET, _IR_VERSION = 18, 8
_EXAMPLE_ROWS = 7  # Unlike 0 and 1, torch does not take this size for a constant.
_LIBRARIES = re.compile(r"/(site-packages|lib/python[\d.]+|rl_tracking/(export|policy))/|^<(?!ipy)")
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def build_graph(compiled: CompiledPolicy) -> Any:
    """The ONNX model. An error names the module that is in the way, and why."""
    runner = compiled.runner
    signature, name = runner.signature, type(runner.module).__name__
    names = signature.input_names + signature.output_names
    if twice := sorted({each for each in names if names.count(each) > 1}):
        raise CheckpointError(f"two parts of its spaces would both be named {twice[0]!r}")
    if not isinstance(runner.module, torch.nn.Module):
        raise CheckpointError(f"the module {name} is not a torch module")
    inputs = tuple(map(torch.from_numpy, runner.example(_EXAMPLE_ROWS)))
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs),)
    try:
        check_state(runner)  # This first step also lets a module set itself up.
        require_no_counter(compiled)
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                Traceable(compiled).eval(),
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
    for node in _nodes(model.graph):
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


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _restore_names(graph: Any, names: list[str]) -> None:
    """Undo torch's renaming of an input that is also an output, such as a constant state."""
    wanted = {value.name: name for value, name in zip(graph.input, names, strict=True)}
    for value in graph.input:
        value.name = wanted[value.name]
    for node in _nodes(graph):
        node.input[:] = [wanted.get(name, name) for name in node.input]


def _tidy(model: Any) -> None:
    """Name the batch axis, and drop torch's notes, which have the paths of this machine."""
    graph = model.graph
    del graph.value_info[:]
    for part in (model, graph, *_nodes(graph), *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]
        part.ClearField("doc_string")
    for value in (*graph.input, *graph.output):
        for axis in value.type.tensor_type.shape.dim[:1]:
            axis.dim_param = "batch"
    model.ir_version = _IR_VERSION
    model.producer_name, model.producer_version = "rl_tracking", __version__
    onnx.checker.check_model(model)
