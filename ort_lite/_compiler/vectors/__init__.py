"""Emitting LLVM: a vector type whose numpy functions write instructions into the current ``trace``.

>>> import numpy as np
>>> from llvmlite import ir
>>> from ort_lite._compiler import maths  # gives vectors their operators
>>> from ort_lite._compiler.vectors import target, trace, vector
>>> unit = trace.Unit(target.portable_targets("x86_64")["avx2"], False, None)
>>> with trace.new_function(unit, ir.Module(), "f", [ir.VectorType(ir.FloatType(), 8)]) as function:
...     x = vector.Vector(np.dtype(np.float32), 8, function.args[0])
...     y = x * x + x
>>> [instruction.opname for instruction in function.blocks[0].instructions]
['fmul', 'fadd', 'ret']
"""
