"""What docs/models.md tells a user to do works."""

import re

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node
from repairing import assert_close, one_node, parsed, served

from ort_lite import InferenceSession, graphs
from support import ROOT, declared, f32, model_of, normal, stock

PAGE = (ROOT / "docs" / "models.md").read_text()
X = normal(1, 1, 2, 2)
RESIZE = """(float[2] x) => (float[4] y) <int64[1] sizes = {4}, int32[0] nothing = {}> {
    scales = Cast<to = 1>(nothing)
    y = Resize(x, , scales, sizes)
}"""
BRANCHES = """(bool c, float[2] x) => (float[n] y) {
    y = If(c) <then_branch = t () => (float[4] a) { a = Concat<axis = 0>(x, x) },
               else_branch = e () => (float[2] b) { b = Neg(x) }>
}"""


def negation(ir_version=10, opsets=(("", 13),), output=None):
    model = model_of([node("Neg", ["x"], ["y"])], {"x": X}, [declared("y", output)])
    model.ir_version = ir_version
    model.ClearField("opset_import")
    model.opset_import.extend(onnx.helper.make_opsetid(*pair) for pair in opsets)
    return model


@pytest.mark.parametrize(
    ("words", "model", "feeds", "expected"),
    [
        ("Could not find an implementation for", *one_node("Add", [X, X], 6), X + X),
        ("No Op registered for", *one_node("Trilu", [X], 11), np.triu(X)),
        (
            "is deprecated in domain_version",
            *one_node("Upsample", [X], 11, [f32([1, 1, 2, 2])]),
            X.repeat(2, 2).repeat(2, 3),
        ),
        ("Unrecognized attribute", *one_node("ReduceMax", [X], 18, axes=[0]), X),
        ("not in range [min=", *one_node("Squeeze", [X], 11, [np.array([0])]), X[0]),
        ("bound to different types", *one_node("Add", [X, X.astype("e")], 13), X + X.astype("e")),
        ("of input parameter", *one_node("Reshape", [X, np.int32([4])], 13), X.ravel()),
        ("does not match expected type", negation(output=np.float64), {"x": X}, -X.astype(np.float64)),
        ("Unsupported model IR version", negation(ir_version=99), {"x": X}, -X),
        ("under development", negation(opsets=[("", 13), ("ai.onnx.ml", 99)]), {"x": X}, -X),
        ("Missing opset in the model", negation(opsets=[]), {"x": X}, -X),
        (
            "two nodes with same node name",
            parsed("(float x) => (float y) { [n] a = Neg(x) [n] y = Neg(a) }"),
            {"x": f32(3)},
            f32(3),
        ),
        (
            "Duplicate definition of name",
            parsed("(float x) => (float y) { y = Neg(x) y = Neg(x) }"),
            {"x": f32(3)},
            f32(-3),
        ),
        ("must be provided, but not both", parsed(RESIZE), {"x": f32([1, 2])}, f32([1, 1, 2, 2])),
        ("Can't merge shape info", parsed(BRANCHES, 10), {"c": np.array(True), "x": f32([1, 2])}, f32([1, 2, 1, 2])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_table_quotes_the_runtime_and_its_advice_works(words, model, feeds, expected):
    assert f"`{words}`" in PAGE
    with pytest.raises(Exception, match=re.escape(words)):
        stock(model)
    assert_close(stock(graphs.repair(model).model).run(None, feeds), [expected])
    assert_close(served(model).run(None, feeds), [expected])


def test_quantizing_around_an_operator_whose_domain_is_not_imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```py\n(.*?)```", PAGE.partition("## Quantizing")[2], re.DOTALL)
    exec("\n".join(blocks), {})
    for name, op_type, count in [("dynamic.onnx", "MatMulInteger", 2), ("static.onnx", "QuantizeLinear", 4)]:
        assert [found.op_type for found in onnx.load(name).graph.node].count(op_type) == count
        session = InferenceSession(name)
        assert [found.op_type for found in session.custom_nodes()] == ["Rank"]
        np.testing.assert_allclose(session.run(None, {"x": f32([[1, -1], [-1, 1]])})[0], [[2, 1], [4, 3]], atol=0.05)
