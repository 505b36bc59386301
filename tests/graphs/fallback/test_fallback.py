import math

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.helper import make_node as node

from ort_lite import CustomNode, InferenceSession, LoadError
from support import assert_same, declared, f32, model_of, node_model, normal, stock


def served(model, **keywords):
    with pytest.warns(UserWarning, match="has no kernel") as caught:
        session = InferenceSession(model, **keywords)
    assert len(caught) == 1
    return session


@pytest.mark.parametrize("host", ["bridge", "extensions"])
def test_only_the_nodes_without_a_kernel_fall_back(host):
    feeds = {"flag": np.array([True, False]), "small": np.int16([4, -4]), "x": f32([1, 2])}
    nodes = [
        node("Where", ["flag", "no", "flag"], ["a"]),
        node("Where", ["flag", "x", "zero"], ["b"]),
        node("Min", ["small", "limit"], ["c"]),
    ]
    model = model_of(nodes, feeds, ["a", "b", "c"], {"no": False, "zero": f32(0), "limit": np.int16(1)})
    session = served(model, host=host)
    assert set(session.custom_nodes()) == {
        CustomNode("a", "", "Where", "repaired"),
        CustomNode("c", "", "Min", "repaired"),
    }
    assert [result.tolist() for result in session.run(None, feeds)] == [[False, False], [1, 0], [1, -4]]
    with pytest.raises(LoadError, match=r"(?s)Where \(type\).*Min \(type\).*fallback=True"):
        InferenceSession(model, fallback=False)


def test_erf_and_conv_keep_float64_accuracy():
    x = normal(1, 1, 9, dtype=float)
    model = model_of(
        [node("Conv", ["x", "w"], ["c"]), node("Erf", ["c"], ["y"])], {"x": x}, ["y"], {"w": [[[0.1, 0.7]]]}
    )
    expected = [math.erf(0.1 * left + 0.7 * right) for left, right in zip(x.flat, x.flat[1:], strict=False)]
    np.testing.assert_allclose(served(model).run(None, {"x": x})[0].ravel(), expected, 1e-14)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "path"),
    [
        ("MaxRoiPool", [normal(1, 2, 6, 6), f32([[0, 1, 0, 4, 5]])], {"pooled_shape": [2, 3]}, "repaired"),
        ("RoiAlign", [normal(1, 2, 6, 6), f32([[1, 0, 4, 5]]), np.array([0])], {"output_width": 2}, "repaired"),
    ],
)
def test_an_opset_without_a_kernel(op_type, inputs, attributes, path):
    (old, feeds), (new, _) = (node_model(op_type, inputs, opset=opset, **attributes) for opset in (21, 22))
    session = served(new)
    assert [record.path for record in session.custom_nodes()] == [path]
    np.testing.assert_allclose(session.run(None, feeds), stock(old).run(None, feeds), 1e-5)


def test_in_a_subgraph_after_a_custom_node_and_with_external_data(tmp_path):
    inner = helper.make_graph([node("Erf", ["p"], ["e"])], "inner", [], [declared("e", float, None)])
    nodes = [
        node("PowFusion", ["x", "w"], ["p"], domain="ai.ortlite"),
        node("If", ["yes"], ["y"], then_branch=inner, else_branch=inner),
    ]
    feeds = {"x": np.array(0.5), "yes": np.array(True)}
    onnx.save(model_of(nodes, feeds, ["y"], {"w": np.ones(5000)}), tmp_path / "m.onnx", save_as_external_data=True)
    assert_same(served(tmp_path / "m.onnx").run(None, feeds)[0], np.full(5000, math.erf(0.5)))


def test_conv_transpose_with_groups():
    inputs = [normal(1, 4, 3, 3), normal(4, 3, 2, 2), normal(6)]
    (single, feeds), (double, wide) = (
        node_model("ConvTranspose", [x.astype(t) for x in inputs], group=2) for t in "fd"
    )
    np.testing.assert_allclose(served(double).run(None, wide), stock(single).run(None, feeds), atol=1e-5)


def test_hardmax_flattens_before_opset_13():
    model, feeds = node_model("Hardmax", [np.array([[[1.0, 2], [4, 3]]])], opset=11)
    assert served(model).run(None, feeds)[0].tolist() == [[[0, 0], [1, 0]]]


def test_a_model_stamped_newer_than_the_runtime_opens():
    model, feeds = node_model("Abs", [f32([-1])], opset=onnx.defs.onnx_opset_version())
    model.ir_version = onnx.IR_VERSION
    with pytest.warns(UserWarning):
        assert InferenceSession(model).run(None, feeds)[0] == 1
