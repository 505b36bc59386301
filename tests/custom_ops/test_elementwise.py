import math
from typing import Literal, TypeVar

import numpy as np
import pytest
from authoring import F32, Float, run, session_for, unary
from compiling import operator_for
from numpy.typing import NDArray

from ort_lite import onnx_op
from ort_lite.export import export_library
from support import assert_same, f32, node_model, normal, stock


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
        (lambda x: np.sort(x), "np.sort cannot be compiled"),
        (lambda x: np.spacing(x), "np.spacing cannot be compiled"),
        (lambda x: x - x.mean(), "np.mean cannot be compiled; .* pass compiled=True"),
        (lambda x: x if x > 0 else -x, "use np.where"),
        (lambda x: math.exp(x), "math module"),
        (lambda x: x[::-1], "cannot be compiled"),
        (lambda x: x / len(x), "pass compiled=True"),
    ],
)
def test_anything_else_is_an_error_with_the_line(body, message):
    with pytest.raises(
        Exception, match=rf"TypeError: .*{message}.*test_elementwise.py:{body.__code__.co_firstlineno} "
    ):
        session_for(unary(body, elementwise=True), normal(4))


@pytest.mark.parametrize("kernels", ["compiled", "numpy"])
def test_a_wider_result_is_cast_and_a_narrower_one_is_an_error(kernels):
    x = normal(4)
    found = run(unary(lambda x: x * np.sqrt(2), elementwise=True), x, kernels=kernels)
    assert_same(found, (x * np.sqrt(2)).astype(np.float32))
    with pytest.raises(Exception, match="is bool, but is declared float32"):
        run(unary(lambda x: x > 0, elementwise=True), x, kernels=kernels)


@pytest.mark.sweep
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
    with pytest.raises(Exception, match=r"OverflowError: .*-1099511627776 out of bounds"):
        run(bounded, x, outputs=2, attributes={"n": -(2**40), "add": 1}, kernels="compiled")


def test_a_cast_to_float16_rounds():
    lost = unary(lambda x: np.round(x - x.astype(np.float16).astype(np.float32)), elementwise=True)
    assert run(lost, f32([0.1, 2049, 1e30]), kernels="compiled").tolist() == [0, 1, -np.inf]


def test_what_would_be_frozen_at_compile_time_is_refused(tmp_path):
    @onnx_op("test::Mode", elementwise=True)
    def by_mode(x: F32, *, mode: str = "") -> F32:
        return x * 2 if mode else x

    assert run(by_mode, f32([1]), attributes={"mode": "twice"}, kernels="compiled") == 2
    with pytest.raises(TypeError, match="annotate it with Literal"):
        export_library(node_model("test::Mode", [normal(2)])[0], tmp_path / "libops.so", cpu="native")

    def noisy(x: F32) -> F32:
        return x + np.random.rand()

    with pytest.raises(TypeError, match="random numbers once"):
        onnx_op("test::Noisy", elementwise=True)(noisy)


@pytest.mark.parametrize("kernels", ["numpy", "compiled"])
def test_a_result_may_come_from_attributes_alone(kernels):
    @onnx_op("test::Fill", elementwise=True)
    def fill(x: F32, *, value: float = 1.5) -> F32:
        return value * 2

    assert_same(run(fill, f32([0, 1]), kernels=kernels), f32([3, 3]))


def test_a_direct_call_may_name_an_input():
    @onnx_op("test::Cancel", elementwise=True)
    def cancel(x: NDArray[Float], by: NDArray[Float] | None = None) -> NDArray[Float]:
        return x if by is None else x * by / by

    assert_same(cancel(np.float16([300]), by=np.float16([300, 400])), np.float16([300, 300]))


MEAN, STD = f32([0.4, 0.5, 0.6]), f32([[0.2], [0.3]])


def add_one_in_place(x, k):
    y = x.copy()
    y += 1
    return y.round()


