"""Repairs declarations that disagree with what the nodes compute, and adds those that other tools lack."""

import onnx_ir as ir

from ort_lite import TensorSpec
from ort_lite._base.element_types import DType, name_of
from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.reader import ModelLike
from ort_lite.graphs._model.values import declare, label_of, nodes_of, spec_of
from ort_lite.graphs._repair.casts import FLOATS, holds
from ort_lite.graphs._repair.changes import Changes, Fix
from ort_lite.graphs._repair.imports import repair_imports
from ort_lite.graphs._rewrites.rewrite import Decision, Rewrite


def repair_weights(document: Document, changes: Changes) -> None:
    """Inference believes what a weight that is also an input declares, so these come first."""
    weights = [value for graph in document.model.graphs() for value in graph.initializers.values()]
    specs = {
        value: TensorSpec(x.dtype.numpy(), x.shape.numpy()) for value in weights if (x := value.const_value) is not None
    }
    stale = [value for value, spec in specs.items() if _correct(value, spec, document, changes)]
    if any(value.is_graph_input() for value in stale):
        document.infer_again()


def repair_results(document: Document, changes: Changes) -> None:
    """No value is ever narrowed: an output keeps its declared type only if that holds what is computed."""
    for node in nodes_of(document.model):
        for value in node.outputs:
            if spec := spec_of(value):
                _correct(value, spec, document, changes)


def _correct(value: ir.Value, actual: TensorSpec, document: Document, changes: Changes) -> bool:
    if not isinstance(value.type, ir.TensorType) or not value.dtype or value.dtype.numpy() == actual.dtype:
        return False
    name, fault = value.name or "", f"it is declared as {name_of(value.dtype.numpy())}, but is {name_of(actual.dtype)}"
    if _is_stale(value.shape, actual):  # the runtime may fold a Shape node by it
        value.shape = ir.Shape(actual.dims or ())
    changes.fixes.append(Fix(name, "declaration", fault, _declare_type(value, actual.dtype, document)))
    return True


def _declare_type(value: ir.Value, actual: DType, document: Document) -> str:
    assert value.dtype is not None
    declared, graph = value.dtype.numpy(), document.model.graph
    value.type = ir.TensorType(ir.DataType.from_numpy(actual))
    is_result = value.is_graph_output() and value.graph is graph and value.producer() is not None
    if not (is_result and (declared in FLOATS) == (actual in FLOATS) and holds(declared, actual)):
        return f"declared as {name_of(actual)}"
    graph.append(cast := document.cast_of(value, declared))
    (result,) = cast.outputs
    result.name, value.name = value.name, result.name
    result.shape, result.doc_string = value.shape, value.doc_string
    result.metadata_props.update(value.metadata_props)
    document.replace_output(graph, value, result)
    return f"cast to {name_of(declared)}"


def _is_stale(declared: ir.Shape | None, actual: TensorSpec) -> bool:
    if declared is None or actual.dims is None:
        return False
    sizes = [(a, b) for a, b in zip(declared, actual.dims, strict=False) if isinstance(a, int) and isinstance(b, int)]
    return len(declared) != len(actual.dims) or any(0 <= a != b for a, b in sizes)


def repair_shapes(document: Document, changes: Changes, error: str) -> None:
    """The runtime tolerates most stale shapes, so this is for a model that it still refuses with that error.

    Inference cannot check every inner shape, so none is kept.
    """
    forget_inner_shapes(document)
    for value in document.model.graph.outputs:
        if value.producer() and (actual := spec_of(value)) and _is_stale(value.shape, actual):
            value.shape = ir.Shape(actual.dims or ())
    changes.fixes.append(stale_shapes(error))


def forget_inner_shapes(document: Document) -> None:
    for node in nodes_of(document.model):
        for value in node.outputs:
            if not (value.is_graph_output() and value.graph is document.model.graph):
                value.shape = None


def stale_shapes(error: str) -> Fix:
    return Fix("each inner shape", "declaration", error, "left to inference")


def declare_types(model: ModelLike) -> Rewrite:
    """Declare the types and shapes of custom nodes' outputs, and import their domains.

    onnx's inference, and so a tool such as the runtime's quantizer, then sees past those nodes.
    """
    with without_collection():
        document, changes = Document(model), Changes()
        repair_imports(document, changes)
        rewrite = Rewrite(document, [found.decision for found in changes.fixes])
        for node in document.custom_nodes():
            specs = {value: spec for value in node.outputs if (spec := spec_of(value))}
            for value, spec in specs.items():
                shape = value.shape
                declare(value, spec)
                if spec.dims is None:
                    value.shape = shape
            if specs:
                rewrite.changed.append(Decision(label_of(node), node.op_type, "a node with declared outputs"))
            else:
                rewrite.left.append(Decision(label_of(node), node.op_type, "its outputs' types are not known"))
    return rewrite
