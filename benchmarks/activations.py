"""Two elementwise operators as a user would write them, and the plain copy that bounds every kernel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, kernels, onnx_op

Floats = NDArray[np.float32]


@onnx_op("benchmark::Snake", elementwise=True)
def snake(x: Floats, alpha: Floats) -> Floats:
    return x + np.sin(alpha * x) ** 2 / alpha


@snake.standard
def _snake_nodes(graph: Builder, x: Any, alpha: Any) -> Any:
    square = graph.call("Pow", graph.call("Sin", graph.call("Mul", alpha, x)), 2.0)
    return graph.call("Add", x, graph.call("Div", square, alpha))


@onnx_op("benchmark::Mish", elementwise=True)
def mish(x: Floats) -> Floats:
    return x * np.tanh(np.log1p(np.exp(x)))


@mish.standard
def _mish_node(graph: Builder, x: Any) -> Any:
    return graph.call("Mish", x)


@onnx_op("benchmark::Copy")
def copy(x: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return x


@copy.kernel
def _copy(x: Any, out: Any) -> None:
    kernels.parallel(_copy_lines, (x.size + 63) // 64, 16, x, out.allocate(x.shape))


def _copy_lines(start: int, stop: int, x: Any, y: Any) -> None:
    end = min(64 * stop, x.size)
    if x.size <= 2**24:
        y.copy_from(64 * start, x, 64 * start, end - 64 * start)
        return
    for at in range(64 * start, end, 64):  # past the cache, as our kernels write
        y.stream(at, x.load(at, 64, end - at), end - at)