AGAINST_NUMPY = {
    "int16 by a large number": (lambda x, k: x / 32768, np.int16([-32768, 300]), 0),
    "uint8 by 256": (lambda x, k: x / 256, np.uint8([255]), 0),
    "a large floor division": (lambda x, k: x // 1, f32([12345679]), 0),
    "a numpy function of an attribute": (lambda x, k: x * np.abs(k), np.int8([100]), 3),
    "fabs of integers": (lambda x, k: np.fabs(x) ** 2, np.int16([300]), 0),
    "a large power of ten": (lambda x, k: x * 10**k, f32([1]), 20),
    "a large power of two": (lambda x, k: x / (2**k - 1), f32([1]), 64),
    "a negative power of two": (lambda x, k: x * 2**k, f32([1]), -3),
    "exp of an attribute": (lambda x, k: x * np.exp(k), f32([1]), 0),
    "sqrt of an attribute": (lambda x, k: x / np.sqrt(k), f32([1, 3]), 7),
    "exp of uint8": (lambda x, k: np.exp(x), np.uint8([0, 1, 5, 200]), 0),
    "int64 against uint64": (lambda x, k: x == np.uint64(2**53), np.int64([2**53 + 1, 2**53, -1]), 0),
    "float64 to float16": (lambda x, k: x.astype(np.float16), np.float64([65519.999]), 0),
    "global arrays": (lambda x, k: (x / np.float32(255) - MEAN) / STD, np.uint8([[[7]], [[200]]]), 0),
    "in place": (add_one_in_place, f32([0.5, 1.5]), 0),
}
# A library reads the attribute from the node, as an int64.
ERRORS_IN_A_LIBRARY = {
    "a large power of ten": "OverflowError: 1e\\+20 is out of bounds for int64",
    "a large power of two": "OverflowError: .* is out of bounds for int64",
    "a negative power of two": "ValueError: the second operand of power is -3",
}


def operator_of_case(name, title="test::Case"):
    function, x, k = AGAINST_NUMPY[name]
    with np.errstate(all="ignore"):
        expected = function(x, k)

    @onnx_op(title, elementwise=True)
    def case(x: NDArray[x.dtype.type], *, k: int) -> NDArray[expected.dtype.type]:
        return function(x, k)

    return case, x, k, expected


@pytest.mark.parametrize("name", AGAINST_NUMPY)
def test_types_and_values_are_numpys(name):
    case, x, k, expected = operator_of_case(name)
    for kernels in ("compiled", "numpy"):
        assert_same(run(case, x, attributes={"k": k}, kernels=kernels), expected)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    ["a numpy function of an attribute", "sqrt of an attribute", "global arrays", "in place", *ERRORS_IN_A_LIBRARY],
)
def test_a_library_gives_the_same_at_any_rank_or_else_an_error(name, tmp_path):
    case, x, k, expected = operator_of_case(name)
    export_library(
        node_model(case.schema.title, [np.ones((1, 1, 1, 1), x.dtype)], k=1)[0], tmp_path / "l.so", cpu="native"
    )
    model, feeds = node_model(case.schema.title, [x], k=k)
    session = stock(model, tmp_path / "l.so")
    if name in ERRORS_IN_A_LIBRARY:
        with pytest.raises(Exception, match=ERRORS_IN_A_LIBRARY[name]):
            session.run(None, feeds)
    else:
        assert_same(session.run(None, feeds)[0], expected)


@pytest.mark.sweep
@pytest.mark.parametrize("kernels", ["compiled", "numpy"])
def test_seventy_inputs(kernels):
    inputs = [f32([position]) for position in range(70)]
    total = operator_for(lambda *arrays: sum(arrays), inputs, elementwise=True)
    assert run(total, *inputs, kernels=kernels).tolist() == [69 * 35]


@pytest.mark.parametrize("kernels", ["compiled", "numpy"])
def test_an_attribute_is_a_python_number_on_both_paths(kernels):
    @onnx_op("test::Stepped", elementwise=True)
    def stepped(x: F32, *, k: int) -> F32:
        return x * k.astype(np.float32) + k

    with pytest.raises(Exception, match="'int' object has no attribute 'astype'"):
        run(stepped, f32([1, 2]), attributes={"k": 3}, kernels=kernels)
