"""Makes a graph fail on NaN, in any server. ArgMax, Relu and Clip would turn it into an action."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from rl_tracking.runtime import NAN_GUARD

_FLOATS = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE


def refuse_nan(graph: Any, actions: int) -> None:
    """Watch the inputs, each ArgMax and the first `actions` outputs.

    ONNX has no assertion, so a NaN becomes an index that is out of range.
    """
    ends = [*graph.input, *graph.output[:actions]]
    watched = [value.name for value in ends if value.type.tensor_type.elem_type in _FLOATS]
    watched += [node.input[0] for node in graph.node if node.op_type == "ArgMax"]
    if not watched:
        return
    # The first action passes through the guard, so that no runtime drops it as unused.
    action, unguarded = graph.output[0].name, "guard/action"
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [unguarded if name == action else name for name in names]

    def add(kind: str, *inputs: str, **attributes: Any) -> str:
        output = f"guard/{len(graph.node)}"
        graph.node.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    sizes = []
    for name in watched:
        floats = add("Cast", unguarded if name == action else name, to=TensorProto.FLOAT)
        sizes.append(add("ReduceL1", floats, keepdims=0))
    index = add("Cast", add("IsNaN", add("Sum", *sizes)), to=TensorProto.INT64)
    graph.initializer.append(numpy_helper.from_array(np.ones((1, 1), np.int64), "guard/shapes"))
    shape = add("Gather", "guard/shapes", index, name=NAN_GUARD)
    graph.node.append(helper.make_node("Expand", [unguarded, shape], [action]))
