"""Computes a node in wider types, which hold every value of its own, and casts the results back."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from ort_lite._base.element_types import TYPE_ATTRIBUTES, DType
from ort_lite.graphs._definitions.calls import Call, Unrepairable, Values, Writer, dtype_of
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.values import spec_from

Widening = Mapping[DType, DType]
Way = Callable[[Writer, Call], Values]  # adds nodes that compute the call, and returns their results

FIRST_OPSET_WITH_BFLOAT16 = 13
_FIRST_OPSET_WHERE_MAX_BROADCASTS = 8
HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))
FLOATS = (*HALVES, np.dtype(np.float32), np.dtype(np.float64))
_INTEGERS = tuple(map(np.dtype, ("uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64")))

# Their results depend on a type itself, and not only on its values.
_DEPEND_ON_TYPE = frozenset({"BitCast", "Cast", "CastLike", "Pack", "Unpack"})
# They only move or compare elements, so any type that holds the values will do.
_MOVE_OR_COMPARE = frozenset(
    {"ArgMax", "ArgMin", "CenterCropPad", "Clip", "Compress", "Concat", "DepthToSpace", "Equal", "Expand", "Flatten"}
    | {"Gather", "GatherElements", "GatherND", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "MaxPool"}
    | {"Min", "NonZero", "OneHot", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape", "ReverseSequence", "Sign"}
    | {"Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "TopK", "Transpose", "Trilu", "Unique", "Unsqueeze"}
    | {"Where", "EyeLike"}
)
# In wider integers they give the same low bits.
_WRAP_AROUND = frozenset(
    {"Abs", "Add", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "CumProd", "CumSum", "Div", "Einsum"}
    | {"MatMul", "Mod", "Mul", "Neg", "PRelu", "Range", "Sub"}
)
# On no elements they give the least or the greatest value of the type.
_START_FROM_A_LIMIT = {"ReduceMax": ("Max", "min"), "ReduceMin": ("Min", "max")}
_INDEX_TYPES = {"tensor(int32)", "tensor(int64)"}
_NAME_A_TYPE = [name for name in TYPE_ATTRIBUTES if name != "to"]  # a cast keeps its target


def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of ``narrow`` is one of ``wide``."""
    if wide == narrow:
        return True
    if narrow in FLOATS or wide in HALVES:
        return narrow in FLOATS and wide in FLOATS and wide.itemsize > narrow.itemsize
    if narrow.kind not in "biu" or (wide not in FLOATS and wide not in _INTEGERS):
        return False
    return bool(np.can_cast(narrow, wide) and (narrow.kind == "b" or wide.itemsize > narrow.itemsize))


def widenings(call: Call) -> Iterator[Widening]:
    """Those that keep the call's meaning, best first. An empty one widens only indices."""
    if call.op_type in _DEPEND_ON_TYPE:
        return
    dtypes = {*_data_dtypes(call), *_named_dtypes(call).values()}
    single, double = (
        {dtype: wide for dtype in dtypes if dtype in FLOATS and holds(wide, dtype)} for wide in FLOATS[2:]
    )
    integers = [
        {dtype: wide for dtype in dtypes if dtype.kind in "biu" and holds(wide, dtype)} for wide in _for_integers(call)
    ]
    tried: list[Widening] = []
    for for_floats, for_integers in itertools.product([single, {}, double], [{}, *integers]):
        widening = {narrow: wide for narrow, wide in (for_floats | for_integers).items() if narrow != wide}
        if widening not in tried:
            tried.append(widening)
            yield widening


def for_halves(call: Call) -> Widening:
    """From float16 and bfloat16 to float32."""
    dtypes = () if call.op_type in _DEPEND_ON_TYPE else _data_dtypes(call)
    return {dtype: np.dtype(np.float32) for dtype in dtypes if dtype in HALVES}


def _types_allowed(call: Call) -> list[set[str]]:
    """For each input. Empty where onnx has no schema."""
    formals = call.schema.inputs if call.schema else []
    return [set(formals[min(at, len(formals) - 1)].types) if formals else set() for at in range(len(call.inputs))]


def _is_data(allowed: set[str]) -> bool:
    """The other inputs are indices, sizes and conditions."""
    return not allowed or not (allowed <= _INDEX_TYPES or allowed == {"tensor(bool)"})


