"""Estimates, in nanoseconds on one core, what nodes cost in the runtime and what a program costs.

Nothing is timed, so a model always fuses in the same way. The figures are from ONNX Runtime 1.32 on a 2 GHz Xeon.
"""

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.program import Program
from ort_lite._compiler.program.sizes import value_of
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.scheduling.loop_transforms import stride_of
from ort_lite._compiler.scheduling.materialization import terms_of_reduction
from ort_lite._compiler.scheduling.nests import Nest
from ort_lite._compiler.scheduling.schedule import schedule
from ort_lite._compiler.scheduling.tiling import Group, Stage
from ort_lite._compiler.scheduling.vectorization import is_dense
from ort_lite._compiler.vectors.target import session_target
from ort_lite.graphs._fusion.outliner import Facts, Role
from ort_lite.graphs._model.values import constant_of

_CALL = 1000.0
_BYTE = 0.04  # read or written, between the second and the third level of cache
_INSTRUCTION = 0.2  # on a vector
_GATHERED_LOAD, _TRANSPOSED_LOAD = 0.5, 0.15  # of one element
_OUR_MULTIPLY_ADD, _RUNTIME_MULTIPLY_ADD = 0.025, 0.022

# For each element of the largest tensor, beyond the time that its memory takes.
_ARITHMETIC = {
    0.15: "Div Sqrt Reciprocal Pow ReduceMean ReduceSum ReduceMax ReduceMin Clip LeakyRelu HardSigmoid Cast",
    0.3: "Transpose ReorderInput ReorderOutput Sigmoid Tanh HardSwish PRelu Pad",
    0.6: "Exp Log Erf QuickGelu Gelu FastGelu BiasGelu LayerNormalization InstanceNormalization Where",
    1.0: "Softmax LogSoftmax SimplifiedLayerNormalization RMSNormalization Sin Cos",
    1.5: "SkipLayerNormalization SkipSimplifiedLayerNormalization",
    2.0: "ReduceL1 ReduceL2 ReduceSumSquare ReduceProd ReduceLogSumExp GatherElements Resize Softplus Mish Elu Atan",
}
_PER_ELEMENT = {op_type: cost for cost, op_types in _ARITHMETIC.items() for op_type in op_types.split()}
_GENERAL_POWER = 5.0


def in_the_runtime(facts: Facts, node: ir.Node, op_type: str = "") -> float:
    """``op_type`` is that of the node into which the runtime merges it, if it does."""
    if facts.roles.get(node) in (Role.SIZE, Role.VIEW):
        return _CALL

    def count(value: ir.Value | None) -> int:
        return math.prod(facts.usual_shape(facts.specs[value].shape)) if value and value in facts.specs else 0

    values = [value for value in (*node.inputs, *node.outputs) if value is not None and value in facts.specs]
    written = sum(map(count, node.outputs))
    # A node that picks elements reads no more than it writes.
    most = written if node.op_type.startswith(("Gather", "Slice")) else math.inf
    memory = sum(min(count(value), most) * facts.specs[value].dtype.itemsize for value in values) * _BYTE
    if facts.roles.get(node) is Role.PRODUCT:
        rows, columns = (facts.usual_shape(facts.specs[value].shape)[-2:] for value in (values[0], values[-1]))
        terms = math.prod(rows) / max(columns[0], 1) if columns else 1
        return _CALL + memory + written * terms * _RUNTIME_MULTIPLY_ADD
    return _CALL + memory + min(max(map(count, values), default=0), most) * _per_element(node, op_type or node.op_type)


def _per_element(node: ir.Node, op_type: str) -> float:
    if op_type == node.op_type == "Pow":
        exponent = constant_of(node.inputs[1])
        if exponent is None or exponent.size != 1 or exponent.item() not in (2, 3):
            return _GENERAL_POWER
    return _PER_ELEMENT.get(op_type, 0.0)


def compiled(program: Program, shapes: Sequence[Sequence[int]]) -> float:
    if not program.is_straight:
        raise NotImplementedError("it has a loop, a branch, a scatter, a routine or a size from the data")
    pairs = zip(program.dimensions, shapes, strict=True)
    given = {symbol.text: size for symbols, shape in pairs for symbol, size in zip(symbols or (), shape, strict=True)}

    def number(size: Size) -> int:
        return max(value_of(size, given), 0)

    return _CALL + sum(_of_group(group, number) for group in schedule(program, session_target()).groups)


def _of_group(group: Group, number: Callable[[Size], int]) -> float:
    """It passes once over each array that is not one of its own tiles."""
    tiles = {stage.step for stage in group.stages}
    touched: dict[Step, int] = {}
    arithmetic = 0.0
    for stage in group.stages:
        turns = _turns(stage, number)
        for nest in stage.nests:
            for access in (*nest.loads, *nest.stores):
                if access.detail not in tiles:
                    count = min(number(access.detail.count), turns * len(nest.loads) + turns)
                    touched[access.detail] = max(touched.get(access.detail, 0), count)
        # Of the pieces of a loop, the one that takes the most values at a time is the main one.
        main = max(stage.nests, key=lambda nest: len(nest.values), default=None)
        arithmetic += turns * _of_element(main) if main else 0
    return arithmetic + _BYTE * sum(count * step.dtype.itemsize for step, count in touched.items())


def _turns(stage: Stage, number: Callable[[Size], int]) -> int:
    """How many elements it computes, or terms it sums, over all tiles."""
    written = {stage.step or access.detail for nest in stage.nests for access in nest.stores}
    return sum(number(step.count) * number(terms_of_reduction(step) or 1) for step in written)


def _of_element(nest: Nest) -> float:
    if nest.is_matmul:
        return _OUR_MULTIPLY_ADD * session_target().vector_bytes / (4 * max(nest.tail_lanes, 1))
    if nest.vector is None:
        return nest.cost * _INSTRUCTION / len(nest.values)
    strides = [stride_of(access.sizes[0], nest.vector) for access in (*nest.loads, *nest.stores)]
    scattered = sum(stride != 0 and not is_dense(stride) for stride in strides)
    each = _TRANSPOSED_LOAD if len(nest.values) >= 8 else _GATHERED_LOAD
    return (nest.cost * _INSTRUCTION / nest.tail_lanes + scattered * each) / len(nest.values)
