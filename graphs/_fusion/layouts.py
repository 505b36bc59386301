"""Chooses the tensors that pass from one region to another with their channels last.

ONNX's convolutions take ``[batch, channels, *sizes]``, and the compiler's work on ``[batch, *sizes, channels]``. So for
``a = Conv(x)  y = Conv(a)`` the two regions are

    a = Conv(x)  twin = Transpose(a)        a = Transpose(twin)  y = Conv(a)

and the compiler cancels each Transpose against its own. The graph then has the twin in place of ``a``, or beside it if
the runtime reads ``a`` too. Only speed depends on which tensors are chosen.
"""

from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from ort_lite.graphs._fusion.outliner import Facts, Role, from_last, to_last
from ort_lite.graphs._model.values import standard

_RANKS = (3, 4, 5)


def channels_last(facts: Facts, nodes: Sequence[ir.Node], fusing: Collection[ir.Node]) -> set[ir.Value]:
    """Those that a convolution or a pool reads or gives, and those that are best in the same order as one of them."""
    nodes = [node for node in nodes if node in fusing]
    windowed = [node for node in nodes if facts.roles[node] is Role.WINDOWED]
    if not windowed:
        return set()
    found = {value for node in windowed for value in (node.inputs[0], node.outputs[0]) if value is not None}
    for node in reversed(nodes):
        if not found.isdisjoint(node.outputs):
            found.update(_alike_inputs(facts, node))
    for node in nodes:
        if standard(node, "Transpose"):
            is_last = node.inputs[0] not in found and _rank(facts, node.outputs[0]) in _RANKS and _moves(node, False)
        else:
            is_last = not found.isdisjoint(_alike_inputs(facts, node))
        if is_last:
            found.update(node.outputs)
    return {value for value in found if _rank(facts, value) in _RANKS}


def moves_nothing(facts: Facts, node: ir.Node, last: Collection[ir.Value]) -> bool:
    """Whether a view or a Transpose leaves the elements in the same order in memory."""
    source, result = node.inputs[0] in last, node.outputs[0] in last
    if standard(node, "Transpose"):
        return source != result and _moves(node, channels_to_the_end=source)
    return source == result and (not source or node.inputs[0] in _alike_inputs(facts, node))


def has_two_layouts(facts: Facts, value: ir.Value) -> bool:
    """With one channel, or one pixel, both are the same."""
    _, channels, *sizes = facts.specs[value].shape or ()
    return channels != 1 and any(size != 1 for size in sizes)


def _moves(transpose: ir.Node, channels_to_the_end: bool) -> bool:
    order = list(transpose.attributes.get_ints("perm", ()))
    return order == (to_last if channels_to_the_end else from_last)(len(order))


def _rank(facts: Facts, value: ir.Value) -> int:
    return len(facts.specs[value].shape or ()) if value in facts.specs else 0


def _alike_inputs(facts: Facts, node: ir.Node) -> Iterator[ir.Value]:
    """Those that have their channels on the same axis as its results have."""
    role, result = facts.roles[node], node.outputs[0]
    if role not in (Role.VIEW, Role.PART, Role.MAP, Role.WORK) or standard(node, "Transpose"):
        return
    if _rank(facts, result) not in _RANKS:
        return
    for value in node.inputs:
        if value is None or _rank(facts, value) not in _RANKS:
            continue
        if role is Role.VIEW:
            if (facts.specs[value].shape or ())[:2] == (facts.specs[result].shape or ())[:2]:
                yield value
        elif _rank(facts, value) == _rank(facts, result):
            yield value
