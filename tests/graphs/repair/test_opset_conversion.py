"""A node must compute the same after it has followed its model to another opset.

The oracle is the runtime at the node's own opset, and for opsets that it lacks, numpy.
"""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper
from repairing import assert_close, one_node, opset_of

from ort_lite import graphs
from ort_lite._base.opsets import NEWEST_OPSET
from ort_lite.graphs._definitions import upgrades, versions
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._repair.changes import Changes
from ort_lite.graphs._repair.planner import Planner
from support import f32, normal, stock

X = normal(2, 4, 3, 5)
ROWS = normal(4, 3)
STATISTICS = [np.abs(normal(4, seed=seed)) for seed in range(4)]
SCALES = [f32([1, 1, *pair]) for pair in ((2, 3), (1.5, 2.7), (1, 1.3))]
SHRINKING = [f32([1, 1, *pair]) for pair in ((0.5, 0.6), (0.7, 2.5), (1.4, 0.3))]
NOTHING = f32([])
ABSENT = None


def cases(op_type, opset, inputs, constants=((),), outputs=1, **choices):
    """One for each choice of further inputs and of attributes."""
    for further, *values in itertools.product(constants, *choices.values()):
        attributes = {name: value for name, value in zip(choices, values, strict=True) if value is not ABSENT}
        yield op_type, opset, inputs, further, outputs, attributes


REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
KNOWN_TO_THE_RUNTIME = [
    *(cases(name, 7, [X], axis=[ABSENT, 0, 2, 3, -1, -2]) for name in ("Softmax", "LogSoftmax", "Hardmax")),
    *(cases(f"Reduce{name}", 7, [abs(X)], axes=[ABSENT, [0], [3, 1]], keepdims=[0]) for name in REDUCTIONS),
    cases("Squeeze", 7, [X[:1, :, :1]], axes=[ABSENT, [0], [0, 2]]),
    cases("Unsqueeze", 7, [X], axes=[[0], [5, 1]]),
    cases("Split", 7, [X], outputs=2, axis=[1], split=[ABSENT, [1, 3]]),
    cases("Slice", 7, [X], starts=[[1, -3]], ends=[[99, -1]], axes=[ABSENT, [3, 1]]),
    cases("TopK", 7, [X], outputs=2, k=[2], axis=[ABSENT, 1]),
    cases("Clip", 7, [f32([-np.inf, -1, 0.2, 3, np.inf])], min=[ABSENT, -0.5], max=[ABSENT, 0.5]),
    cases("Pad", 7, [X], pads=[[0, 0, 1, 2, 0, 0, 2, -1]], mode=[ABSENT, "reflect", "edge"], value=[ABSENT, 3.0]),
    cases("Dropout", 7, [X], ratio=[ABSENT, 0.3]),
    cases("BatchNormalization", 7, [X], [STATISTICS], spatial=[ABSENT, 1], epsilon=[0.5]),
    cases("Upsample", 7, [X], scales=[found.tolist() for found in SCALES], mode=[ABSENT, "linear"]),
    *(cases("Upsample", 9, [X, scales], mode=["nearest", "linear"]) for scales in SCALES),
    *(cases("Resize", 10, [X, scales], mode=["nearest", "linear"]) for scales in SCALES[1:] + SHRINKING),
    cases("Resize", 10, [X], [[scales] for scales in SCALES + SHRINKING], mode=["nearest", "linear"]),
    cases("Resize", 11, [X], [[NOTHING, SCALES[1]], [NOTHING, NOTHING, np.array([2, 4, 7, 3])]],
          coordinate_transformation_mode=[ABSENT, "tf_half_pixel_for_nn", "align_corners"]),
    cases("Scatter", 9, [ROWS, np.array([[2, 0, 1]]), -ROWS[:1]], axis=[ABSENT, 1]),
    cases("OneHot", 9, [np.array([0, -1, 5])], [[np.array(3), f32([0, 1])]]),
    cases("RoiAlign", 10, [X, f32([[0.4, 0.2, 0.6, 2.1]]), np.array([1])], mode=["avg", "max"], output_width=[2]),
    cases("GridSample", 16, [X, normal(2, 2, 3, 2)], mode=[ABSENT, "bilinear", "nearest", "bicubic"]),
    cases("DFT", 17, [X[..., :2].copy()], [(), [np.array(6)]], axis=[ABSENT, 2]),
    cases("ConvTranspose", 7, [X], [[normal(4, 1, 3, 3)]], strides=[[2, 2]],
          auto_pad=[ABSENT, "SAME_UPPER", "SAME_LOWER"]),
    cases("LSTM", 7, [X[0]], [[normal(1, 8, 5), normal(1, 8, 2)]], outputs=3, hidden_size=[2]),
    *(cases(name, 10, [X], kernel_shape=[[2, 2]], strides=[[2, 2], [3, 3]], ceil_mode=[0, 1])
      for name in ("MaxPool", "AveragePool")),
    cases("Affine", 7, [X], alpha=[2.0], beta=[3.0]),
    cases("ImageScaler", 7, [X], scale=[2.0], bias=[[1.0, 2, 3, 4]]),
    cases("Scale", 7, [X], scale=[2.0]),
    *(cases(name, 7, [X], alpha=[2.0], beta=[0.5]) for name in ("ScaledTanh", "ParametricSoftplus")),
    cases("DynamicSlice", 7, [X, np.array([1]), np.array([3]), np.array([1])]),
    cases("Crop", 7, [X], border=[[1, 0, 2, 1], [0, 1, 0, 0]], scale=[ABSENT, [2, 2]]),
    cases("ThresholdedRelu", 7, [X], alpha=[ABSENT, 0.2]),
    cases("LayerNormalization", 11, [X], [[normal(3, 5)]], axis=[2]),
]  # fmt: skip


