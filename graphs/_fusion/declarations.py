"""The runtime overrules a declared shape that its inference contradicts. It infers nothing through a region.

So after one it would believe a stale shape, and plan its memory and the outputs of subgraphs by that.
"""

import onnx_ir as ir

from ort_lite.graphs._model.values import INFERRED, nodes_of, spec_of, standard, subgraphs_of


def loosen_stale_shapes(model: ir.Model) -> None:
    """The model's own outputs stay as they are: a caller sees those, and the runtime only warns of them."""
    nodes = list(nodes_of(model))
    bodies = [graph for node in nodes if not standard(node, "If") for graph in subgraphs_of(node)]
    # A loop of no turns shapes its results by these, and a Scan needs their ranks.
    needed = {value for graph in bodies for value in graph.outputs}
    for value in (value for node in nodes for value in node.outputs):
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            continue
        if not (value.is_graph_output() and value.graph is model.graph):
            _loosen(value, needs_proof=value.graph is not model.graph and value not in needed)


def _loosen(value: ir.Value, needs_proof: bool) -> None:
    """With ``needs_proof`` a size stays only if inference confirms it, and otherwise unless that contradicts it."""
    spec = spec_of(value) if INFERRED in value.meta else None
    inferred = spec.dims if spec else None
    assert value.shape is not None
    if inferred is None:
        value.shape = None if needs_proof else value.shape
    elif len(inferred) != len(value.shape):
        value.shape = ir.Shape([None] * len(inferred))
    else:
        declared = [size if isinstance(size, int) else size.value for size in value.shape]
        value.shape = ir.Shape(
            [
                size if size == found or not (needs_proof or isinstance(found, int)) else None
                for size, found in zip(declared, inferred, strict=True)
            ]
        )
