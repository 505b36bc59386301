"""Object files are mapped without LLVM where they are simple, and linked by it where they are not."""

import ctypes
import math
import platform

import pytest

from ort_lite._compiler.machine import linking, optimizer
from ort_lite._compiler.vectors.target import native_target

SIMPLE = """
@table = private constant [3 x double] [double 1.5, double 2.5, double 4.0]
declare double @cbrt(double)
define double @ort_lite_kernel(i64 %at) {
  %place = getelementptr double, ptr @table, i64 %at
  %found = load double, ptr %place
  %root = call double @cbrt(double %found)
  %result = fadd double %root, 0.25
  ret double %result
}
"""
WITH_POINTERS = """
@table = private constant [2 x ptr] [ptr @sqrt, ptr @cbrt]
declare double @sqrt(double)
declare double @cbrt(double)
define double @ort_lite_kernel(i64 %at) {
  %place = getelementptr ptr, ptr @table, i64 %at
  %function = load ptr, ptr %place
  %result = call double %function(double 64.0)
  ret double %result
}
"""


def linked(text):
    target = native_target()
    kernel_ir = optimizer.KernelIR((text,), optimizer.Processor(target.triple, target.cpu, target.features))
    code = linking.linked(kernel_ir.symbol, optimizer.compile_object(kernel_ir))
    return code, ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_int64)(code.entry)


def permissions_at(address):
    with open("/proc/self/maps") as maps:
        for span, permissions, *_ in map(str.split, maps):
            start, stop = (int(end, 16) for end in span.split("-"))
            if start <= address < stop:
                return permissions


@pytest.mark.skipif(platform.machine() != "x86_64", reason="LLVM links for other processors")
def test_code_constants_and_calls_to_libm():
    code, function = linked(SIMPLE)
    assert [function(at) for at in range(3)] == [math.cbrt(x) + 0.25 for x in (1.5, 2.5, 4.0)]
    assert [permissions_at(code.entry + step) for step in (0, len(code.owner) // 2)] == ["r-xp", "r--p"]


def test_a_table_of_pointers():
    _code, function = linked(WITH_POINTERS)
    assert [function(0), function(1)] == [8, math.cbrt(64)]
