"""Makes a graph fail, in any server, on values that it would silently turn into an action."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import count
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from rl_tracking.runtime import NAN_GUARD, Signature, choices, leaves

_FLOATS = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE


def refuse_nan(graph: Any, actions: int) -> None:
    """Watch the inputs, each ArgMax and the first `actions` outputs. ArgMax and Relu hide a NaN."""
    ends = [*graph.input, *graph.output[:actions]]
    watched = [value.name for value in ends if value.type.tensor_type.elem_type in _FLOATS]
    watched += [node.input[0] for node in graph.node if node.op_type == "ArgMax"]
    if watched:
        _fail_if(graph, _add(graph, "IsNaN", _total(graph, watched)), NAN_GUARD)


def refuse_outsiders(graph: Any, signature: Signature) -> None:
    """Watch the inputs that are choices. A lookup would take a negative one from the end."""
    observation, outside = signature.observation, []
    for name, (_, leaf) in zip(observation.names("obs"), leaves(observation.space), strict=True):
        bounds = choices(leaf)
        if bounds:
            first, end = (_constant(graph, np.array(each, np.int64)) for each in bounds)
            given = _add(graph, "Cast", name, to=TensorProto.INT64)
            outside += [
                _add(graph, "Less", given, first),
                _add(graph, "GreaterOrEqual", given, end),
            ]
    if outside:
        _fail_if(graph, _any(graph, outside), "an input is outside its space")


def for_mlflow(model: Any) -> Any:
    """The model with float64 in place of its integer inputs, or itself if it has none.

    MLflow casts a request to the signature's dtypes before the graph sees it, so 3.7 would be 3.
    """
    if all(value.type.tensor_type.elem_type in _FLOATS for value in model.graph.input):
        return model
    served = deepcopy(model)
    graph, changed = served.graph, []
    for value in graph.input:
        tensor = value.type.tensor_type
        if tensor.elem_type not in _FLOATS:
            exact = _new_name(graph)
            _rename(graph, value.name, exact)
            cast = helper.make_node("Cast", [value.name], [exact], to=tensor.elem_type)
            graph.node.insert(0, cast)
            again = _add(graph, "Cast", exact, to=TensorProto.DOUBLE)
            changed.append(_add(graph, "Not", _add(graph, "Equal", again, value.name)))
            tensor.elem_type = TensorProto.DOUBLE
    _fail_if(graph, _any(graph, changed), "an integer input has a fraction or is out of range")
    return served


def _fail_if(graph: Any, condition: str, reason: str) -> None:
    """ONNX has no assertion, so the condition becomes an index that is out of range."""
    # The first action passes through the guard, so that no runtime drops it as unused.
    action, unguarded = graph.output[0].name, _new_name(graph)
    _rename(graph, action, unguarded)
    index = _add(graph, "Cast", condition, to=TensorProto.INT64)
    shape = _add(graph, "Gather", _constant(graph, np.ones((1, 1), np.int64)), index, name=reason)
    graph.node.append(helper.make_node("Expand", [unguarded, shape], [action]))


def _any(graph: Any, flags: list[str]) -> str:
    return _add(graph, "Cast", _total(graph, flags), to=TensorProto.BOOL)


def _total(graph: Any, names: list[str]) -> str:
    floats = [_add(graph, "Cast", name, to=TensorProto.FLOAT) for name in names]
    return _add(graph, "Sum", *[_add(graph, "ReduceL1", each, keepdims=0) for each in floats])


def _add(graph: Any, kind: str, *inputs: str, **attributes: Any) -> str:
    output = _new_name(graph)
    graph.node.append(helper.make_node(kind, inputs, [output], **attributes))
    return output


def _constant(graph: Any, array: Any) -> str:
    name = _new_name(graph)
    graph.initializer.append(numpy_helper.from_array(array, name))
    return name


def _new_name(graph: Any) -> str:
    taken = {name for node in graph.node for name in node.output}
    taken |= {each.name for each in graph.initializer}
    names = (f"guard/{number}" for number in count())
    return next(name for name in names if name not in taken)


def _rename(graph: Any, old: str, new: str) -> None:
    for node in nodes_in(graph):
        for names in (node.input, node.output):
            names[:] = [new if name == old else name for name in names]


def nodes_in(graph: Any) -> Iterator[Any]:
    """A graph's nodes, and those of the graphs inside them."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_in(attribute.g)