def converted(model, opset):
    document = Document(model)
    planner = Planner(document, with_own_kernels=False)
    plan = planner.plan_at(opset)
    assert not plan.inexpressible
    planner.carry_out(plan, Changes())
    return document.to_proto()[0]


def without_ranks(model):
    equivalent = onnx.ModelProto.FromString(model.SerializeToString())
    for found in equivalent.graph.input:
        found.type.tensor_type.ClearField("shape")
    return equivalent


@pytest.mark.sweep
def test_upgrades_against_the_runtime_at_the_old_opset():
    count, newest = 0, runtime.usable_opset("", NEWEST_OPSET)
    for op_type, opset, inputs, constants, outputs, attributes in itertools.chain(*KNOWN_TO_THE_RUNTIME):
        model, feeds = one_node(op_type, inputs, opset, constants, outputs, **attributes)
        expected = stock(model).run(None, feeds)
        targets = {*upgrades.UPGRADES.get(op_type, ()), 13, 21 if op_type == "RoiAlign" else newest}
        for position, target in enumerate(sorted(found for found in targets if found > opset)):
            new = converted(without_ranks(model) if position % 2 else model, target)
            assert opset_of(new) == target
            try:
                assert_close(stock(new).run(None, feeds), expected, 1e-5)
            except Exception as error:
                pytest.fail(f"{op_type} from {opset} to {target}, with {attributes} and {constants}: {error}")
            count += 1
    assert count > 400


@pytest.mark.parametrize("pair", [(0.5, 1.1), (1.1, 0.9), (1.1, 1.1), (0.5, 1), (0.7, 2.5)])
def test_resize_10_with_an_axis_that_grows_by_less_than_an_element(pair):
    x, scales = normal(1, 1, 4, 7), f32([1, 1, *pair])
    for model, feeds in (one_node("Resize", [x], 10, [scales]), one_node("Resize", [x, scales], 10)):
        assert_close(stock(converted(model, 11)).run(None, feeds), stock(model).run(None, feeds))


