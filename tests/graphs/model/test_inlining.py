"""Local functions keep their meaning when a rewrite inlines them."""

import numpy as np
import onnx
import pytest

from ort_lite import LoadError, graphs
from support import f32, stock

HEADER = '<ir_version: 9, opset_import: ["": 17, "l": 1]>'
LOCAL = '<domain: "l", opset_import: ["": 17, "l": 1]>'


def parsed(graph, *functions):
    return onnx.parser.parse_model("\n".join([HEADER, graph, *(f"{LOCAL} {function}" for function in functions)]))


def results(model, **feeds):
    rewritten = [rewrite(model).model for rewrite in (graphs.optimize, graphs.lower)]
    assert not any(found.functions for found in rewritten)
    first, second = ([result.tolist() for result in stock(found).run(None, feeds)] for found in rewritten)
    assert first == second
    return first


def test_a_loop_in_a_function_does_not_capture_the_callers_name():
    model = parsed(
        "g (float x) => (float y) { y = l.F(x) }",
        """F (a) => (b) {
            n = Constant <value = int64 {3}> ()
            b = Loop (n, , a) <body = turn (int64 i, bool c, float x) => (bool d, float z) {
                d = Identity(c)
                z = Add(x, a)
            }>
        }""",
    )
    assert results(model, x=f32(1)) == [4]


def test_a_functions_names_do_not_clash_with_a_later_branch():
    model = parsed(
        """g (float x, bool c) => (float y) {
            m = l.F(x)
            y = If (c) <then_branch = a () => (float t) { t = Neg(m) },
                        else_branch = b () => (float t_1) { t_1 = Abs(m) }>
        }""",
        "F (a) => (b) { t = Add(a, a) b = Mul(t, t) }",
    )
    assert results(model, x=f32(1), c=np.array(True)) == [-4]


def test_absent_inputs_and_outputs_and_outputs_that_are_inputs():
    model = parsed(
        "g (float x) => (float y, float z, float w) { y, z, w = l.F(x) }",
        "F (a, low) => (a, b, b, unused) { unused = Neg(a) b = Clip(unused, low) }",
    )
    assert results(model, x=f32(2)) == [2, -2, -2]


def test_a_graph_passed_as_an_attribute_reads_the_callers_values():
    model = parsed(
        """g (float x, bool c) => (float y) {
            t = Neg(x)
            y = l.F <branch = given () => (float r) { r = Identity(t) }> (x, c)
        }""",
        """F <branch> (a, c) => (b) {
            t = Add(a, a)
            b = If (c) <then_branch: graph = @branch, else_branch = own () => (float s) { s = Identity(t) }>
        }""",
    )
    assert [results(model, x=f32(1), c=np.array(choice)) for choice in (True, False)] == [[-1], [2]]


@pytest.mark.parametrize(
    ("function", "message"),
    [("F (a, b) => (c) { c = l.F(b, a) }", "l::F calls itself"), ("F (a) => (c) { c = Neg(a) }", "has 2 inputs")],
)
def test_a_call_that_cannot_be_made(function, message):
    with pytest.raises(LoadError, match=message):
        graphs.inspect(parsed("g (float x) => (float y) { y = l.F(x, x) }", function))
