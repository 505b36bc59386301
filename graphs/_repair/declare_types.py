"""Tells other tools what they cannot infer about custom nodes."""

from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.reader import ModelLike
from ort_lite.graphs._model.values import declare, label_of, spec_of
from ort_lite.graphs._repair.changes import Changes
from ort_lite.graphs._repair.imports import repair_imports
from ort_lite.graphs._rewrites.rewrite import Decision, Rewrite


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
