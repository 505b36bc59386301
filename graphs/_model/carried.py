"""The shapes of the values that a Loop carries. Its body may declare those of one turn, which nothing checks."""

import onnx

from ort_lite._base.source import graphs_in
from ort_lite.graphs._model.names import subgraphs_in


def loosen_carried_shapes(model: onnx.ModelProto, inferred: onnx.ModelProto) -> bool:
    """Drop what ``model`` declares of a carried value where its first or its next value may differ.

    Returns whether anything was dropped. No two values of the model may share a name.
    """
    loops = [node for graph in graphs_in(model) for node in graph.node if node.op_type == "Loop"]
    shapes = _shapes_in(inferred) if loops else {}
    has_changed = False
    for loop in loops:
        for body in subgraphs_in(loop):
            for carried, first, following in zip(body.input[2:], loop.input[2:], body.output[1:], strict=False):
                for name in (first, following.name):
                    if name in shapes:
                        has_changed |= _loosen(carried.type.tensor_type, shapes[name])
    return has_changed


def _shapes_in(model: onnx.ModelProto) -> dict[str, onnx.TensorShapeProto]:
    shapes = {}
    for graph in graphs_in(model):
        for tensor in graph.initializer:
            shapes[tensor.name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims).tensor_type.shape
        for declared in (*graph.input, *graph.value_info, *graph.output):
            if declared.type.tensor_type.HasField("shape"):
                shapes[declared.name] = declared.type.tensor_type.shape
    return shapes


def _loosen(declared: onnx.TypeProto.Tensor, actual: onnx.TensorShapeProto) -> bool:
    if not declared.HasField("shape"):
        return False
    if len(declared.shape.dim) != len(actual.dim):
        declared.ClearField("shape")
        return True
    pairs = zip(declared.shape.dim, actual.dim, strict=True)
    doubtful = [dim for dim, other in pairs if dim.WhichOneof("value") and dim != other]
    for dim in doubtful:
        dim.Clear()
    return bool(doubtful)
