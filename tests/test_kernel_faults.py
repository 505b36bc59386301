"""Kernels of the runtime that load, and then fail or are wrong. No repair may lead to one."""

import numpy as np
import pytest
from repairing import BFLOAT16, assert_close, check_repair, one_node, served

from ort_lite import graphs
from support import RUNTIME, f32, normal, stock

ROW = f32([[[1, 2, 3, 4, 5, 6]]])
DILATED = {"kernel_shape": [2], "dilations": [2], "auto_pad": "SAME_UPPER"}


def too_new(model, feeds):
    """So that the model needs a repair, though none of its nodes does."""
    model.ir_version = 99
    return model, feeds


def with_unknown_length(model, feeds):
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "length"
    return model, feeds


WINDOWS = [
    ("AveragePool", [], DILATED, [2, 2, 3, 4, 5, 5]),
    ("AveragePool", [], DILATED | {"count_include_pad": 1}, [1, 2, 3, 4, 5, 2.5]),
    ("LpPool", [], DILATED | {"p": 1}, [2, 4, 6, 8, 10, 5]),
    ("MaxPool", [], DILATED | {"strides": [2]}, [3, 5, 5]),
    ("MaxPool", [], DILATED | {"strides": [2], "auto_pad": "SAME_LOWER"}, [2, 4, 6]),
    ("MaxPool", [], {"kernel_shape": [1], "strides": [2], "auto_pad": "SAME_UPPER"}, [1, 3, 5]),
    ("AveragePool", [], {"kernel_shape": [1], "strides": [3], "auto_pad": "SAME_UPPER"}, [1, 4]),
    ("Conv", [f32([[[10, 1]]])], {"dilations": [2], "auto_pad": "SAME_UPPER"}, [2, 13, 24, 35, 46, 50]),
]


@pytest.mark.parametrize(("op_type", "weights", "attributes", "expected"), WINDOWS)
def test_same_padding_is_written_out(op_type, weights, attributes, expected):
    model, feeds = one_node(op_type, [ROW], 19, weights, **attributes)
    (problem,) = graphs.inspect(model).problems
    assert problem.path is None and "auto_pad=SAME" in problem.detail
    assert_close(stock(graphs.repair(model).model).run(None, feeds), [f32([[expected]])])
    check_repair(*too_new(model, feeds), f32([[expected]]))


def test_casts_do_not_lead_to_wrong_padding():
    check_repair(*one_node("AveragePool", [ROW.astype(BFLOAT16)], 22, **DILATED), f32([[[2, 2, 3, 4, 5, 5]]]))


def test_same_padding_of_an_unknown_length():
    check_repair(
        *too_new(*with_unknown_length(*one_node("MaxPool", [ROW], 19, **DILATED))), f32([[[2, 3, 4, 5, 6, 5]]])
    )
    model, feeds = too_new(*with_unknown_length(*one_node("MaxPool", [ROW], 19, **DILATED, strides=[2])))
    session = served(model)
    assert [found.path for found in session.custom_nodes()] == ["reference"]
    assert_close(session.run(None, feeds), [f32([[[3, 5, 5]]])])
    rewrite = graphs.repair(model)
    assert "pads wrongly" in rewrite.left[0].note and "may not run it rightly" in rewrite.notes[0]


def test_same_padding_that_the_runtime_has_right_is_left():
    model, _ = with_unknown_length(*one_node("Conv", [ROW], 19, [f32([[[1]]])], strides=[2], auto_pad="SAME_UPPER"))
    assert not graphs.inspect(model).problems and not graphs.repair(model).changed


def test_pads_as_wide_as_the_window():
    model, feeds = one_node("MaxPool", [ROW], 19, kernel_shape=[2], dilations=[4], pads=[2, 2])
    assert_close(served(model).run(None, feeds), [f32([[[3, 4, 5, 6, 3, 4]]])])


WORDS = np.array([["a", "b"], ["c", "d"]], object)
ONES = np.ones((1, 1, 1, 1, 1, 1), "f")
BYTES = np.uint8([[[3]]]), np.uint8([[[5]], [[7]]]), np.uint8(1), np.uint8([1, 2])
KEYS = np.zeros((1, 1, 3, 1), "f"), f32([1, 3, 100]).reshape(1, 1, 3, 1)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "expected"),
    [
        ("Gather", [WORDS, np.array([1])], {}, WORDS[1:]),
        ("ConvInteger", BYTES, {}, np.int32([[[8], [10]]])),
        ("ReduceMax", [np.zeros(0, bool)], {}, [False]),
        ("MaxUnpool", [ONES, np.zeros(ONES.shape, int)], {"kernel_shape": [1] * 4}, ONES),
        (
            "Col2Im",
            [f32([[[1, 2], [10, 20]]]), np.array([4]), np.array([2])],
            {"dilations": [2]},
            f32([[[1, 2, 10, 20]]]),
        ),
        ("ScatterND", [np.float16([1]), np.array([[0]]), np.float16([3])], {"reduction": "max"}, np.float16([3])),
        ("Bernoulli", [f32([0, 1])], {}, f32([0, 1])),
        ("Attention", [ONES[0, 0], *KEYS, f32([[0, 0]])], {}, 2 * ONES[0, 0]),
    ],
)
def test_a_faulty_kernel_is_avoided_in_a_model_that_is_repaired(op_type, inputs, attributes, expected):
    model, feeds = one_node(op_type, [*map(np.asarray, inputs)], 24 if op_type == "Attention" else 21, **attributes)
    assert "the runtime's kernel loads, but" in graphs.inspect(model).problems[0].detail
    assert_close(served(too_new(model, feeds)[0]).run(None, feeds), [expected])


def test_a_soft_cap_keeps_a_masked_key_out():
    model, feeds = too_new(*one_node("Attention", [ONES[0, 0], *KEYS, f32([[0, 0, -np.inf]])], 23, softcap=1.0))
    session = served(model)
    assert_close(session.run(None, feeds), [2 * ONES[0, 0]])
    assert bool(session.custom_nodes()) == (RUNTIME < (1, 32))


def test_a_float64_gru_that_loads_is_not_said_to_run():
    model, _ = one_node("GRU", [normal(1, 1, 1, dtype=float)], 14, [normal(1, 3, 1, dtype=float)] * 2, hidden_size=1)
    fault = "the runtime's kernel loads, but fails on float64"
    assert [(found.detail, found.path) for found in graphs.inspect(model).problems] == [(fault, None)]
    assert [found.note for found in graphs.repair(model).left] == [fault]


@pytest.mark.parametrize("steps", [0, 2])
def test_a_sequence_of_length_0_is_copied(steps):
    x = np.arange(1, 1 + 2 * steps).reshape(steps, 2).astype(BFLOAT16)
    model, feeds = one_node("ReverseSequence", [x, np.array([0, steps])], 21)
    check_repair(model, feeds, f32([[1, 4], [3, 2]])[:steps])
