import math
from typing import Literal, TypeVar

import numpy as np
import pytest
from authoring import F32, Float, run, session_for, unary
from numpy.typing import NDArray

from ort_lite import onnx_op
from support import assert_same, f32, normal


@pytest.mark.parametrize("kernels", ["compiled", "numpy"])
def test_float16_is_computed_in_float32_and_rounded_once(kernels):
    @onnx_op("test::Scaled", elementwise=True)
    def scaled(x: NDArray[Float]) -> NDArray[Float]:
        return x * 1000 * 0.0013

    x = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        assert_same(run(scaled, x, kernels=kernels), (x.astype(np.float32) * 1000 * 0.0013).astype(np.float16))


@pytest.mark.parametrize("kernels", ["compiled", "numpy"])
def test_attributes_optional_inputs_and_mixed_types(kernels):
    @onnx_op("test::Gate", elementwise=True)
    def gate(
        x: F32,
        mask: NDArray[np.bool_] | None = None,
        *,
        gain: float,
        mode: Literal["add", "pow"] = "add",
        flip: bool = False,
    ) -> tuple[F32, NDArray[np.bool_]]:
        y = x + gain if mode == "add" else x**gain
        y = -y if flip else y
        return (y if mask is None else np.where(mask, y, 0)), x > 2

    x, mask = f32([1, 2, 3]), np.array([[True], [False]])
    y, large = run(gate, x, mask, outputs=2, attributes={"gain": 2.0, "mode": "pow", "flip": 1}, kernels=kernels)
    assert (y.tolist(), large.tolist()) == ([[-1, -4, -9], [0, 0, 0]], [[False, False, True]] * 2)
    assert run(gate, x, outputs=2, attributes={"gain": 0.5}, kernels=kernels)[0].tolist() == [1.5, 2.5, 3.5]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: np.sort(x), "np.sort cannot be compiled; these numpy functions can: .*tanh"),
        (lambda x: np.spacing(x), "np.spacing cannot be compiled"),
        (lambda x: x - x.mean(), r"\.mean cannot be compiled"),
        (lambda x: x if x > 0 else -x, "use np.where"),
        (lambda x: math.exp(x), "math module"),
        (lambda x: x[::-1], "cannot be compiled"),
        (lambda x: x * np.ones(4, np.float32), "pass an array as an input"),
    ],
)
def test_anything_else_is_an_error_with_the_line(body, message):
    with pytest.raises(
        Exception, match=rf"TypeError: .*{message}.*test_elementwise.py:{body.__code__.co_firstlineno} "
    ):
        session_for(unary(body, elementwise=True), normal(4))


@pytest.mark.parametrize("kernels", ["compiled", "numpy"])
def test_a_widened_result_is_an_error_on_both_paths(kernels):
    with pytest.raises(Exception, match="is float64, but is declared float32"):
        run(unary(lambda x: x * np.sqrt(2), elementwise=True), normal(4), kernels=kernels)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.uint64])
def test_an_integer_attribute_is_not_wrapped_to_the_tensors_type(dtype):
    Whole = TypeVar("Whole", np.uint8, np.int32, np.uint64)

    @onnx_op("test::Bounded", elementwise=True)
    def bounded(x: NDArray[Whole], *, n: int, add: bool = False) -> tuple[NDArray[Whole], NDArray[Whole]]:
        tests = (x < n).astype(x.dtype) + (n <= x).astype(x.dtype) * 2 + (x > -1).astype(x.dtype) * 4
        return x + n if add else np.clip(x, -abs(n), abs(n)), tests * ((n > 0) + (n > 1)) + (2 ** (n % 3) - 1)

    x = np.array([0, 5, np.iinfo(dtype).max, np.iinfo(dtype).min], dtype)
    for n in (-1, 5, 256, 2**63 - 1):
        assert_same(run(bounded, x, outputs=2, attributes={"n": n}, kernels="compiled"), bounded(x, n=n))
    with pytest.raises(Exception, match="OverflowError: -1099511627776 is out of bounds"):
        run(bounded, x, outputs=2, attributes={"n": -(2**40), "add": 1}, kernels="compiled")


def test_a_cast_to_float16_rounds():
    lost = unary(lambda x: np.round(x - x.astype(np.float16).astype(np.float32)), elementwise=True)
    assert run(lost, f32([0.1, 2049, 1e30]), kernels="compiled").tolist() == [0, 1, -np.inf]


def test_what_would_be_frozen_at_compile_time_is_refused():
    @onnx_op("test::Mode", elementwise=True)
    def by_mode(x: F32, *, mode: str = "") -> F32:
        return x * 2 if mode else x

    with pytest.raises(Exception, match="annotate it with Literal"):
        session_for(by_mode, normal(2))

    def noisy(x: F32) -> F32:
        return x + np.random.rand()

    with pytest.raises(TypeError, match="random numbers once"):
        onnx_op("test::Noisy", elementwise=True)(noisy)


def test_a_direct_call_may_name_an_input():
    @onnx_op("test::Cancel", elementwise=True)
    def cancel(x: NDArray[Float], by: NDArray[Float] | None = None) -> NDArray[Float]:
        return x if by is None else x * by / by

    assert_same(cancel(np.float16([300]), by=np.float16([300, 400])), np.float16([300, 300]))
