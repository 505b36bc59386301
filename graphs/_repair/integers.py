"""Exact bodies for the integer kernels that are wrong in some runtime from 1.24 on, so that no repair leans on them.

Before 1.32, the vector loops of Min, Max and their kin misorder int64 values whose upper halves are equal, such as 1
and 3,000,000,000. Pow, ``fmod`` and, from 1.32, sums pass through float64, and so lose what is past 2^53.
"""

import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ort_lite.graphs._definitions.calls import Call, Values, Writer, dtype_of
from ort_lite.graphs._repair.casts import cast

_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)
_HALF = 1 << 32
_LIMB = 1 << 22  # float64 adds 2^31 of these exactly


def is_unreliable(call: Call) -> bool:
    """Einsum saturates in int32 where it should wrap around. It needs no body, since int64 serves it."""
    is_einsum = (call.domain, call.op_type) == ("", "Einsum")
    return (is_einsum and np.dtype(np.int32) in map(dtype_of, call.inputs)) or exact_body(call) is not None


def rounds_and_has_no_body(call: Call) -> bool:
    """A session runs these on the fallback."""
    return call.op_type in ("Einsum", "ReduceMean", "ReduceProd") and dtype_of(call.inputs[0]) == _INT64


def exact_body(call: Call) -> Callable[[Writer, Call], Values] | None:
    dtypes = [dtype_of(value) for value in call.inputs if value is not None]
    if call.domain or not dtypes or any(dtype is None or dtype.kind not in "iu" for dtype in dtypes):
        return None
    if call.op_type == "Mod":
        return _remainder if call.get("fmod") and dtypes[0] in (np.int64, np.uint64) else None
    return _FOR_INT64.get(call.op_type) if dtypes[0] == _INT64 else None


def _apply(graph: Writer, op_type: str, *inputs: ir.Value | int) -> ir.Value:
    """A number stands for an int64 constant."""
    return graph.call(op_type, graph.opset, *(graph.constant(x) if isinstance(x, int) else x for x in inputs))


def _larger(graph: Writer, first: ir.Value, second: ir.Value) -> ir.Value:
    return _apply(graph, "Where", _apply(graph, "Less", first, second), second, first)


def _smaller(graph: Writer, first: ir.Value, second: ir.Value) -> ir.Value:
    return _apply(graph, "Where", _apply(graph, "Less", first, second), first, second)


def _split(graph: Writer, x: ir.Value, base: int) -> tuple[ir.Value, ir.Value]:
    """As Python's ``divmod``."""
    low = _apply(graph, "Mod", x, base)
    return _apply(graph, "Div", _apply(graph, "Sub", x, low), base), low


def _extreme(graph: Writer, call: Call) -> Values:
    choose = _larger if call.op_type == "Max" else _smaller
    return [functools.reduce(functools.partial(choose, graph), call.inputs)]


def _clip(graph: Writer, call: Call) -> Values:
    x, *limits = call.inputs
    for choose, limit in zip((_larger, _smaller), limits, strict=False):
        if limit is not None:  # the kernel also takes a limit of shape [1], which must not add an axis
            x = choose(graph, x, _apply(graph, "Reshape", limit, graph.constant([])))
    return [x]


def _relu(graph: Writer, call: Call) -> Values:
    """The runtime has it as a function, which calls Max."""
    return [_larger(graph, call.inputs[0], graph.constant(0))]


def _sign(graph: Writer, call: Call) -> Values:
    return [cast(graph, _apply(graph, "Sign", cast(graph, call.inputs[0], _FLOAT64)), _INT64)]


def _reduced(graph: Writer, call: Call, x: ir.Value, **attributes: int) -> ir.Value:
    """The call's own reduction, of another tensor."""
    return graph.write(call.at(call.opset, [x, *call.inputs[1:]], **attributes))[0]


def _reduced_extreme(graph: Writer, call: Call) -> Values:
    """The best upper half, and then the best lower half among the elements that have it."""
    is_max = call.op_type == "ReduceMax"
    high, low = (cast(graph, half, _FLOAT64) for half in _split(graph, call.inputs[0], _HALF))
    worst_high, worst_low = (-_HALF // 2, 0) if is_max else (_HALF // 2 - 1, _HALF - 1)
    lag = _apply(graph, "Sub", high, _reduced(graph, call, high, keepdims=1))
    low = _apply(graph, "Add", low, _apply(graph, "Mul", lag, graph.constant(_HALF, _FLOAT64)))

    def best(x: ir.Value, of_nothing: int) -> ir.Value:
        bounded = _apply(graph, "Max" if is_max else "Min", x, graph.constant(of_nothing, _FLOAT64))
        return cast(graph, bounded, _INT64)

    upper, lower = best(_reduced(graph, call, high), worst_high), best(_reduced(graph, call, low), worst_low)
    return [_apply(graph, "Add", _apply(graph, "Mul", upper, _HALF), lower)]


def _sum(graph: Writer, call: Call) -> Values:
    rest, low = _split(graph, call.inputs[0], _LIMB)
    limbs = (cast(graph, limb, _FLOAT64) for limb in (*_split(graph, rest, _LIMB), low))
    total, *others = (cast(graph, _reduced(graph, call, limb), _INT64) for limb in limbs)
    for other in others:
        total = _apply(graph, "Add", _apply(graph, "Mul", total, _LIMB), other)
    return [total]


def _sum_of_terms(graph: Writer, call: Call) -> Values:
    x, *axes = call.inputs
    terms = _apply(graph, "Abs", x) if call.op_type == "ReduceL1" else _apply(graph, "Mul", x, x)
    if call.get("axes"):
        axes = [graph.constant(call.get("axes"))]
    return graph.write(Call("", "ReduceSum", 13, [], call.attributes).at(13, [terms, *axes], axes=None))


def _power(graph: Writer, call: Call) -> Values:
    """If a power fits int64, its square root is exact in float64."""
    x, exponent = call.inputs
    half, odd = _split(graph, cast(graph, exponent, _INT64), 2)
    root = cast(graph, _apply(graph, "Pow", cast(graph, x, _FLOAT64), cast(graph, half, _FLOAT64)), _INT64)
    rest = _apply(graph, "Where", _apply(graph, "Equal", odd, 1), x, 1)
    return [_apply(graph, "Mul", _apply(graph, "Mul", root, root), rest)]


def _remainder(graph: Writer, call: Call) -> Values:
    x, divisor = call.inputs
    dtype = dtype_of(x)
    assert dtype is not None
    # The processor traps on a division by 0, and on the least integer by -1. A division by 1 also leaves nothing.
    is_trap = _apply(graph, "Equal", cast(graph, divisor, _INT64), 0)
    if dtype == _INT64:
        is_trap = _apply(graph, "Or", is_trap, _apply(graph, "Equal", divisor, -1))
    divisor = cast(graph, _apply(graph, "Where", is_trap, 1, cast(graph, divisor, _INT64)), dtype)
    return [_apply(graph, "Sub", x, _apply(graph, "Mul", _apply(graph, "Div", x, divisor), divisor))]


_FOR_INT64 = {
    **dict.fromkeys(("Max", "Min"), _extreme),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), _reduced_extreme),
    **dict.fromkeys(("ReduceL1", "ReduceSumSquare"), _sum_of_terms),
    "Clip": _clip,
    "Pow": _power,
    "ReduceSum": _sum,
    "Relu": _relu,
    "Sign": _sign,
}
