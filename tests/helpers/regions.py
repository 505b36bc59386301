"""Runs nodes as one region, and as they are on the stock runtime."""

import numpy as np
import onnx
import onnxruntime
from authoring import session_for
from compiling import assert_like_numpy, run_on
from onnx import helper, numpy_helper

from ort_lite._custom_ops import registry
from ort_lite.graphs._definitions import region_operator
from support import quiet_options

DOMAINS = {"com.microsoft": 1, "com.microsoft.nchwc": 1}


def function_of(text, input_count=1, opset=21, outputs="y"):
    """``text`` is nodes in ONNX's syntax. The inputs are ``x0``, ``x1`` and so on."""
    inputs = ", ".join(f"x{at}" for at in range(input_count))
    imports = ", ".join(f'"{domain}": {version}' for domain, version in {"": opset, **DOMAINS}.items())
    return onnx.parser.parse_function(
        f'<domain: "test", opset_import: [{imports}]> F ({inputs}) => ({outputs}) {{{text}}}'
    )


def integers(**lists):
    """The text of a Constant for each."""
    return "".join(f"{name} = Constant<value_ints = {list(values)}>() " for name, values in lists.items())


def constant(name, value):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(value)))


def operator_of(function, inputs, results):
    return region_operator(function, [x.dtype for x in inputs], [y.dtype for y in results], "test", "Region")


def session_of(operator, *inputs, shapes="static"):
    registry.add(operator)
    return session_for(operator, *inputs, outputs=len(operator.schema.outputs), shapes=shapes, kernels="checked")[0]


def on_stock(function, *inputs):
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
        for name, x in zip(function.input, inputs, strict=True)
    ]
    graph = helper.make_graph(
        function.node, "g", declared, [*map(helper.make_empty_tensor_value_info, function.output)]
    )
    model = helper.make_model(graph, opset_imports=function.opset_import, ir_version=10)
    options = quiet_options(1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, dict(zip(function.input, inputs, strict=True)))


def check(text, *inputs, opset=21, outputs="y", shapes=("dynamic",), tolerance=1):
    """The numpy path and a session both give what the stock runtime does."""
    function = function_of(text, len(inputs), opset, outputs)
    expected = on_stock(function, *inputs)
    operator = operator_of(function, inputs, expected)
    assert_like_numpy(operator(*inputs), expected, tolerance)
    for declared in shapes:
        assert_like_numpy(run_on(session_of(operator, *inputs, shapes=declared), *inputs), expected, tolerance)
    return operator
