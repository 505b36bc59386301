"""The three ways in which exporters write an unbind: Split and Squeeze, Slice and Squeeze, and Gather."""

from typing import Any

import onnx_ir as ir

from ort_lite import ops
from ort_lite.graphs._model.values import attributes_of, constant_of, is_used_only_by, spec_of, standard
from ort_lite.graphs._rewriting.rules.match import Match, integer_attribute


def from_split(node: ir.Node) -> Match | None:
    """Each Squeeze needs a part of length 1, so the axis has one position for each output."""
    x, axis = node.inputs[0], integer_attribute(node, "axis", 0)
    squeezes = [_squeeze_of(part, axis, _dims(x)) for part in node.outputs]
    if not all(squeezes):
        return None
    return _match(x, axis, [node, *squeezes], [squeeze.outputs[0] for squeeze in squeezes])


def from_picks(nodes: list[ir.Node]) -> list[Match]:
    """Groups of Gather or Slice nodes that between them take every position of one axis, once."""
    groups: dict[Any, dict[int, list[ir.Node]]] = {}
    for node in nodes:
        dims = _dims(node.inputs[0]) if standard(node, "Gather", "Slice") else None
        if dims and (pick := (_gathered if node.op_type == "Gather" else _sliced)(node, dims)):
            axis, position, members = pick
            groups.setdefault((node.graph, node.inputs[0], axis, dims[axis]), {}).setdefault(position, members)
    return [
        _match(
            x,
            axis,
            [node for members in picks.values() for node in members],
            [picks[at][-1].outputs[0] for at in range(length)],
        )
        for (_, x, axis, length), picks in groups.items()
        if len(picks) == length > 1
    ]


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
    return user if axes in ([axis], [axis + rank if axis < 0 else axis - rank]) else None


def _has_fixed_length(dims: tuple[Any, ...], axis: int | None) -> bool:
    return axis is not None and -len(dims) <= axis < len(dims) and isinstance(dims[axis], int)


def _gathered(node: ir.Node, dims: tuple[Any, ...]) -> tuple[int, int, list[ir.Node]] | None:
    axis, index = integer_attribute(node, "axis", 0), constant_of(node.inputs[1])
    if index is None or index.ndim or not _has_fixed_length(dims, axis) or not -dims[axis] <= index < dims[axis]:
        return None
    return axis % len(dims), int(index) % dims[axis], [node]


def _sliced(node: ir.Node, dims: tuple[Any, ...]) -> tuple[int, int, list[ir.Node]] | None:
    start, stop, axis, step = (
        _only_number(node, at, default) for at, default in ((1, None), (2, None), (3, 0), (4, 1))
    )
    if start is None or stop is None or axis is None or step != 1 or not _has_fixed_length(dims, axis):
        return None
    taken, squeeze = range(dims[axis])[start:stop], _squeeze_of(node.outputs[0], axis, dims)
    return (axis % len(dims), taken[0], [node, squeeze]) if len(taken) == 1 and squeeze else None
