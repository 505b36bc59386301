"""The runtime's int64 kernels that are wrong on large numbers. Python's integers give the expected values."""

import math
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from repairing import parsed

from ort_lite import InferenceSession
from ort_lite._base.source import Source
from ort_lite._session.fault_screen import risks_in
from ort_lite._session.outline import Outline

SMALL, LARGE, HUGE = [1, 3, -2, 0], [1, 3_000_000_000, -3_000_000_000, 2**32 - 1], [2**53 + 1, 2, 4, 2**60 + 2]
CASES = [
    ("Max(x, one)", LARGE, lambda x: [max(n, 1) for n in x]),
    ("Min(x, one)", LARGE, lambda x: [min(n, 1) for n in x]),
    ("Clip(x, one)", LARGE, lambda x: [max(n, 1) for n in x]),
    ("Relu(x)", LARGE, lambda x: [max(n, 0) for n in x]),
    ("Sign(x)", LARGE, lambda x: [(n > 0) - (n < 0) for n in x]),
    ("ReduceMax(x)", LARGE * 8, lambda x: [max(x)]),
    ("ReduceMin(x)", [3_000_000_000, 1] * 16, lambda x: [min(x)]),
    ("ReduceSum(x)", HUGE, lambda x: [sum(x)]),
    ("ReduceL1(x)", HUGE, lambda x: [sum(map(abs, x))]),
    ("ReduceSumSquare(x)", [2**30 + 1, 2], lambda x: [sum(n * n for n in x)]),
    ("ReduceProd(x)", [3**10, 3**10, 3**10, 3**9], lambda x: [math.prod(x)]),
    ("ReduceMean(x)", [2**60 + 1, 2**60 + 5], lambda x: [sum(x) // len(x)]),
    ('Einsum<equation = "i->">(x)', HUGE, sum),
    ("Pow(x, five)", [3001, -4097, 2], lambda x: [n**5 for n in x]),
    ("Mod<fmod = 1>(x, five)", HUGE, lambda x: [abs(n) % 5 * (1 if n > 0 else -1) for n in x]),
]


def model_with(nodes, opset=18, inputs="int64[n] x"):
    constants = "int64 one = {1}, int64 five = {5}, int64 million = {1000000}"
    return parsed(f"({inputs}) => (int64[] y) <{constants}> {{ {nodes} }}", opset)


def result(session, x):
    return session.run(None, {"x": np.array(x)})[0].tolist()


@pytest.mark.parametrize(("node", "large", "expected"), CASES, ids=[case[0] for case in CASES])
def test_a_session_is_exact_on_small_inputs_and_then_on_large_ones(node, large, expected):
    session = InferenceSession(model_with(f"y = {node}"))
    for x in (SMALL, large, SMALL):
        assert result(session, x) == expected(x)


@pytest.mark.parametrize("opset", [7, 11, 13])
def test_a_sum_at_an_older_opset(opset):
    assert result(InferenceSession(model_with("y = ReduceSum(x)", opset)), HUGE) == [sum(HUGE)]


def test_numbers_that_grow_inside_the_model():
    session = InferenceSession(model_with("wide = Mul(x, million) y = Max(wide, one)"))
    assert [result(session, x) for x in ([1, 2], [3000, 0])] == [[10**6, 2 * 10**6], [3 * 10**9, 1]]


def test_a_negative_number_that_wraps_around():
    nodes = "unsigned = Cast<to = 12>(x) wide = Cast<to = 7>(unsigned) y = Max(wide, one)"
    assert result(InferenceSession(model_with(nodes)), [-1, 0]) == [2**32 - 1, 1]


def test_numbers_that_no_input_bounds():
    nodes = "whole = Cast<to = 7>(x) odd = Max(whole, one) y = Pow(odd, five)"
    assert result(InferenceSession(model_with(nodes, inputs="double[n] x")), [3001.0, -1]) == [3001**5, 1]


def test_a_node_in_a_branch_of_a_function():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 18, "l": 1]>
        g (int64[n] x) => (int64[] y) { y = l.F(x) }
        <domain: "l", opset_import: ["": 18]> F (a) => (b) {
            c = Constant<value = bool {1}>()
            b = If(c) <then_branch = t () => (int64[] d) { r = Relu(a) d = ReduceSum(r) },
                       else_branch = e () => (int64[] f) { f = Neg(a) }>
        }""")
    assert result(InferenceSession(model), [2**53, 3_000_000_001, -1]) == [2**53 + 3_000_000_001]


def test_feeds_in_other_forms():
    model, x = model_with("r = Relu(x) y = ReduceSum(r)"), np.array([2**53, 3_000_000_001, -1])
    feeds = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(x)}
    bound = InferenceSession(model)
    binding = bound.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    bound.run_with_iobinding(binding)
    results = [
        binding.copy_outputs_to_cpu()[0],
        InferenceSession(model).run(None, {"x": x.tolist()})[0],
        InferenceSession(model).run_with_ort_values(None, feeds)[0].numpy(),
        InferenceSession(model, fuse=True).run(None, {"x": x})[0],
    ]
    assert [found.tolist() for found in results] == [[2**53 + 3_000_000_001]] * 4


@pytest.mark.parametrize("element_type", [np.int64, onnx.TensorProto.INT64])
def test_a_bound_buffer_is_checked_on_each_run(tmp_path, element_type):
    onnx.save(model_with("r = Relu(x) y = ReduceSum(r)"), path := tmp_path / "m.onnx")
    session, x = InferenceSession(path), np.array([1, 2])
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, element_type, x.shape, x.ctypes.data)
    binding.bind_output("y")
    path.rename(tmp_path / "away")  # small numbers need no spare, and so no file
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == [3]
    (tmp_path / "away").rename(path)
    x[:] = 2**53, 3_000_000_001
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == [2**53 + 3_000_000_001]


ON_SIZES = """shape = Shape(x) length = Squeeze(shape) area = Mul(length, length) end = Min(area, million)
    steps = Range(one, end, one) is_set = Greater(steps, five) mask = Cast<to = 7>(is_set) y = ReduceSum(mask)"""


def test_arithmetic_on_sizes_and_comparisons_is_not_even_checked():
    assert risks_in(Outline(Source.of(model_with(ON_SIZES)), set()), []).input_limits == {}


def test_token_ids_and_masks_import_no_onnx(tmp_path):
    nodes = """ids = Clip(x, one, million) count = ReduceSum(mask) axis = Sub(one, one) sums = CumSum(mask, axis)
        positions = Relu(sums) both = Add(ids, positions) y = Add(both, count)"""
    onnx.save(model_with(nodes, inputs="int64[n] x, int64[n] mask"), tmp_path / "m.onnx")
    program = """import sys, numpy as np, ort_lite
(y,) = ort_lite.InferenceSession("m.onnx").run(None, {"x": np.array([250_000, -1]), "mask": np.array([1, 1])})
assert y.tolist() == [250_003, 5] and "onnx" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
