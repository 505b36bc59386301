"""Conversions between number types, on plain LLVM values. ``Vector.astype`` is the way to use them."""

import functools
import math
from typing import Any

import numpy as np

from ort_lite._base.element_types import DType
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.llvm_types import half_type, llvm_type_of, splat, suffix_of

_SINGLE = np.dtype(np.float32)


def cast(value: Any, source: DType, target: DType, lanes: int) -> Any:
    """``value`` as another type. For float16 the result is a float32 that float16 can hold."""
    code = trace.builder()
    if source == target:
        return value
    if target == np.float16:
        exact = source if source.kind == "f" else _SINGLE  # an integer that float32 rounds overflows float16 anyway
        return _round_to_half(cast(value, source, exact, lanes), exact, lanes)
    if target.kind == "b":
        compare = code.fcmp_unordered if source.kind == "f" else code.icmp_unsigned
        return compare("!=", value, splat(0, source, lanes))
    if source.kind == "f" and target.kind != "f":
        return _saturate(value, source, target, lanes)
    is_signed, grows = source.kind == "i", target.itemsize > source.itemsize or source.kind == "b"
    if source.kind == "f":
        instruction = code.fpext if grows else code.fptrunc
    elif target.kind == "f":
        instruction = code.sitofp if is_signed else code.uitofp
    else:
        instruction = (code.sext if is_signed else code.zext) if grows else code.trunc
    return instruction(value, llvm_type_of(target, lanes))


def _saturate(value: Any, source: DType, target: DType, lanes: int) -> Any:
    """The meaning of ``llvm.fptosi.sat``, which on x86 would be computed a lane at a time."""
    code, limits = trace.builder(), np.iinfo(target)
    if trace.current().unit.target.is_arm and target.itemsize <= source.itemsize:
        name = f"llvm.fpto{'s' if target.kind == 'i' else 'u'}i.sat"
        name += f".{suffix_of(target, lanes)}.{suffix_of(source, lanes)}"
        return trace.external(name, llvm_type_of(target, lanes), value)
    lowest, beyond = splat(float(limits.min), source, lanes), splat(float(limits.max + 1), source, lanes)
    raised = code.select(code.fcmp_ordered(">", value, lowest), value, lowest)
    whole = (code.fptosi if target.kind == "i" else code.fptoui)(raised, llvm_type_of(target, lanes))
    whole = code.select(code.fcmp_ordered(">=", value, beyond), splat(limits.max, target, lanes), whole)
    return code.select(code.fcmp_ordered("==", value, value), whole, splat(0, target, lanes))


def _round_to_half(value: Any, source: DType, lanes: int) -> Any:
    code = trace.builder()
    if source == _SINGLE and trace.current().unit.target.has_float16:
        return code.fpext(code.fptrunc(value, half_type(lanes)), value.type)
    number = functools.partial(splat, dtype=source, lanes=lanes)
    suffix, bits_type = suffix_of(source, lanes), llvm_type_of(np.dtype(f"i{source.itemsize}"), lanes)
    size = trace.external(f"llvm.fabs.{suffix}", value.type, value)
    held = code.select(code.fcmp_ordered(">", size, number(2.0**-14)), size, number(2.0**-14))
    held = code.select(code.fcmp_ordered("<", held, number(2.0**16)), held, number(2.0**16))
    exponent_bits = code.and_(code.bitcast(held, bits_type), code.bitcast(number(math.inf), bits_type))
    # A sum with this keeps ten bits after the leading one, so that float64 too is rounded only once.
    rounder = code.fmul(code.bitcast(exponent_bits, value.type), number(2.0 ** (np.finfo(source).nmant - 10)))
    rounded = code.fsub(code.fadd(size, rounder), rounder)
    rounded = code.select(code.fcmp_ordered(">", rounded, number(65504)), number(math.inf), rounded)
    return cast(trace.external(f"llvm.copysign.{suffix}", value.type, rounded, value), source, _SINGLE, lanes)
