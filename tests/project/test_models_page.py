"""What docs/models.md tells a user to do works."""

import re

import numpy as np
import onnx
import pytest
from onnx.helper import make_node as node
from repairing import one_node, parsed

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
    ("words", "model"),
    [
        ("Could not find an implementation for", one_node("Add", [X, X], 6)[0]),
        ("No Op registered for", one_node("Trilu", [X], 11)[0]),
        ("is deprecated in domain_version", one_node("Upsample", [X], 11, [f32([1, 1, 2, 2])])[0]),
        ("Unrecognized attribute", one_node("ReduceMax", [X], 18, axes=[0])[0]),
        ("not in range [min=", one_node("Squeeze", [X], 11, [np.array([0])])[0]),
        ("bound to different types", one_node("Add", [X, X.astype("e")], 13)[0]),
        ("of input parameter", one_node("Reshape", [X, np.int32([4])], 13)[0]),
        ("does not match expected type", negation(output=np.float64)),
        ("Unsupported model IR version", negation(ir_version=99)),
        ("under development", negation(opsets=[("", 13), ("ai.onnx.ml", 99)])),
        ("Missing opset in the model", negation(opsets=[])),
        ("two nodes with same node name", parsed("(float x) => (float y) { [n] a = Neg(x) [n] y = Neg(a) }")),
        ("Duplicate definition of name", parsed("(float x) => (float y) { y = Neg(x) y = Neg(x) }")),
        ("must be provided, but not both", parsed(RESIZE)),
        ("Can't merge shape info", parsed(BRANCHES, 10)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_table_quotes_the_runtime_and_its_advice_works(words, model):
    assert f"`{words}`" in PAGE
    with pytest.raises(Exception, match=re.escape(words)):
        stock(model)
    stock(graphs.repair(model).model)


def test_quantizing_around_an_operator_whose_domain_is_not_imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```py\n(.*?)```", PAGE.partition("## Quantizing")[2], re.DOTALL)
    exec("\n".join(blocks), {})
    for name, op_type, count in [("dynamic.onnx", "MatMulInteger", 2), ("static.onnx", "QuantizeLinear", 4)]:
        assert [found.op_type for found in onnx.load(name).graph.node].count(op_type) == count
        session = InferenceSession(name)
        assert [found.op_type for found in session.custom_nodes()] == ["Rank"]
        np.testing.assert_allclose(session.run(None, {"x": f32([[1, -1], [-1, 1]])})[0], [[2, 1], [4, 3]], atol=0.05)
