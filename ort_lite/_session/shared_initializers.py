"""Makes ``add_initializer`` count in a repaired model.

A repair may build on a small initializer's value, and the runtime folds a Cast that a repair puts after one. Both see
the model's own value. Neither touches an initializer that is also an input.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import onnxruntime

from ort_lite._base.source import Source, graphs_in, graphs_under
from ort_lite._host import options
from ort_lite._host.host import CustomNode
from ort_lite._session.outline import Outline

if TYPE_CHECKING:
    import onnx


def with_overridable_initializers(
    source: Source, given: onnxruntime.SessionOptions | None, records: Sequence[CustomNode]
) -> Source | None:
    """``records`` are from opening ``source``. None if its repairs cannot have used a value that ``given`` replace."""
    op_types = {record.op_type for record in records if record.path in ("repaired", "reference")}
    if given is None or not op_types or source.is_in_runtime_format():
        return None
    outline = Outline(source)
    if outline.is_binary and not options.shared_among(given, (x.get("name", "") for x in outline.given_values())):
        return None
    from onnx import helper

    from ort_lite.graphs._model import normalization, reader
    from ort_lite.graphs._model.values import LARGEST_KNOWN_CONSTANT

    model = reader.read(source.data).proto
    normalization.separate_constants_from_inputs(model)
    graph, op_types = model.graph, op_types | {function.name for function in model.functions}
    _lift_from_subgraphs(graph, given)
    read = {name for part in graphs_in(model) for node in part.node if node.op_type in op_types for name in node.input}
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    # The other large ones stay constants, which the runtime packs.
    exposed = [name for name in tensors if name in read or math.prod(tensors[name].dims) <= LARGEST_KNOWN_CONSTANT]
    names = options.shared_among(given, exposed).difference(declared.name for declared in graph.input)
    for name in sorted(names):
        graph.input.append(helper.make_tensor_value_info(name, tensors[name].data_type, tensors[name].dims))
    return source.replaced_by(model) if names else None


def _lift_from_subgraphs(graph: "onnx.GraphProto", given: onnxruntime.SessionOptions) -> None:
    """Only the main graph's can be overridden. The runtime gives one value to all initializers of a name."""
    _, *subgraphs = graphs_under([graph])
    shared = options.shared_among(given, (tensor.name for part in subgraphs for tensor in part.initializer))
    for part in subgraphs:
        lifted = shared.difference(declared.name for declared in (*part.input, *part.output))
        for tensor in [tensor for tensor in part.initializer if tensor.name in lifted]:
            if all(tensor.name != other.name for other in graph.initializer):
                graph.initializer.append(tensor)
            part.initializer.remove(tensor)
