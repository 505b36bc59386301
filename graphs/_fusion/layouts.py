"""Chooses the tensors that pass from one region to another with their channels last.

ONNX's convolutions take ``[batch, channels, *sizes]``, and the compiler's work on ``[batch, *sizes, channels]``. So for
``a = Conv(x)  y = Conv(a)`` the two regions are

    a = Conv(x)  twin = Transpose(a)        a = Transpose(twin)  y = Conv(a)

and the compiler cancels each Transpose against its own. The graph then has the twin in place of ``a``, or beside it if
the runtime reads ``a`` too. Only speed depends on which tensors are chosen.
"""

from collections.abc import Collection

import onnx_ir as ir

from ort_lite.graphs._fusion.outliner import Facts, Role, from_last, to_last
from ort_lite.graphs._model.values import standard

_RANKS = (3, 4, 5)


def channels_last(facts: Facts, fusing: Collection[ir.Node]) -> set[ir.Value]:
    """Those that a convolution or a pool reads or gives, and all that other nodes join to them with the same axes."""
    windowed = (node for node in fusing if facts.roles[node] is Role.WINDOWED)
    pending = [value for node in windowed for value in (node.inputs[0], node.outputs[0]) if value is not None]
    found = set[ir.Value]()
    for value in pending:  # grows
        if value not in found and _rank(facts, value) in _RANKS:
            found.add(value)
            for node in (value.producer(), *value.consumers()) if has_two_layouts(facts, value) else ():
                if node and node in fusing and value in (alike := _alike(facts, node)):
                    pending += alike
    return found


def moves_nothing(facts: Facts, node: ir.Node, last: Collection[ir.Value]) -> bool:
    """Whether a view or a Transpose leaves the elements in the same order in memory."""
    source, result = node.inputs[0] in last, node.outputs[0] in last
    if standard(node, "Transpose"):
        return source != result and _moves(node, channels_to_the_end=source)
    return source == result and (not source or node.inputs[0] in _alike(facts, node))


def has_two_layouts(facts: Facts, value: ir.Value) -> bool:
    """With one channel, or one pixel, both are the same."""
    _, channels, *sizes = facts.specs[value].shape or ()
    return channels != 1 and any(size != 1 for size in sizes)


def _moves(transpose: ir.Node, channels_to_the_end: bool) -> bool:
    order = list(transpose.attributes.get_ints("perm", ()))
    return order == (to_last if channels_to_the_end else from_last)(len(order))


def _rank(facts: Facts, value: ir.Value) -> int:
    return len(facts.specs[value].shape or ()) if value in facts.specs else 0


def _alike(facts: Facts, node: ir.Node) -> list[ir.Value]:
    """Its inputs and outputs that have their channels on the same axis."""
    role, result = facts.roles[node], node.outputs[0]
    if role not in (Role.VIEW, Role.PART, Role.MAP, Role.WORK) or standard(node, "Transpose"):
        return []
    inputs = node.inputs[:1] if standard(node, "GridSample") else node.inputs  # a grid has no channels
    values = [value for value in (*inputs, *node.outputs) if value in facts.specs]
    if role is Role.VIEW:
        return [value for value in values if facts.shape_of(value)[:2] == facts.shape_of(result)[:2]]
    return [value for value in values if _rank(facts, value) == _rank(facts, result)]
