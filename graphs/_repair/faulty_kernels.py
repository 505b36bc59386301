"""What a session does to a model that the runtime loads, but would not run rightly."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ort_lite import LoadError
from ort_lite._base.kernel_faults import WRONG_ON_LARGE_INT64, Avoidance
from ort_lite._base.opsets import FIRST_OPSET_WITH_SLICE_INPUTS
from ort_lite._base.source import Source, graphs_in
from ort_lite.graphs import _fallback
from ort_lite.graphs._definitions.calls import Call, Tier
from ort_lite.graphs._fallback import substitution
from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.kernel_faults import faults_in
from ort_lite.graphs._model.values import nodes_of, standard
from ort_lite.graphs._repair import integers
from ort_lite.graphs._repair.changes import Changes
from ort_lite.graphs._repair.planner import Planner
from ort_lite.graphs._repair.recovery import Recovery, recover
from ort_lite.graphs._repair.verdicts import verdict_on

Functions = Collection[tuple[str, str]]  # those of the model that no kernel of the session takes over


def _written(document: Document) -> Recovery:
    source = document.to_source()
    return Recovery(source, _fallback.named_in(source), "")


def off_faulty_kernels(source: Source, functions: Functions) -> Recovery | None:
    """None if inference shows that no node has a fault. Raises ``LoadError`` if one has and nothing else serves it."""
    with without_collection():
        document = Document.of_session(source, functions)
        if not faults_in(document.model):
            return None
        recovery = recover(document.to_source() if functions else source, fallback=True)
        if recovery.explanation and faults_in(Document.of_session(recovery.source).model):
            raise LoadError(recovery.explanation)
        return recovery


def with_safe_shapes(source: Source, functions: Functions) -> Recovery | None:
    """None if no node needs them."""
    with without_collection():
        document = Document.of_session(source, functions)
        nodes, opsets = faults_in(document.model, Avoidance.RESHAPE), document.model.opset_imports
        for node in nodes:
            if document.opset >= FIRST_OPSET_WITH_SLICE_INPUTS and len(node.inputs) == 2:
                _reshape_around_top_k(node, document)
            elif not substitution.why_not(node, opsets):
                substitution.move_to_reference(node, document, opsets)
        return _written(document) if nodes else None


def with_exact_integers(source: Source, functions: Functions) -> Recovery | None:
    """None if no node needs it. A node that the runtime refuses is left to ``recover``."""
    with without_collection():
        document = Document.of_session(source, functions)
        opset, opsets = document.opset, document.model.opset_imports
        nodes = [node for node in nodes_of(document.model) if standard(node, *WRONG_ON_LARGE_INT64)]
        calls = {node: Call.of(node, opset) for node in nodes if not verdict_on(node, document.prober).reason}
        without_body = [node for node, call in calls.items() if integers.rounds_and_has_no_body(call)]
        nodes = [node for node, call in calls.items() if integers.exact_body(call)]
        if not nodes and not without_body:
            return None
        planner = Planner(document, with_own_kernels=False, rewritten=nodes)
        plan = planner.plan_at(opset, nodes)
        planner.carry_out(plan, Changes())
        without_body += [node for node in nodes if plan.tier_of(node) == Tier.NONE]  # an old opset lacks its nodes
        for node in without_body:
            if reason := substitution.why_not(node, opsets):
                raise LoadError(f"the runtime's {node.op_type} is wrong on large integers, and {reason}")
            substitution.move_to_reference(node, document, opsets)
        return _written(document)


def off_a_failed_kernel(source: Source, op_type: str) -> Recovery | None:
    """For a kernel that fails on some sizes, and has done so. None if the fallback can serve none of its nodes."""
    with without_collection():
        document = Document.of_session(source)
        opsets = document.model.opset_imports
        doubtful = (node for node in faults_in(document.model, Avoidance.RETRY) if node.op_type == op_type)
        nodes = [node for node in doubtful if not substitution.why_not(node, opsets)]
        for node in nodes:
            substitution.move_to_reference(node, document, opsets)
        return _written(document) if nodes else None


def without_names_of_sizes(source: Source) -> Source:
    """The runtime and fusion take two dimensions of one name to be equal."""
    model = source.parse()
    for graph in graphs_in(model):
        ends = (*graph.input, *graph.output) if isinstance(graph, onnx.GraphProto) else ()
        for declared in (*ends, *graph.value_info):
            for dim in declared.type.tensor_type.shape.dim:
                dim.ClearField("dim_param")
    return source.replaced_by(model)


def _reshape_around_top_k(node: ir.Node, document: Document) -> None:
    """Older runtimes divide by zero on an empty batch, but take a tensor that is empty after its axis.

    So [0, 5] is reshaped to [1, 5, 0], and [3, 5] to [3, 5, 1], which copies nothing. The results are then cut back to
    the input's batch, and lose the extra axis.
    """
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