BINARY = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Greater": np.greater,
}
BINARY |= {"Less": np.less, "Equal": np.equal, "And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor}


@pytest.mark.parametrize("op_type", BINARY)
def test_every_broadcast_before_opset_7(op_type):
    dtype = bool if op_type in ("And", "Or", "Xor") else np.int32 if op_type == "Equal" else np.float32
    draw = np.random.default_rng(0).integers
    lowest = 0 if dtype is bool else 1
    a = draw(lowest, lowest + 2, (2, 2, 2)).astype(dtype)
    for rank, axis in [(0, ABSENT), (1, ABSENT), (1, 0), (1, 1), (2, 0), (2, 1)][:: 1 if op_type == "Mul" else 2]:
        b = (lowest + np.arange(2**rank) % 3 % 2).reshape((2,) * rank).astype(dtype)
        start = 3 - rank if axis is ABSENT else axis
        spread = np.array([b[index[start : start + rank]] for index in np.ndindex(a.shape)]).reshape(a.shape)
        model, feeds = one_node(op_type, [a, b], 6, broadcast=1, **({} if axis is ABSENT else {"axis": axis}))
        assert_close(stock(graphs.repair(model).model).run(None, feeds), [BINARY[op_type](a, spread)], 1e-6)


def per_channel(values):
    return values[:, None, None]


@pytest.mark.parametrize(
    ("op_type", "opset", "inputs", "attributes", "expected"),
    [
        ("PRelu", 6, [X, STATISTICS[0]], {}, np.where(X > 0, X, X * per_channel(STATISTICS[0]))),
        ("PRelu", 6, [X, f32([3])], {}, np.where(X > 0, X, X * 3)),
        ("Selu", 1, [X], {}, 1.0507 * np.where(X > 0, X, 1.6732 * np.expm1(X))),
        ("Gemm", 6, [ROWS, ROWS, STATISTICS[0]], {"broadcast": 1, "transB": 1}, ROWS @ ROWS.T + STATISTICS[0]),
        ("Dropout", 6, [X], {"is_test": 1}, X),
        ("GlobalLpPool", 1, [X], {"p": 1.0}, abs(X).sum((2, 3), keepdims=True)),
        ("Upsample", 1, [X], {"height_scale": 2.0, "width_scale": 3.0}, X.repeat(2, 2).repeat(3, 3)),
        ("Clip", 1, [X], {"min": 0.0, "consumed_inputs": [0]}, np.maximum(X, 0)),
        ("BatchNormalization", 6, [X, *STATISTICS], {"is_test": 1, "epsilon": 1.0},
         (X - per_channel(STATISTICS[2])) * per_channel(STATISTICS[0] / np.sqrt(STATISTICS[3] + 1))
         + per_channel(STATISTICS[1])),
    ],
)  # fmt: skip
def test_operators_before_opset_7(op_type, opset, inputs, attributes, expected):
    model, feeds = one_node(op_type, inputs, opset, **attributes)
    for target in (7, 21):
        assert_close(stock(converted(model, target)).run(None, feeds), [expected], 2e-6)


def test_group_normalization_gets_a_scale_for_each_channel():
    x, scale, bias = normal(1, 4, 3), f32([2, 3]), f32([0, 1])
    groups = x.reshape(2, 6)
    normalized = (groups - groups.mean(1, keepdims=True)) / np.sqrt(groups.var(1, keepdims=True) + np.float32(1e-5))
    model, feeds = one_node("GroupNormalization", [x], 18, [scale, bias], num_groups=2)
    expected = (normalized * scale[:, None] + bias[:, None]).reshape(x.shape)
    assert_close(stock(converted(model, 21)).run(None, feeds), [expected], 1e-5)


def signature(schema):
    defaults = {name: helper.get_attribute_value(found.default_value) if found.default_value.name else None
                for name, found in schema.attributes.items() if name != "consumed_inputs"}  # fmt: skip
    return defaults, {name for name, found in schema.attributes.items() if found.required}


def test_every_version_that_drops_an_attribute_or_changes_a_default_has_an_upgrade():
    harmless = {("Clip", 6), ("GRU", 3)}  # a default is written down, or spelt rightly
    for schema in onnx.defs.get_all_schemas_with_history():
        name, version = schema.name, schema.since_version
        older = runtime.standard_schema("", name, {"": version - 1})
        if schema.domain or older is None or version > NEWEST_OPSET or (name, version) in harmless:
            continue
        (before, was_required), (after, required) = signature(older), signature(schema)
        differs = any(key not in after or after[key] != value for key, value in before.items())
        if differs or required - was_required or schema.deprecated:
            assert version in upgrades.UPGRADES.get(name, ()), (name, version)
    assert all(version > versions.OLDEST_TARGET for _, version in versions.NEEDS)
