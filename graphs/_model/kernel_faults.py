"""The nodes that the runtime's kernel takes in a trial, and then fails on or computes wrongly.

Only what a node's attributes, types and shapes show is here. ``docs/fallback.md`` also lists what depends on values.
"""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from ort_lite._base.version import RUNTIME_VERSION
from ort_lite.graphs._model.values import nodes_of, plain, spec_from, type_name, type_of

WINDOWED = ("AveragePool", "Conv", "LpPool", "MaxPool")
_MENDED_IN = (1, 32)  # what is wrong in 1.24 and right in this version counts as wrong in between


class _Node:
    def __init__(self, node: onnx.NodeProto, types: Sequence[onnx.TypeProto | None]) -> None:
        self._node, self._types = node, types
        self.op_type, self.data_type = node.op_type, type_name(types[0]) if types else None

    def get(self, name: str, default: Any) -> Any:
        """The default also stands for an attribute of the wrong kind, which is another problem."""
        given = (plain(onnx.helper.get_attribute_value(found)) for found in self._node.attribute if found.name == name)
        value = next(given, default)
        is_right = type(value) is type(default) and (type(value) is not list or all(type(x) is int for x in value))
        return value if is_right else default

    def has_input(self, position: int) -> bool:
        return any(self._node.input[position : position + 1])

    def has_output(self, position: int) -> bool:
        return any(self._node.output[position : position + 1])

    def dims(self, position: int) -> Sequence[int | str | None]:
        """Empty if the input is absent, or its rank is not known."""
        spec = spec_from(self._types[position]) if position < len(self._types) else None
        return (spec and spec.dims) or ()

    def size(self, position: int, axis: int) -> int | None:
        dims = self.dims(position)
        size = dims[axis] if -len(dims) <= axis < len(dims) else None
        return size if isinstance(size, int) else None


def fault_of(node: onnx.NodeProto, types: Sequence[onnx.TypeProto | None]) -> str | None:
    """``types`` has None for an input that is absent, or whose type is not known."""
    rule = None if node.domain else _RULES.get(node.op_type)
    fault = rule(_Node(node, types)) if rule else None
    return fault and f"the runtime's kernel loads, but {fault}"


def faults_in(model: ir.Model) -> dict[ir.Node, str]:
    nodes = (node for node in nodes_of(model) if node.op_type in _RULES)
    faults = {node: fault_of(ir.serde.serialize_node(node), [*map(type_of, node.inputs)]) for node in nodes}
    return {node: fault for node, fault in faults.items() if fault}


def _window(node: _Node) -> str | None:
    if not node.get("auto_pad", "").startswith("SAME"):
        return None
    kernel = node.get("kernel_shape", []) or node.dims(1)[2:]
    dilations, strides = node.get("dilations", []), node.get("strides", [])
    if max(dilations, default=1) > 1 and (node.op_type == "Conv" or any(size != 1 for size in kernel)):
        return f"{'fails on' if node.op_type == 'Conv' else 'pads wrongly for'} auto_pad=SAME with dilations"
    spare = 0 if node.op_type == "MaxPool" else 1  # the others round a padding of -1 to none
    for axis, (size, stride) in enumerate(zip(kernel, strides, strict=False)):
        length = node.size(0, 2 + axis)
        last = stride if length is None or stride < 1 else (length - 1) % stride + 1
        if isinstance(size, int) and last > size + spare:
            return "can pad wrongly for auto_pad=SAME with a stride that is longer than the window"
    return None


def _scatter(node: _Node) -> str | None:
    reduction = node.get("reduction", "none")
    works = ("none", "max", "min") if (node.op_type, node.data_type) == ("ScatterElements", "float16") else ("none",)
    is_failing = node.data_type in ("float16", "bfloat16") and reduction not in works
    return f"fails on {node.data_type} with reduction={reduction}" if is_failing else None


def _recurrent(node: _Node) -> str | None:
    return "fails on float64" if node.data_type == "float64" else None


def _attention(node: _Node) -> str | None:
    queries, keys, mask = node.size(0, -2), node.size(1, -2), node.size(3, -1)
    past, is_causal = node.size(4, -2) if node.has_input(4) else 0, node.get("is_causal", 0)
    if mask is not None and keys is not None and past is not None and 1 < mask < past + keys:
        return "fails on a mask that is shorter than the keys"
    if is_causal and node.has_input(4) and queries == 1 and (keys or 0) > 1:
        return "lets a lone causal query see every new key"
    if RUNTIME_VERSION < _MENDED_IN and node.get("softcap", 0.0) and (node.has_input(3) or node.has_output(3)):
        return "applies softcap after the mask"
    if RUNTIME_VERSION < _MENDED_IN and is_causal and node.has_input(6):
        return "misplaces the causal mask with nonpad_kv_seqlen"
    return None


def _col2im(node: _Node) -> str | None:
    may_be_wrong = RUNTIME_VERSION < _MENDED_IN or max(node.get("dilations", []), default=1) > 1
    return "can be wrong on other than two axes" if may_be_wrong and node.size(1, 0) not in (None, 2) else None


def _conv_integer(node: _Node) -> str | None:
    return "fails on a zero point for each channel" if (node.size(3, 0) or 0) > 1 else None


def _gather(node: _Node) -> str | None:
    if node.data_type != "string" or not (dims := node.dims(0)):
        return None
    row = dims[node.get("axis", 0) % len(dims) + 1 :]
    return "loses strings where it gathers whole rows" if any(size != 1 for size in row) else None


def _max_unpool(node: _Node) -> str | None:
    return "fails on more than three spatial axes" if len(node.get("kernel_shape", [])) > 3 else None


def _extreme(node: _Node) -> str | None:
    return "fails on an empty tensor of bool" if node.data_type == "bool" and 0 in node.dims(0) else None


_RULES: dict[str, Callable[[_Node], str | None]] = {
    **dict.fromkeys(WINDOWED, _window),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _scatter),
    **dict.fromkeys(("GRU", "LSTM"), _recurrent),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), _extreme),
    "Attention": _attention,
    "Bernoulli": lambda _: "gives 1 with the chance 1 - p",
    "Col2Im": _col2im,
    "ConvInteger": _conv_integer,
    "Gather": _gather,
    "MaxUnpool": _max_unpool,
}
