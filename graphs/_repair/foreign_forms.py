"""What a session does with other projects' operators that are fastest as their standard forms."""

from collections.abc import Collection

from ort_lite import CustomNode
from ort_lite._base.source import Source
from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.values import label_of, nodes_of
from ort_lite.graphs._repair.changes import Changes
from ort_lite.graphs._repair.diagnosis import custom_report
from ort_lite.graphs._repair.standard_forms import use_runtime_kernels


def lowered(source: Source, names: Collection[tuple[str, str]]) -> tuple[Source, list[CustomNode]]:
    """The model without the nodes of these domains and names, as far as that is possible, and the nodes that went."""
    with without_collection():
        document = Document(source.data, source.folder, leave_external_data=True)
        nodes = [node for node in nodes_of(document.model) if (node.domain, node.op_type) in names]
        # A faulty node stays, since its own operator gives the clearest error.
        nodes = [node for node in nodes if node in document.catalog and not custom_report(node, document).reason]
        records = {node: CustomNode(label_of(node), node.domain, node.op_type, "repaired") for node in nodes}
        gone = use_runtime_kernels(document, nodes, Changes())
        return source.replaced_by(document.to_proto()[0]) if gone else source, [records[node] for node in gone]
