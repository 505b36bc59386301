"""ONNX Runtime's BiasAdd and BiasSplitGelu, which it has only for GPUs."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_lite import Builder, erf, onnx_op, require
from ort_lite.ops._shared import Real, cast_node, check_per_channel


def _biased(x: Any, bias: Any) -> Any:
    require(x.ndim == 3, "x has the shape {}, but must be [N, S, C]", x.shape)
    check_per_channel("bias", bias, x.shape[2])
    return x + bias


@onnx_op("ort_lite.foreign::BiasAdd", compiled=True)
def bias_add(x: NDArray[Real], bias: NDArray[Real], skip: NDArray[Real]) -> NDArray[Real]:
    require(skip.shape == x.shape, "skip has the shape {}, but x has {}", skip.shape, x.shape)
    return _biased(x, bias) + skip


@bias_add.standard
def _add_standard(graph: Builder, x: Any, bias: Any, skip: Any) -> Any:
    dtype = graph.spec(x).dtype
    x, bias, skip = (cast_node(graph, value, np.float32) for value in (x, bias, skip))
    return cast_node(graph, graph.call("Add", graph.call("Add", x, bias), skip), dtype)


@onnx_op("ort_lite.foreign::BiasSplitGelu", compiled=True)
def bias_split_gelu(x: NDArray[Real], bias: NDArray[Real]) -> NDArray[Real]:
    """The first half of the channels of ``x + bias``, times the exact GELU of the second."""
    total = _biased(x, bias)
    require(bias.shape[0] % 2 == 0, "x has the shape {}, but must have an even number of channels", x.shape)
    value, gate = np.split(total, 2, axis=2)
    return value * (gate * 0.5 * (1 + erf(gate / math.sqrt(2))))


@bias_split_gelu.standard
def _gelu_standard(graph: Builder, x: Any, bias: Any) -> Any:
    call = graph.call
    total = call("Add", cast_node(graph, x, np.float32), cast_node(graph, bias, np.float32))
    value, gate = call("Split", total, axis=2, outputs=2, **({"num_outputs": 2} if graph.opset >= 18 else {}))
    share = call("Add", call("Erf", call("Div", gate, math.sqrt(2))), 1.0)
    return cast_node(graph, call("Mul", value, call("Mul", call("Mul", gate, 0.5), share)), graph.spec(x).dtype)
