"""The three ways in which exporters write an unbind: Split and Squeeze, Slice and Squeeze, and Gather."""

from typing import Any, NamedTuple

import onnx_ir as ir

from ort_lite import ops
from ort_lite.graphs._model.values import attributes_of, constant_of, is_used_only_by, spec_of, standard
from ort_lite.graphs._rewrites.rules.match import Match


class _Pick(NamedTuple):
    """Nodes that take one position of an axis. The last gives the result."""

    axis: int
    position: int
    nodes: list[ir.Node]


def from_split(node: ir.Node) -> Match | None:
    """Each Squeeze needs a part of length 1, so the axis has one position for each output."""
    x, axis = node.inputs[0], node.attributes.get_int("axis", 0)
    squeezes = [_squeeze_of(part, axis, _dims(x)) for part in node.outputs]
    if not all(squeezes):
        return None
    return _match(x, axis, [node, *squeezes], [squeeze.outputs[0] for squeeze in squeezes])


def from_picks(nodes: list[ir.Node]) -> list[Match]:
    """Groups of Gather or Slice nodes that between them take every position of one axis, once."""
    groups: dict[Any, dict[int, _Pick]] = {}
    for node in nodes:
        if standard(node, "Gather", "Slice") and (dims := _dims(node.inputs[0])):
            pick = _gathered(node, dims) if node.op_type == "Gather" else _sliced(node, dims)
            if pick:
                group = node.graph, node.inputs[0], pick.axis, dims[pick.axis]
                groups.setdefault(group, {}).setdefault(pick.position, pick)
    matches = []
    for (_, x, axis, length), picks in groups.items():
        if length > 1 and len(picks) == length:
            members = [node for pick in picks.values() for node in pick.nodes]
            outputs = [picks[position].nodes[-1].outputs[0] for position in range(length)]
            matches.append(_match(x, axis, members, outputs))
    return matches


def _match(x: Any, axis: int, nodes: list[Any], outputs: list[ir.Value]) -> Match:
    return Match(nodes, ops.unstack, [x], outputs, {"axis": axis, "num": len(outputs)})


def _dims(value: ir.Value | None) -> tuple[Any, ...] | None:
    spec = spec_of(value)
    return spec.dims if spec else None


def _only_number(node: ir.Node, position: int, default: int | None = None) -> int | None:
    if position >= len(node.inputs) or node.inputs[position] is None:
        return default
    array = constant_of(node.inputs[position])
    return None if array is None or array.size != 1 else int(array.item())


def _squeeze_of(part: ir.Value, axis: int, dims: tuple[Any, ...] | None) -> Any:
    user = next((use.node for use in part.uses()), None)
    if user is None or not standard(user, "Squeeze") or not is_used_only_by(part, user):
        return None
    axes = attributes_of(user).get("axes") or [_only_number(user, 1)]
    rank = len(dims or ())
    from_other_end = axis + rank if axis < 0 else axis - rank
    return user if axes in ([axis], [from_other_end]) else None


def _has_fixed_length(dims: tuple[Any, ...], axis: int | None) -> bool:
    return axis is not None and -len(dims) <= axis < len(dims) and isinstance(dims[axis], int)


def _gathered(node: ir.Node, dims: tuple[Any, ...]) -> _Pick | None:
    axis, index = node.attributes.get_int("axis", 0), constant_of(node.inputs[1])
    if index is None or index.ndim or not _has_fixed_length(dims, axis) or not -dims[axis] <= index < dims[axis]:
        return None
    return _Pick(axis % len(dims), int(index) % dims[axis], [node])


def _sliced(node: ir.Node, dims: tuple[Any, ...]) -> _Pick | None:
    start, stop = _only_number(node, 1), _only_number(node, 2)
    axis, step = _only_number(node, 3, default=0), _only_number(node, 4, default=1)
    if start is None or stop is None or axis is None or step != 1 or not _has_fixed_length(dims, axis):
        return None
    taken, squeeze = range(dims[axis])[start:stop], _squeeze_of(node.outputs[0], axis, dims)
    return _Pick(axis % len(dims), taken[0], [node, squeeze]) if len(taken) == 1 and squeeze else None
