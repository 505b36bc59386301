"""Serves a node with one of ort-lite's kernels: a built-in operator's, or one compiled from the node's definition."""

import math
from collections.abc import Sequence

import onnx
import onnx_ir as ir

from ort_lite import TensorSpec
from ort_lite._base.opsets import OLDEST_WRITTEN_OPSET
from ort_lite.graphs import _definitions
from ort_lite.graphs._builder.emitter import Emitter
from ort_lite.graphs._definitions.calls import Call, Unrepairable, Values, Writer
from ort_lite.graphs._definitions.upgrades import next_upgrade
from ort_lite.graphs._fusion import function_format
from ort_lite.graphs._fusion.region_code import RegionCode, Signature, Unfit, name_by_content
from ort_lite.graphs._model.values import INFERRED, constant_of, spec_from, spec_of, type_from
from ort_lite.graphs._rewrites import rules
from ort_lite.graphs._rewrites.rules.match import NoMatch

# Below this many elements, casts cost too little to be worth the time to compile.
_FEWEST_ELEMENTS = 1 << 14
# They do little for each element, so a cast before and after takes as long as they do.
BOUND_BY_MEMORY = frozenset(
    {"Abs", "Add", "BatchNormalization", "Ceil", "Clip", "Div", "Elu", "Equal", "Erf", "Exp", "Floor", "Gelu"}
    | {"GlobalAveragePool", "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "InstanceNormalization"}
    | {"LayerNormalization", "LeakyRelu", "Less", "LessOrEqual", "Log", "LogSoftmax", "Max", "Mean", "Min", "Mul"}
    | {"Neg", "PRelu", "Reciprocal", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "RMSNormalization"}
    | {"Sigmoid", "Sign", "Softmax", "Sqrt", "Sub", "Sum", "Tanh", "Where"}
)


def is_faster_than_casts(call: Call) -> bool:
    """A compiled kernel converts narrow types as it reads and writes them, where each Cast is a pass over memory."""
    specs = [spec_of(value) for value in call.inputs if value is not None]
    known = [(spec.dtype, spec.dims) for spec in specs if spec and spec.dims is not None]
    if call.domain or call.op_type not in BOUND_BY_MEMORY or len(known) < len(specs):
        return False
    large = [dtype for dtype, dims in known if _may_be_large(dims)]
    return bool(large) and all(dtype.itemsize <= 2 for dtype in large)


def _may_be_large(dims: Sequence[int | str | None]) -> bool:
    sizes = [size for size in dims if isinstance(size, int)]
    return len(sizes) < len(dims) or math.prod(sizes) >= _FEWEST_ELEMENTS


def as_built_in(graph: Writer, call: Call) -> Values:
    if call.domain or call.op_type not in rules.ONE_FOR_ONE:
        raise Unrepairable("no built-in operator computes it")
    node = ir.Node("", call.op_type, call.inputs, call.attributes.values(), num_outputs=call.output_count)
    emitter = Emitter(graph.opset)
    try:
        match = rules.ONE_FOR_ONE[call.op_type](node, call.opset)
        specs = match.operator.infer(match.specs, match.attributes, call.output_count)
    except (NoMatch, TypeError, ValueError) as error:
        raise Unrepairable(str(error)) from None
    inputs = [x if isinstance(x, ir.Value) else graph.constant(x, x.dtype) for x in match.inputs]
    results = emitter._add_custom(match.operator, inputs, match.attributes, specs, None)
    for value, spec in zip(results, specs, strict=True):
        value.meta[INFERRED] = type_from(spec)
    graph.nodes += emitter._nodes
    return results


def as_region(graph: Writer, call: Call) -> Values:
    """A region of this one node. It holds its own body, so a session compiles it, also from a saved model."""
    if call.domain or next_upgrade(call, OLDEST_WRITTEN_OPSET):
        raise Unrepairable("it does not compile at this opset")
    node, types = call.to_proto(), call.output_types()
    given = {name: value for name, value in zip(node.input, call.inputs, strict=True) if name}
    constants = [_constant(node.input[at], given.pop(node.input[at])) for at in _definitions.size_inputs(node)]
    inputs, outputs = [*map(spec_of, given.values())], [*map(spec_from, types)]
    if not all(inputs) or not all(outputs):
        raise Unrepairable("the type of an input or an output is not known")
    imports = [onnx.helper.make_opsetid("", max(call.opset, OLDEST_WRITTEN_OPSET))]
    function = onnx.helper.make_function("", "", list(given), node.output, [*constants, node], imports)
    expected = [TensorSpec(x.dtype, function_format.UNKNOWN_RANK if x.dims is None else x.dims) for x in inputs if x]
    signature = Signature(expected, [spec.dtype for spec in outputs if spec])
    name_by_content(function, signature)
    try:
        RegionCode(function, signature).usual_program("usual")
    except Exception as error:  # the node is data from outside
        raise Unrepairable(str(Unfit.because_of(error))) from None
    attributes = {function_format.BODY_ATTRIBUTE: function_format.body_attribute(function, signature)}
    return graph.add(Call(function.domain, function.name, 1, [*given.values()], attributes, len(outputs)), types)


def _constant(name: str, value: ir.Value) -> onnx.NodeProto:
    if (array := constant_of(value)) is None:
        raise Unrepairable("its sizes or axes are not constants")
    return onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(array))
