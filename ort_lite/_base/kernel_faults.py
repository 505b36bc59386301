"""The nodes that the runtime's kernel takes in a trial, and then fails on or computes wrongly.

A rule reads what is known of a node. A session first applies it to the little that the file itself shows, and again,
if it finds something, after onnx's inference. So to know less of a node must never hide a wrong result.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from ort_lite._base.dependencies import RUNTIME_VERSION

WINDOWED = ("AveragePool", "Conv", "LpPool", "MaxPool")
_FIXED_IN = (1, 32)  # what is wrong in 1.24 and right in this version counts as wrong in between

# Some order int64 values by halves, and misplace 3,000,000,000 against 1. The others compute in float64.
WRONG_ON_LARGE_INT64 = (
    "Pow",
    *(("Clip", "Max", "Min", "Mod", "ReduceMax", "ReduceMin", "Relu", "Sign") if RUNTIME_VERSION < _FIXED_IN else ()),
    *(("ReduceL1", "ReduceSum", "ReduceSumSquare") if RUNTIME_VERSION >= (1, 25) else ()),
    *(("Einsum", "ReduceMean", "ReduceProd") if RUNTIME_VERSION >= (1, 25) else ()),
)

Dims = Sequence[int | str | None]


class Avoidance(enum.Enum):
    REPAIR = enum.auto()  # the node leaves the kernel when the session opens
    RETRY = enum.auto()  # only some sizes fail, and they do so aloud, so it leaves the kernel once a run has failed
    RESHAPE = enum.auto()  # it stays on the kernel, with its input in a shape that is safe


class Fault(NamedTuple):
    text: str
    avoidance: Avoidance = Avoidance.REPAIR


class NodeView(Protocol):
    """What is known of a node. Inputs and outputs go by position."""

    op_type: str

    def get(self, name: str, default: Any) -> Any:
        """An attribute. The default also stands for one of the wrong kind, which is another problem."""

    def has_input(self, position: int) -> bool: ...

    def has_output(self, position: int) -> bool: ...

    def may_take(self, type_name: str) -> bool:
        """Whether its first input may have this type."""

    def dims(self, position: int) -> Dims | None:
        """None if the input is absent, or its rank is not known."""

    def constant(self, position: int) -> NDArray[Any] | None: ...


Rule = Callable[[NodeView], Fault | None]


def _dim(node: NodeView, position: int, axis: int) -> int | str | None:
    dims = node.dims(position) or ()
    return dims[axis] if -len(dims) <= axis < len(dims) else None


def _size(node: NodeView, position: int, axis: int) -> int | None:
    return size if isinstance(size := _dim(node, position, axis), int) else None


def _is_fixed(dims: Dims | None) -> bool:
    return dims is not None and all(isinstance(size, int) for size in dims)


def _window(node: NodeView) -> Fault | None:
    if not node.get("auto_pad", "").startswith("SAME"):
        return None
    dilations, strides = node.get("dilations", []), node.get("strides", [])
    kernel = node.get("kernel_shape", []) or [_size(node, 1, 2 + axis) or 1 for axis in range(len(strides))]
    if max(dilations, default=1) > 1 and (node.op_type == "Conv" or any(size != 1 for size in kernel)):
        return Fault(f"{'fails on' if node.op_type == 'Conv' else 'pads wrongly for'} auto_pad=SAME with dilations")
    spare = 0 if node.op_type == "MaxPool" else 1  # the others round a padding of -1 to none
    for axis, (size, stride) in enumerate(zip(kernel, strides, strict=False)):
        length = _size(node, 0, 2 + axis)
        last = stride if length is None or stride < 1 else (length - 1) % stride + 1
        if last > size + spare:
            return Fault("can pad wrongly for auto_pad=SAME with a stride that is longer than the window")
    return None


def _scatter(node: NodeView) -> Fault | None:
    reduction = node.get("reduction", "none")
    for type_name in ("float16", "bfloat16") if reduction != "none" else ():
        works = (node.op_type, type_name) == ("ScatterElements", "float16") and reduction in ("max", "min")
        if not works and node.may_take(type_name):
            return Fault(f"fails on {type_name} with reduction={reduction}")
    return None


def _recurrent(node: NodeView) -> Fault | None:
    return Fault("fails on float64") if node.may_take("float64") else None


def _attention(node: NodeView) -> Fault | None:
    is_causal, has_mask = node.get("is_causal", 0), node.has_input(3)
    if is_causal and node.has_input(4) and _may_have_one_query_for_several_keys(node):
        return Fault("lets a lone causal query see every new key")
    if node.has_output(3) and node.get("qk_matmul_output_mode", 0) == 2 and (is_causal or has_mask):
        return Fault("gives the lowest float in place of -inf among the masked products")
    if RUNTIME_VERSION < _FIXED_IN and node.get("softcap", 0.0) and (has_mask or node.has_output(3)):
        return Fault("applies softcap after the mask")
    if RUNTIME_VERSION < _FIXED_IN and is_causal and node.has_input(6):
        return Fault("misplaces the causal mask with nonpad_kv_seqlen")
    return _short_mask(node) if has_mask else None


def _may_have_one_query_for_several_keys(node: NodeView) -> bool:
    queries, keys = _dim(node, 0, -2), _dim(node, 1, -2)
    if queries is not None and queries == keys:
        return False
    return _size(node, 0, -2) in (None, 1) and _size(node, 1, -2) not in (0, 1)


def _short_mask(node: NodeView) -> Fault | None:
    text = "fails on a mask that is shorter than the keys"
    mask, keys, past = _size(node, 3, -1), _size(node, 1, -2), _size(node, 4, -2) if node.has_input(4) else 0
    if mask is None or keys is None or past is None:
        return Fault(text, Avoidance.RETRY)
    return Fault(text) if 1 < mask < past + keys else None


def _col2im(node: NodeView) -> Fault | None:
    dilations = node.get("dilations", [])
    axes = len(dilations) or len(node.get("strides", [])) or _size(node, 1, 0) or _size(node, 2, 0)
    may_be_wrong = RUNTIME_VERSION < _FIXED_IN or max(dilations, default=1) > 1
    return Fault("can be wrong on other than two axes") if may_be_wrong and axes != 2 else None


def _conv_integer(node: NodeView) -> Fault | None:
    text = "fails on a zero point for each channel"
    if node.has_input(3) and not _is_fixed(node.dims(3)):
        return Fault(text, Avoidance.RETRY)
    return Fault(text) if (_size(node, 3, 0) or 0) > 1 else None


def _gather(node: NodeView) -> Fault | None:
    if not node.may_take("string") or (axis := node.get("axis", 0)) == -1:
        return None
    dims = node.dims(0)
    may_have_rows = dims is None or (dims and any(size != 1 for size in dims[axis % len(dims) + 1 :]))
    return Fault("loses strings where it gathers whole rows") if may_have_rows else None


def _max_unpool(node: NodeView) -> Fault | None:
    return Fault("fails on more than three spatial axes") if len(node.get("kernel_shape", [])) > 3 else None


def _extreme(node: NodeView) -> Fault | None:
    text, dims = "fails on an empty tensor of bool", node.dims(0)
    is_empty = 0 in (dims or ())
    if (_is_fixed(dims) and not is_empty) or not node.may_take("bool"):
        return None
    return Fault(text, Avoidance.REPAIR if is_empty else Avoidance.RETRY)


def _resize(node: NodeView) -> Fault | None:
    if node.get("coordinate_transformation_mode", "") != "tf_crop_and_resize" or _resizes_all_that_it_crops(node):
        return None
    return Fault("does not crop an axis that keeps its size")


def _resizes_all_that_it_crops(node: NodeView) -> bool:
    roi, sizes = node.constant(1), node.constant(3)
    if roi is None or sizes is None or roi.size != 2 * sizes.size:
        return False
    if node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return False
    axes = zip(node.get("axes", []) or range(sizes.size), roi.reshape(2, -1).T.tolist(), sizes.flat, strict=False)
    return all(crop == [0, 1] or _size(node, 0, axis) not in (None, size) for axis, crop, size in axes)


def _top_k(node: NodeView) -> Fault | None:
    axis, dims = node.get("axis", -1), node.dims(0)
    rows = dims and dims[:axis]
    if RUNTIME_VERSION >= _FIXED_IN or axis == 0 or (_is_fixed(rows) and 0 not in (rows or ())):
        return None
    return Fault("crashes on an empty batch", Avoidance.RESHAPE)


def _multi_head_attention(node: NodeView) -> Fault | None:
    return None if node.has_input(2) else Fault("fails on packed inputs")


def rule_for(domain: str, op_type: str) -> Rule | None:
    return _RULES.get(domain, {}).get(op_type)


_STANDARD_RULES: dict[str, Rule] = {
    **dict.fromkeys(WINDOWED, _window),
    **dict.fromkeys(("ScatterElements", "ScatterND"), _scatter),
    **dict.fromkeys(("GRU", "LSTM"), _recurrent),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), _extreme),
    "Attention": _attention,
    "Bernoulli": lambda _: Fault("gives 1 with the chance 1 - p"),
    "Col2Im": _col2im,
    "ConvInteger": _conv_integer,
    "Gather": _gather,
    "MaxUnpool": _max_unpool,
    "Resize": _resize,
    "TopK": _top_k,
}
_RULES: dict[str, dict[str, Rule]] = {
    "": _STANDARD_RULES,
    "com.microsoft": {"MultiHeadAttention": _multi_head_attention},
}