def _data_dtypes(call: Call) -> list[DType]:
    data = (value for value, allowed in zip(call.inputs, _types_allowed(call), strict=True) if _is_data(allowed))
    return [dtype for dtype in map(dtype_of, data) if dtype is not None]


def _named_dtypes(call: Call) -> dict[str, DType]:
    codes = {name: call.get(name) for name in _NAME_A_TYPE if call.get(name) in range(1, len(ir.DataType))}
    return {name: ir.DataType(code).numpy() for name, code in codes.items()}


def _for_integers(call: Call) -> Sequence[DType]:
    """The types in which the call could compute on integers and bool."""
    if call.domain:
        return ()
    is_scatter = call.op_type.startswith("Scatter") and call.get("reduction", "none") == "none"
    is_nearest = call.op_type == "Resize" and call.get("mode", "nearest") == "nearest"
    is_filled = call.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if call.op_type in _MOVE_OR_COMPARE or is_scatter or (is_nearest and not is_filled):
        return *_INTEGERS, *FLOATS[2:]
    is_defined = call.op_type in _WRAP_AROUND and all(_is_ever_taken(call, dtype) for dtype in _data_dtypes(call))
    return _INTEGERS if is_defined else ()


def _is_ever_taken(call: Call, dtype: DType) -> bool:
    """If not, the model's author may have meant a wider result, as PyTorch gives for a sum of booleans."""
    newest = runtime.standard_schema("", call.op_type, {"": onnx.defs.onnx_opset_version()})
    return any(runtime.as_in_schemas(dtype) in formal.types for formal in newest.inputs)


def around(way: Way, widening: Widening) -> Way:
    """The same way, in the wider types."""
    return functools.partial(_in_wider_types, way, widening)


def _in_wider_types(way: Way, widening: Widening, graph: Writer, call: Call) -> Values:
    inputs = []
    for value, allowed in zip(call.inputs, _types_allowed(call.at(graph.opset)), strict=True):
        dtype = dtype_of(value)
        if dtype is not None and _is_data(allowed) and dtype in widening:
            value = cast(graph, value, widening[dtype])
        elif dtype is not None and _is_narrow_index(dtype, allowed):
            value = cast(graph, value, np.dtype(np.int64))
        inputs.append(value)
    named = {name: ir.DataType.from_numpy(widening.get(dtype, dtype)) for name, dtype in _named_dtypes(call).items()}
    results = way(graph, call.at(call.opset, inputs, **named))
    wanted = [spec.dtype if spec else None for spec in map(spec_from, call.output_types())]
    return [_narrowed(graph, call, value, dtype) for value, dtype in zip(results, wanted, strict=True)]


def _is_narrow_index(dtype: DType, allowed: set[str]) -> bool:
    takes_only_indices = "tensor(int64)" in allowed and allowed <= _INDEX_TYPES
    return takes_only_indices and dtype.kind in "iu" and dtype != np.int64 and holds(np.dtype(np.int64), dtype)


def _narrowed(graph: Writer, call: Call, value: ir.Value, dtype: DType | None) -> ir.Value:
    wide = dtype_of(value)
    if dtype is None or wide is None or dtype == wide:
        return value
    if call.op_type in _START_FROM_A_LIMIT and dtype.kind in "biu":
        op_type, end = _START_FROM_A_LIMIT[call.op_type]
        limit = int(end == "max") if dtype.kind == "b" else getattr(np.iinfo(dtype), end)
        value = graph.call(
            op_type, max(graph.opset, _FIRST_OPSET_WHERE_MAX_BROADCASTS), value, graph.constant(limit, wide)
        )
    return cast(graph, value, dtype)


def cast(graph: Writer, value: ir.Value, dtype: DType) -> ir.Value:
    if graph.opset < 6 or (graph.opset < FIRST_OPSET_WITH_BFLOAT16 and HALVES[1] in (dtype, dtype_of(value))):
        raise Unrepairable(f"opset {graph.opset} has no such Cast")
    attributes = {"to": ir.AttrInt64("to", ir.DataType.from_numpy(dtype))}
    return graph.add(Call("", "Cast", graph.opset, [value], attributes))[0]
