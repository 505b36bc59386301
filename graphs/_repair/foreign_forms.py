"""What a session does with other projects' operators that are fastest as their standard forms."""

from collections.abc import Collection

from ort_lite import CustomNode
from ort_lite._base.source import Source
from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.values import label_of
from ort_lite.graphs._repair.changes import Changes
from ort_lite.graphs._repair.standard_forms import use_runtime_kernels


def lowered(source: Source, names: Collection[tuple[str, str]]) -> tuple[Source, list[CustomNode]]:
    """The model without the nodes of these domains and names, as far as that is possible, and the nodes that went."""
    with without_collection():
        document = Document.of_session(source)
        nodes = [node for node in document.custom_nodes() if (node.domain, node.op_type) in names]
        records = {node: CustomNode(label_of(node), node.domain, node.op_type, "repaired") for node in nodes}
        gone = use_runtime_kernels(document, nodes, Changes())
        return document.to_source() if gone else source, [records[node] for node in gone]
