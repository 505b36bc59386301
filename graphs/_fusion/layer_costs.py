"""Estimates, in nanoseconds on one core, the arithmetic of a convolution, a pool or a product. ``costs`` adds memory.

The runtime has two kinds of convolution. In its blocked layout one runs near the processor's peak, and takes in the sum
and the activation after it. Any other first unfolds its input, and multiplies matrices for each group.
"""

import math
from collections.abc import Callable, Collection, Iterable

import numpy as np
import onnx_ir as ir

from ort_lite._compiler.contractions import winograd
from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.routines.contractions.blocking import rounded_up
from ort_lite._compiler.vectors.target import session_target
from ort_lite.graphs._fusion.outliner import Facts, Role
from ort_lite.graphs._model.values import is_weight

_MULTIPLY_ADD = 0.022  # in a full tile of registers, the runtime's or a kernel's
_FEW_ROWS = 6  # a product pays as for so many more rows, since it waits for its weights
# In the runtime
_BLOCKED_MULTIPLY_ADD, _BLOCKED_RESULT = 0.023, 0.15
_BLOCKED_TAP = 0.06  # of a depthwise convolution or a pool
_UNFOLDED = 0.25  # an element that is copied for the product, or added from it
_GROUP = 500.0
_PLAIN_TAP = 0.25  # of a pool outside the blocked layout
BLOCK = 8  # channels, at least
_BLOCKED_MULTIPLE = 4  # of the channels that can enter the blocked layout
_PACKED = 0.05  # an element of the input of any other convolution, which the product packs in each run
# A kernel reads large weights faster for one row, as in decoding, and is level for many. This is a mean of both.
_LARGE_WEIGHTS, _SLOWER_FROM_MEMORY = 1 << 18, 0.03
_POOLS = ("AveragePool", "LpPool", "MaxPool")
_KEEP_BLOCKS = frozenset(
    {"Add", "Sum", "Mul", "Concat", "BatchNormalization", "Resize", "Upsample", "Transpose"}
    | {"Relu", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Gelu", "QuickGelu"}
    | {"AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"}
)
# In a kernel
_TAP = 0.04  # with channels across the lanes
_FEW_OUTPUTS_SHARE = 2.0  # of the time of its multiply-adds, which are not padded to whole vectors
_SECONDS = {"winograd": 0.5}  # to compile


def in_the_runtime(facts: Facts, node: ir.Node) -> float:
    x, y = facts.shape_of(node.inputs[0]), facts.shape_of(node.outputs[0])
    if facts.roles[node] is not Role.WINDOWED:
        return _product(facts, node)
    if node.op_type in _POOLS:
        taps = math.prod(y) * math.prod(node.attributes.get_ints("kernel_shape", ()))
        return taps * (_BLOCKED_TAP if is_blocked(facts, node) else _PLAIN_TAP)
    groups, (_, depth, *kernel) = node.attributes.get_int("group", 1), facts.shape_of(node.inputs[1])
    taps = math.prod(kernel)
    if node.op_type == "ConvTranspose":
        spread = x[0] * math.prod(x[2:]) * y[1] * taps
        return math.prod(x) * depth * taps * _MULTIPLY_ADD + spread * _UNFOLDED + x[0] * groups * _GROUP
    terms, weights = math.prod(y) * depth * taps, y[1] * depth * taps
    if is_blocked(facts, node):
        block = max(BLOCK, session_target().vector_bytes // 4)
        padded = terms * rounded_up(y[1], block) / max(y[1], 1)
        if depth == 1 and groups > 1:
            return padded * _BLOCKED_TAP
        return (padded + _FEW_ROWS * weights) * _BLOCKED_MULTIPLY_ADD + math.prod(y) * _BLOCKED_RESULT
    unfolded = 0 if taps == 1 and x[2:] == y[2:] else y[0] * math.prod(y[2:]) * x[1] * taps
    products = (terms + _FEW_ROWS * weights) * _MULTIPLY_ADD + math.prod(x) * _PACKED
    return products + unfolded * _UNFOLDED + x[0] * groups * _GROUP


def _product(facts: Facts, node: ir.Node) -> float:
    """Of ``[rows, terms]`` and ``[terms, columns]``, the three counts multiply to the square of the work."""
    x, weights, y = (math.prod(facts.shape_of(value)) for value in (*node.inputs[:2], node.outputs[0]))
    if node.op_type == "MatMulNBits":
        weights = node.attributes.get_int("K", 1) * node.attributes.get_int("N", 1)
    elif not is_weight(node.inputs[1]):
        shape = facts.shape_of(node.inputs[0])
        return y * shape[-2 if node.attributes.get_int("transA") and len(shape) > 1 else -1] * _MULTIPLY_ADD
    time = (math.sqrt(x * weights * y) + _FEW_ROWS * weights) * _MULTIPLY_ADD
    *rows, _ = facts.specs[node.outputs[0]].shape or (1,)
    may_be_one_row = all(size == 1 or not isinstance(size, int) for size in rows)
    return time * (1 + _SLOWER_FROM_MEMORY) if may_be_one_row and weights >= _LARGE_WEIGHTS else time


def is_blocked(facts: Facts, node: ir.Node) -> bool:
    """Whether the runtime would run this convolution or pool in its blocked layout, on a processor that has one."""
    if facts.roles.get(node) is not Role.WINDOWED or node.op_type in ("ConvTranspose", "LpPool"):
        return False
    x, y = facts.shape_of(node.inputs[0]), facts.shape_of(node.outputs[0])
    if len(x) != 4 or facts.specs[node.outputs[0]].dtype != np.float32:
        return False
    if node.op_type in _POOLS:
        return x[1] % BLOCK == 0
    groups = node.attributes.get_int("group", 1)
    if groups == 1:
        fits = x[1] < BLOCK or x[1] % _BLOCKED_MULTIPLE == 0
    elif groups == x[1] == y[1]:
        fits = groups % _BLOCKED_MULTIPLE == 0
    else:
        fits = x[1] % (groups * BLOCK) == y[1] % (groups * BLOCK) == 0
    return fits and is_weight(node.inputs[1])


def kept_blocked(facts: Facts, nodes: Iterable[ir.Node], left: Collection[ir.Node]) -> set[ir.Node]:
    """The nodes that the runtime can run in its blocked layout, after the convolutions that are ``left`` to it."""
    found = {node for node in left if node.op_type not in _POOLS and is_blocked(facts, node)}
    for node in nodes if found else ():
        sources = [value.producer() for value in node.inputs if value is not None and not is_weight(value)]
        if node.op_type in _KEEP_BLOCKS and sources and found.issuperset(sources):
            found.add(node)
    return found.difference(left)


def compiled(contraction: steps.Contraction, number: Callable[[Size], int]) -> float:
    layer = contraction.layer.with_numbers(number)
    lanes = session_target().vector_bytes // contraction.dtype.itemsize
    if layer.channels == layer.outputs == 1:
        return float(layer.rows * rounded_up(layer.groups, lanes) * layer.taps * _TAP)
    outputs: float = rounded_up(layer.outputs, lanes)
    if _algorithm_of(contraction) == "few_outputs":
        outputs = min(outputs, layer.outputs * _FEW_OUTPUTS_SHARE)
    weights = layer.groups * layer.taps * layer.channels * outputs
    return float((layer.rows + _FEW_ROWS) * weights * winograd.share_of_direct(contraction, layer) * _MULTIPLY_ADD)


def seconds_to_compile(contraction: steps.Contraction) -> float:
    """Beyond those of a kernel."""
    return _SECONDS.get(_algorithm_of(contraction), 0)


def _algorithm_of(contraction: steps.Contraction) -> str:
    return contraction.function.__module__.rpartition(".")[2]
