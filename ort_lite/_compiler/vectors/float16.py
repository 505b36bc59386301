"""Conversions between float16, held as 16 bits, and float32."""

import math

import numpy as np

from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.llvm_types import half_type, llvm_type_of
from ort_lite._compiler.vectors.vector import FLOAT32, Vector, where

BITS = np.dtype(np.uint16)


def widen(bits: Vector) -> Vector:
    code = trace.builder()
    if trace.current().unit.target.has_float16:
        half = code.bitcast(bits.value, half_type(bits.lanes))
        return Vector(FLOAT32, bits.lanes, code.fpext(half, llvm_type_of(FLOAT32, bits.lanes)))
    # LLVM would call the compiler's support library here, which an exported library must not need.
    wide = bits.astype(np.int32)
    shifted = (wide & 0x7FFF) << 13
    size = (shifted.view(FLOAT32) * 2.0**112).view(np.int32)
    return (where(shifted >= 0x7C00 << 13, shifted | 0x7F800000, size) | (wide >> 15 << 31)).view(FLOAT32)


def narrow(x: Vector) -> Vector:
    """The bits of the nearest float16 to a number of any type."""
    if x.dtype != FLOAT32:
        x = x.astype(np.float16)
    code = trace.builder()
    if trace.current().unit.target.has_float16:
        half = code.fptrunc(x.value, half_type(x.lanes))
        return Vector(BITS, x.lanes, code.bitcast(half, llvm_type_of(BITS, x.lanes)))
    size = abs(x)
    bits = size.view(np.int32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (size + 0.5).view(np.int32) - 0x3F000000  # the sum rounds to multiples of 2**-24
    beyond = where(size <= math.inf, np.int32(0x7C00), np.int32(0x7E00))
    magnitude = where(size < 65536, where(size < 2.0**-14, subnormal, normal), beyond)
    return (magnitude | ((x.view(np.int32) >> 16) & 0x8000)).astype(BITS)
