"""A user's operator. Run as a script, it writes a model that uses it: ``python swish.py model.onnx``."""

import sys

import numpy as np
from numpy.typing import NDArray

from ort_lite import graphs, onnx_op, ops


@onnx_op("example::Swish", elementwise=True)
def swish(x: NDArray[np.float32], *, beta: float = 1.0) -> NDArray[np.float32]:
    return x / (1 + np.exp(-beta * x))


if __name__ == "__main__":
    import onnx

    graph = graphs.Graph()
    x = graph.input("x", np.float32, ["count"])
    graph.output("y", graph.call(ops.log_softmax, graph.call(swish, x, beta=1.5)))
    onnx.save(graph.model(), sys.argv[1])
