"""Moves standard nodes into the domain: all of them, or those that gain from it."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_lite import ops
from ort_lite.graphs._building.bodies import Bodies, Body
from ort_lite.graphs._building.portable import attach_functions, body_or_none, can_share
from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.reading import ModelLike
from ort_lite.graphs._model.values import assumed_size, label_of, nodes_of, spec_of, standard
from ort_lite.graphs._rewriting import rules
from ort_lite.graphs._rewriting.rewrite import Decision, Rewrite
from ort_lite.graphs._rewriting.rules.match import Declined, Match, neighbours
from ort_lite.graphs._rewriting.safety import Safety

_OLDEST_OPSET = 11
_SMALLEST_GAIN = 1024  # elements; below this the cost of the call is all there is
_WHERE_FASTER = rules.ONE_FOR_ONE | {"Gather": rules.gather.where_faster, "Pow": rules.power.where_faster}
_LETS_PASS = frozenset(
    {"Abs", "Add", "Cast", "Clip", "Concat", "Div", "Erf", "Exp", "Gather", "LeakyRelu", "Log", "Max", "Min", "Mul"}
    | {"Neg", "Pad", "Pow", "Relu", "Sigmoid", "Slice", "Softmax", "Split", "Sqrt", "Squeeze", "Sub", "Sum", "Tanh"}
    | {"Unsqueeze", "Where"}
)


def move_to_domain(model: ModelLike) -> Rewrite:
    """Replace Gather, Pow and LogSoftmax nodes with ours, one for one, wherever that is safe, faster or not."""
    with without_collection():
        rewrite = _begin(model)
        document = rewrite._document
        nodes = [node for node in nodes_of(document.model) if standard(node, "Gather", "Pow", "LogSoftmax")]

        def find(node: ir.Node) -> Match:
            return rules.ONE_FOR_ONE[node.op_type](node, document.opset)

        return _apply(rewrite, _collect(rewrite, nodes, find, Safety(document)), Bodies(document.opset))


def optimize(model: ModelLike) -> Rewrite:
    """Move nodes into the domain where that is faster. The result still runs where ort-lite is absent."""
    with without_collection():
        rewrite = _begin(model)
        document = rewrite._document
        nodes, bodies = list(nodes_of(document.model)), Bodies(document.opset)
        safety = Safety(document)
        transposed, dequantized = (_downstream_of(nodes, op_type) for op_type in ("Transpose", "DequantizeLinear"))
        unbinds = {match.nodes[0]: match for match in rules.unbind.from_picks(nodes)}
        unbound = {node for match in unbinds.values() for node in match.nodes}

        def find(node: ir.Node) -> Match | None:
            if node.op_type == "Split":
                match = rules.unbind.from_split(node)
            elif node in unbound:
                match = unbinds.get(node)  # the first of its nodes stands for the group
            else:
                _refuse_if_folded(node, safety.folded)  # first, since it is the better reason
                match = _WHERE_FASTER[node.op_type](node, document.opset)
            if match:
                _refuse_if_folded(node, safety.folded)
                _refuse_unless_faster(match, transposed, dequantized)
            return match

        candidates = [node for node in nodes if node in unbinds or standard(node, "Split", *_WHERE_FASTER)]
        matches = _keep_portable(rewrite, _collect(rewrite, candidates, find, safety), bodies)
        return _apply(rewrite, matches, bodies)


def _begin(model: ModelLike) -> Rewrite:
    document = Document(model)
    if 0 < document.opset < _OLDEST_OPSET:
        raise ValueError(
            f"the model has opset {document.opset}; raise it to {_OLDEST_OPSET} or later with onnx.version_converter"
        )
    return Rewrite(document)


def _collect(
    rewrite: Rewrite, nodes: list[ir.Node], find: Callable[[ir.Node], Match | None], safety: Safety
) -> list[Match]:
    matches: list[Match] = []
    for node in nodes:
        try:
            if match := find(node):
                safety.check(match)
                matches.append(match)
        except Declined as reason:
            rewrite.left.append(Decision(label_of(node), node.op_type, str(reason)))
    return matches


def _refuse_if_folded(node: ir.Node, folded: set[ir.Value]) -> None:
    if node.outputs[0] in folded:
        raise Declined("it computes on constants or shapes, which the runtime folds")


def _refuse_unless_faster(match: Match, transposed: set[ir.Value], dequantized: set[ir.Value]) -> None:
    specs, node = match.specs, match.nodes[0]
    if specs[0].dtype.kind == "O":
        raise Declined("no compiled kernel serves strings")
    if specs[0].dtype == np.float16:
        raise Declined("the runtime computes float16 together with its neighbours, in float32")
    result = spec_of(match.outputs[0])
    is_known = result is not None and result.dims is not None and all(isinstance(size, int) for size in result.dims)
    if is_known and _assumed_cost(match) < _SMALLEST_GAIN:
        raise Declined("it is too small to gain")
    if match.operator is not ops.roi_pooling and _lies_between(node, transposed, "Transpose"):
        raise Declined("the runtime cancels the transposes around it")
    if _lies_between(node, dequantized, "QuantizeLinear"):
        raise Declined("the runtime may run it on quantized values")


def _downstream_of(nodes: list[ir.Node], op_type: str) -> set[ir.Value]:
    """The values that come from such a node through nothing but operators that let it pass."""
    reached: set[ir.Value] = set()
    for node in nodes:
        if node.op_type == op_type or (node.op_type in _LETS_PASS and not reached.isdisjoint(node.inputs)):
            reached.update(node.outputs)
    return reached


def _lies_between(node: ir.Node, reached: set[ir.Value], op_type: str) -> bool:
    following = neighbours(node, ir.Node.successors, _LETS_PASS, 8)
    return not reached.isdisjoint(node.inputs) and any(found.op_type == op_type for found in following)


def _assumed_cost(match: Match) -> float:
    return assumed_size(spec_of(match.outputs[0])) * len(match.outputs)


@dataclass(eq=False)
class _Family:
    """Nodes of one operator that can share a function."""

    body: Body | None
    cost: float = 0.0


def _keep_portable(rewrite: Rewrite, matches: list[Match], bodies: Bodies) -> list[Match]:
    """One name has one function, so of the matches that need different ones, the costliest win."""
    document = rewrite._document
    families: defaultdict[tuple[str, str], list[_Family]] = defaultdict(list)

    @functools.cache
    def family_of(name: tuple[str, str], body: Body | None) -> _Family:
        for family in families[name]:
            if can_share(family.body, body):
                return family
        families[name].append(_Family(body))
        return families[name][-1]

    names = {match.name for match in matches}
    for node in nodes_of(document.model):
        if (name := (node.domain, node.op_type)) in names:  # those already in the model must stay
            family_of(name, body_or_none(bodies.of_node, node, document.catalog)).cost = math.inf
    joined = []
    for match in matches:
        body = body_or_none(bodies.make, match.operator, match.specs, match.attributes, len(match.outputs))
        joined.append(family_of(match.name, body))
        joined[-1].cost += _assumed_cost(match)
    winners = {max(rivals, key=lambda family: family.cost) for rivals in families.values()}
    kept = []
    for match, family in zip(matches, joined, strict=True):
        if family in winners:
            kept.append(match)
        else:
            reason = "a costlier node needs another standard form, and a model carries only one"
            rewrite.left.append(Decision(label_of(match.nodes[0]), match.nodes[0].op_type, reason))
    return kept


def _apply(rewrite: Rewrite, matches: list[Match], bodies: Bodies) -> Rewrite:
    document, successors = rewrite._document, dict[ir.Value, ir.Value]()
    for match in matches:
        replaced = "+".join(dict.fromkeys(node.op_type for node in match.nodes))
        rewrite.changed.append(Decision(label_of(match.nodes[0]), replaced, match.operator.schema.title))
        match.apply(document, successors)
        if difference := match.operator.standard_difference:
            rewrite._note(f"{match.operator.schema.op_type}: {difference}")
    document.remove_replaced()
    for title in attach_functions(document.model, document.catalog, bodies, {match.name for match in matches}):
        rewrite._note(f"the model needs the library: the nodes of {title} cannot share one standard form")
    return rewrite
