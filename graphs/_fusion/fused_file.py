"""Fuses a model for a file: each region becomes a local function, which a stock runtime inlines.

The graph stays the model's own, since the runtime's optimized one may suit only this processor. Convolutions, pools and
products outside attention stay as they are: they gain from packed weights, which a portable file cannot hold.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx_ir as ir

from ort_lite._base.opsets import FIRST_IR_WITH_FUNCTIONS
from ort_lite._base.typical_sizes import TypicalSizes
from ort_lite._compiler.vectors.target import session_target
from ort_lite._host.regions import RegionReport
from ort_lite.graphs._definitions import compiles
from ort_lite.graphs._definitions.calls import dtype_of
from ort_lite.graphs._definitions.table import BLOCKED
from ort_lite.graphs._fusion import costs, function_format, planner, replacement
from ort_lite.graphs._fusion.legality import classify_nodes, is_a_layer
from ort_lite.graphs._fusion.region_code import compile_all
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.runtime import standard_schema
from ort_lite.graphs._model.runtime_optimizer import Counterpart
from ort_lite.graphs._model.values import declare, nodes_of, spec_of


@dataclass(frozen=True)
class FusedFile:
    fused: list[tuple[ir.Node, list[ir.Node], RegionReport]]  # each region's node, with those that it replaced
    left: dict[ir.Node, str]  # the regions' neighbours, and the nodes of regions that were declined


def fuse(
    document: Document, counterparts: Mapping[ir.Node, Counterpart], barred: Mapping[ir.Node, str], dims: TypicalSizes
) -> FusedFile:
    model = document.model
    facts = classify_nodes(document, {**dict(_barred_from_files(document, counterparts)), **barred}, dims)
    facts.keeps_initializers = True
    for node in [*filter(facts.is_layer, facts.roles)]:
        facts.bar(node, "a file leaves convolutions, pools and matrix products to the runtime")
    merged = {
        node: costs.in_the_runtime(facts, node, counterpart.op_type) if _is_work(counterpart) else 0.0
        for node, counterpart in counterparts.items()
        if node in facts.roles
    }
    plan = planner.plan(model, facts, merged, partial(compile_all, target=session_target()))
    reports, left = plan.reports(), plan.left()
    calls = replacement.replace(document, plan)
    for region, call, report in zip(plan.regions, calls, reports, strict=True):
        function = ir.serde.deserialize_function(function_format.stored(region.code.function, region.code.signature))
        model.functions[function.identifier()] = function
        model.ir_version = max(model.ir_version, FIRST_IR_WITH_FUNCTIONS)
        call.doc_string = function_format.report_text(report)
        for value in call.outputs:  # a library infers no shapes, and the runtime's optimizer needs them
            if (spec := spec_of(value)) and not (value.is_graph_output() and call.graph is model.graph):
                declare(value, spec)
    work = [region.candidate.work for region in plan.regions]
    return FusedFile(list(zip(calls, work, reports, strict=True)), left)


def _barred_from_files(
    document: Document, counterparts: Mapping[ir.Node, Counterpart]
) -> Iterator[tuple[ir.Node, str]]:
    """A region's node would hide its parts from the runtime's optimizer."""
    for node in nodes_of(document.model):
        other = counterparts.get(node)
        if node.domain or not standard_schema("", node.op_type, document.model.opset_imports):
            yield node, "a region in a file holds only standard nodes"
        elif any(dtype_of(value) == np.float16 for value in (*node.inputs, *node.outputs)):
            yield node, "the runtime computes float16 together with its neighbours, in float32"
        elif other and other.domain == BLOCKED:
            yield node, "the runtime runs it in its blocked layout"
        elif other and _gains_from_merging(other):
            yield node, other.description


def _gains_from_merging(counterpart: Counterpart) -> bool:
    """Whether a region in a file could not do the work of the runtime's node. A product saves little by merging."""
    domain, op_type, _ = counterpart
    is_the_runtimes = op_type == "Constant" or not compiles(domain, op_type) or is_a_layer(domain, op_type)
    return is_the_runtimes and op_type not in ("Gemm", "FusedMatMul")


def _is_work(counterpart: Counterpart) -> bool:
    """Whether the time of the runtime's node counts for this one. A product would still be there without it."""
    return counterpart.is_last and counterpart.op_type not in ("Gemm", "Reshape")
