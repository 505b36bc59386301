"""Bodies for nodes that must reach neither the runtime's kernel nor ONNX's own function as they are."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from ort_lite.graphs._repairing import casts
from ort_lite.graphs._repairing.calls import Call, Unrepairable, Values, Writer, dtype_of

_FIRST_STATE = 5  # among a recurrent node's inputs


def for_call(call: Call) -> Callable[[Writer, Call], Values] | None:
    if call.domain:
        return None
    if call.op_type in ("RNN", "GRU", "LSTM") and call.get("layout") == 1:
        return _with_time_first
    return _bernoulli if call.op_type == "Bernoulli" else None


def _with_time_first(graph: Writer, call: Call) -> Values:
    """The runtime's kernels refuse the layout in which the batch comes first."""

    def transposed(value: ir.Value, *order: int) -> ir.Value:
        return graph.call("Transpose", call.opset, value, perm=list(order))

    inputs = [
        transposed(value, 1, 0, 2) if value and position in (0, _FIRST_STATE, _FIRST_STATE + 1) else value
        for position, value in enumerate(call.inputs)
    ]
    steps, *states = graph.write(call.at(call.opset, inputs, layout=None))
    return [transposed(steps, 2, 0, 1, 3), *(transposed(state, 1, 0, 2) for state in states)]


def _bernoulli(graph: Writer, call: Call) -> Values:
    """ONNX's function, which the runtime uses, gives 1 with the chance 1 - p."""
    (chance,) = call.inputs
    if (dtype := dtype_of(chance)) is None:
        raise Unrepairable("the type of its input is not known")
    wide = chance if dtype not in casts.HALVES else casts.cast(graph, chance, np.dtype(np.float32))
    seed = {"seed": call.get("seed")} if "seed" in call.attributes else {}
    is_drawn = graph.call("Less", call.opset, graph.call("RandomUniformLike", call.opset, wide, **seed), wide)
    return [casts.cast(graph, is_drawn, ir.DataType(call.get("dtype")).numpy() if call.get("dtype") else dtype)]
