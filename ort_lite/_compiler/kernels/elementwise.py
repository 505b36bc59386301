"""Applies a function of vectors to whole tensors, broadcast and threaded."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numpy.typing import DTypeLike

from ort_lite._compiler.kernels import broadcasting
from ort_lite._compiler.kernels.resources import local, parallel
from ort_lite._compiler.kernels.shape import Shape
from ort_lite._compiler.kernels.tensor import LARGEST_CACHED, Tensor
from ort_lite._compiler.vectors import lanes, trace
from ort_lite._compiler.vectors.failure import fail_unless
from ort_lite._compiler.vectors.trace import Traced, inline
from ort_lite._compiler.vectors.vector import Vector, computed_as, convert, index, scalar, smaller

# An operand that is broadcast or converted passes through a buffer of this many elements, so one
# loop over contiguous memory serves every combination of shapes.
_BLOCK = 1024
_COST_OF_A_LOOP = 32
_LINE, _AHEAD = 64, 1024  # in bytes


@inline
def converted(x: Tensor, dtype: DTypeLike) -> tuple[Tensor, Any]:
    """An operand for ``elementwise`` that is read as another type."""
    return x, dtype


def _as_stream(operand: Any) -> tuple[Tensor, Any] | None:
    if isinstance(operand, Tensor):
        return operand, operand.dtype
    return operand if isinstance(operand, tuple) and operand and isinstance(operand[0], Tensor) else None


@inline
def elementwise(function: Callable[..., Any], out: Any, *operands: Any) -> None:
    """Set ``out``, a tensor or a tuple of them, to ``function(*operands)`` at every position.

    Tensors are broadcast to the shape of ``out``, and arrive as vectors. Other operands arrive as they are.
    """
    outs = out if isinstance(out, tuple) else (out,)
    for other in outs[1:]:
        fail_unless(other.size == outs[0].size, "ValueError: the outputs of elementwise() differ in size")
    streams = [_as_stream(operand) for operand in operands]
    dtypes = [stream[1] for stream in streams if stream] + [tensor.dtype for tensor in outs]
    width = 4 * min(map(lanes.width, dtypes))  # four registers at a time hide the latency of long chains
    layouts = tuple(
        stream and trace.call(broadcasting.layout_of, Shape.of(stream[0].shape), Shape.of(outs[0].shape))
        for stream in streams
    )
    cost = _estimate_cost(function, operands, width) * smaller(outs[0].size, _BLOCK)
    parallel(_run_blocks, (outs[0].size + _BLOCK - 1) // _BLOCK, cost, function, outs, operands, layouts, width)


def _estimate_cost(function: Callable[..., Any], operands: tuple[Any, ...], width: int) -> int:
    if not trace.is_inline(function):
        return _COST_OF_A_LOOP

    def stand_in(operand: Any) -> Any:
        if stream := _as_stream(operand):
            return convert(0, computed_as(stream[1]), width)
        return operand.holding(operand.llvm_type(None)) if isinstance(operand, Traced) else operand

    with trace.new_function(trace.current().unit, ir.Module(), "trial", []) as trial:
        function(*map(stand_in, operands))
    return min(1 + sum(len(block.instructions) for block in trial.blocks) // 16, _COST_OF_A_LOOP)


@inline
def _run_blocks(
    first: Vector,
    end: Vector,
    function: Any,
    outs: tuple[Tensor, ...],
    operands: Any,
    layouts: Any,
    width: int,
) -> None:
    streams = [_as_stream(operand) for operand in operands]
    buffers = [stream and local(_BLOCK + 64, stream[1]) for stream in streams]
    size = outs[0].size
    with trace.loop(first, end, 1) as block:
        start = block * _BLOCK
        count = smaller(size - start, _BLOCK)
        windows = [
            stream and _window(stream[0], buffer, layout, size, start, count, block == first)
            for stream, buffer, layout in zip(streams, buffers, layouts, strict=True)
        ]

        with trace.loop(index(0), count, width) as offset:
            # Spare lanes repeat a real element, so they raise no error and take no slow path of their own.
            arguments = [
                operand if window is None else window.load(offset, width, count - offset, window[offset])
                for operand, window in zip(operands, windows, strict=True)
            ]
            results = trace.call(function, *arguments)
            for tensor, result in zip(outs, results if isinstance(results, tuple) else (results,), strict=True):
                tensor.stream(start + offset, convert(result, computed_as(tensor.dtype), width), count - offset)
                is_cached = tensor.size * tensor.itemsize <= LARGEST_CACHED
                trace.branch(is_cached, functools.partial(_fetch_ahead, tensor, start + offset, width), lambda: None)
            for window in windows:
                if window is not None:
                    _fetch_ahead(window, offset, width)


def _fetch_ahead(x: Tensor, start: Vector, count: int) -> None:
    """The processor's own fetching stops at the end of each page."""
    for offset in range(0, count * x.itemsize, _LINE):
        x.prefetch(start + (_AHEAD + offset) // x.itemsize)


def _window(
    x: Tensor, buffer: Any, layout: Any, size: Vector, start: Vector, count: Vector, is_first: Vector
) -> Tensor:
    fill = functools.partial(
        trace.call, broadcasting.expand, buffer, x, layout, scalar(start.value), scalar(count.value)
    )

    def buffered() -> Tensor:
        trace.branch((x.size != 1) | is_first, fill, lambda: None)
        return buffer.window(0, count)

    if x._dtype is None or x.dtype != buffer.dtype:
        return buffered()
    return trace.branch(x.size == size, lambda: x.window(start, count), buffered)
