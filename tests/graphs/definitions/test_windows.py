"""Convolutions and pools at the edges of their definitions. ``test_generated_layers.py`` has the usual cases."""

import numpy as np
import pytest
from compiling import run_on
from direct_layers import evaluate
from regions import check, function_of, on_stock, operator_of, session_of

from ort_lite import InferenceSession
from support import IS_SOAK, node_model, normal

ROW, TAPS = normal(2, 3, 9) * 4, normal(4, 3, 2)
SMALL = [(0, 3, 5), (1, 3, 0), (1, 0, 5), (0, 3, 0), (1, 3, 1), (1, 3, 2), (1, 3, 3), (1, 3, 4)]


def outcome(run, *inputs):
    try:
        return run(*inputs)[0]
    except Exception as error:
        return error


NODES = [
    ("AveragePool<kernel_shape = [4], strides = [3], pads = [1, 0]>(x0)", ()),
    ("Conv<kernel_shape = [2], pads = [1, 1]>(x0, x1)", (TAPS,)),
    ("MaxPool<kernel_shape = [5], strides = [2]>(x0)", ()),
    ("AveragePool<kernel_shape = [5], strides = [2], ceil_mode = 1>(x0)", ()),
    ("Conv<kernel_shape = [2], strides = [2], pads = [1, 1], dilations = [3]>(x0, x1)", (TAPS,)),
    ("ConvTranspose<kernel_shape = [3], strides = [2], pads = [2, 1]>(x0, x1)", (normal(3, 2, 3),)),
]


@pytest.mark.parametrize(
    ("text", "weights", "path"),
    [
        *((*node, "numpy") for node in NODES),
        *(pytest.param(*node, "compiled", marks=pytest.mark.sweep) for node in (NODES if IS_SOAK else NODES[:2])),
    ],
)
def test_empty_inputs_and_windows_that_do_not_fit_act_as_on_the_runtime(text, weights, path):
    function = function_of(f"y = {text}", 1 + len(weights))
    run = operator = operator_of(function, [ROW, *weights], [ROW])
    if path == "compiled":
        session = session_of(operator, ROW, *weights, shapes="dynamic")
        run = lambda *inputs: run_on(session, *inputs)  # noqa: E731
    for shape in SMALL:
        inputs = normal(*shape), *weights
        found, expected = outcome(run, *inputs), outcome(on_stock, function, *inputs)
        if isinstance(expected, Exception):
            assert isinstance(found, Exception) and "shape" in str(found), shape
        else:
            np.testing.assert_allclose(found, expected, 1e-5, 1e-5, strict=True, err_msg=str(shape))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ("strides = [0]", "must be positive"),
        ("pads = [-1, 0]", "no pad negative"),
        ("pads = [1]", "do not suit 1 spatial axes"),
        ("group = 0", "group is 0"),
        ("group = 2", "does not suit a weight"),
        ("kernel_shape = [3]", "the weight has the shape"),
        ('auto_pad = "SAME"', "its auto_pad is 'SAME'"),
    ],
)
def test_a_faulty_convolution_is_refused(attributes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        operator_of(function_of(f"y = Conv<{attributes}>(x0, x1)", 2), [ROW, TAPS], [ROW])(ROW, TAPS)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Relu", []),
        ("Tanh", []),
        ("Sigmoid", []),
        ("LeakyRelu", [0.1]),
        ("Clip", [-1.0, 2.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_fused_conv_adds_its_residual_before_the_activation(name, parameters):
    given = f", activation_params = {parameters}" if parameters else ""
    text = f'y = com.microsoft.FusedConv<activation = "{name}"{given}, pads = [0, 1]>(x0, x1, x2, x3)'
    check(text, ROW, TAPS, normal(4), normal(2, 4, 9), shapes=("static",) * (name == "Clip"), tolerance=10)


@pytest.mark.parametrize(
    "activation",
    [
        *(f'"{name}"' for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
        *(f'"{name}", activation_alpha = 0.3' for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
        '"HardSigmoid", activation_alpha = 0.3, activation_beta = 0.4',
        '"Selu", activation_alpha = 0.3, activation_gamma = 2.0',
    ],
)
def test_fused_gemm(activation):
    text = f"y = com.microsoft.FusedGemm<alpha = 0.5, beta = 2.0, transB = 1, activation = {activation}>(x0, x1, x2)"
    check(text, normal(3, 5), normal(4, 5), normal(4), shapes=("static",) * ("Selu" in activation), tolerance=10)


@pytest.mark.filterwarnings("ignore:ONNX Runtime has no kernel")
@pytest.mark.parametrize(
    ("op_type", "shapes", "attributes"),
    [
        ("Conv", [(2, 5, 9), (6, 5, 3), (6,)], {"pads": [1, 2]}),
        ("ConvTranspose", [(2, 5, 9), (5, 6, 3), (6,)], {"strides": [2]}),
    ],
)
def test_float64_is_compiled_and_keeps_its_accuracy(op_type, shapes, attributes):
    inputs = [normal(*shape, dtype=float) for shape in shapes]
    inputs[0][0, 2, 4] = np.inf
    model, feeds = node_model(op_type, inputs, shapes="static", **attributes)
    session = InferenceSession(model, kernels="compiled")
    assert [found.path for found in session.custom_nodes()] == ["repaired"]
    np.testing.assert_allclose(session.run(None, feeds)[0], evaluate(model.graph.node, feeds)["y0"], 0, 1e-14)
