"""Runs the standard form of a compiled body on a stock runtime."""

import onnxruntime
from compiling import operator_for

from ort_lite import TensorSpec, graphs
from support import quiet_options


def lowered(function, inputs, *, is_open=False, opset=21, results=None):
    graph = graphs.Graph(opset=opset)
    specs = [TensorSpec(x.dtype, [None] * x.ndim if is_open else x.shape) for x in inputs]
    values = [graph.input(f"x{at}", spec.dtype, spec.dims) for at, spec in enumerate(specs)]
    for at, value in enumerate(graph.call(operator_for(function, inputs, results), *values)):
        graph.output(f"y{at}", value)
    return graphs.lower(graph.model()).model


def stock_session(model):
    return onnxruntime.InferenceSession(model.SerializeToString(), quiet_options(1), ["CPUExecutionProvider"])
