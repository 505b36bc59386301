"""Threads and working memory for a kernel."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from ort_lite._compiler.kernels.shape import scratch_bytes
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.lanes import Number
from ort_lite._compiler.vectors.trace import I8, I32, I64, POINTER, SUCCESS, Traced, builder, inline
from ort_lite._compiler.vectors.vector import index, scalar

_LARGEST_LOCAL = 1 << 16


def run_time_values(item: Any) -> list[Any]:
    if isinstance(item, tuple):
        return [value for member in item for value in run_time_values(member)]
    return [item.value] if isinstance(item, Traced) else []


def rebuilt(item: Any, values: Iterator[Any]) -> Any:
    if isinstance(item, tuple):
        members = tuple(rebuilt(member, values) for member in item)
        return item._make(members) if hasattr(item, "_make") else members
    return item.holding(next(values)) if isinstance(item, Traced) else item


@inline
def parallel(run: Callable[..., Any], items: Number, cost: Number, *arguments: Any, **constants: Any) -> None:
    """Call ``run(start, stop, *arguments)`` on ranges that cover ``items``, on the session's threads.

    ``cost`` is about how many simple operations one item takes; copying a float is one. The ranges
    depend on these two numbers alone, never on the thread count, and small work stays on this thread.
    """
    code, carried = builder(), (arguments, tuple(constants.values()))
    values = run_time_values(carried)
    parcel = ir.LiteralStructType([value.type for value in values])
    slot = trace.stack_slot(parcel)
    code.store(trace.struct(parcel, *values), slot)
    with trace.new_function(trace.current().unit, code.module, "task", [POINTER, I64, I64]) as task:
        task.linkage = "internal"
        received = builder().load(builder().bitcast(task.args[0], parcel.as_pointer()))
        positional, named = rebuilt(carried, (builder().extract_value(received, at) for at in range(len(values))))
        trace.call(
            run,
            scalar(task.args[1]),
            scalar(task.args[2]),
            *positional,
            **dict(zip(constants, named, strict=True)),
        )
    pointers = code.bitcast(task, POINTER), code.bitcast(slot, POINTER)
    status = trace.external("ort_lite_parallel", I32, *pointers, index(items).value, index(cost).value)
    trace.return_if(code.icmp_signed("!=", status, SUCCESS))


@inline
def scratch(count: Number, dtype: DTypeLike) -> Tensor:
    """Uninitialized memory that lasts until the current resize step, or range of a run step, ends."""
    dtype = np.dtype(dtype)
    return Tensor.over(scratch_bytes(count, dtype.itemsize), count, dtype)


@inline
def local(count: int, dtype: DTypeLike) -> Tensor:
    """Uninitialized memory of a constant size, on the stack. It ends with the function that asked for it."""
    dtype = np.dtype(dtype)
    if type(count) is not int or not 0 <= count * dtype.itemsize <= _LARGEST_LOCAL:
        raise TypeError(f"local() takes a constant count, of at most {_LARGEST_LOCAL} bytes; use scratch() for others")
    slot = trace.stack_slot(ir.ArrayType(I8, count * dtype.itemsize))
    slot.align = 64
    return Tensor.over(builder().bitcast(slot, POINTER), count, dtype)
