"""Keeps TopK from an empty batch, on which older runtimes divide by zero.

Their kernel does take a tensor that is empty after its axis. So [0, 5] is reshaped to [1, 5, 0], and [3, 5] to
[3, 5, 1], which copies nothing. The results are then cut back to the input's batch, and lose the extra axis.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from ort_lite.graphs._model.document import Document

_OLDEST_OPSET_FOR_RESHAPE = 10  # whose Slice takes its bounds as inputs


def reshape_around(node: ir.Node, document: Document) -> None:
    made: list[ir.Node] = []

    def add(op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        made.append(ir.node(op_type, inputs, attributes))
        return made[-1].outputs[0]

    x, k = node.inputs
    shape = add("Shape", x)
    zeros = add("Sub", shape, shape)
    at_least_one = add("Add", shape, add("Cast", add("Equal", shape, zeros), to=ir.DataType.INT64.value))
    the_rest = add("Constant", value=ir.tensor(np.array([-1], np.int64)))
    safe = add("Reshape", x, add("Concat", at_least_one, the_rest, axis=0))
    axis = node.attributes.get_int("axis", -1)
    attributes: dict[str, Any] = {**node.attributes, "axis": axis - 1 if axis < 0 else axis}
    made.append(top_k := ir.node("TopK", [safe, k], attributes, num_outputs=2))
    pairs = [(old, new) for old, new in zip(node.outputs, top_k.outputs, strict=False) if old.name]
    # In Reshape a 0 keeps the size of its axis.
    results = [add("Reshape", add("Slice", new, zeros, shape), zeros) for _, new in pairs]
    document.replace([node], made, [old for old, _ in pairs], results)
