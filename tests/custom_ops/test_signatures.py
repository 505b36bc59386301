from __future__ import annotations

import pickle
from typing import Any, Literal, TypeVar

import ml_dtypes
import numpy as np
import onnx
import pytest
from authoring import F32, I64, Float, run, session_for, unary
from numpy.typing import NDArray

import ort_lite
from ort_lite import onnx_op, ops
from support import RUNTIME, assert_same, f32, model_of, node_model

pytestmark = pytest.mark.bridge
HOSTS = pytest.mark.parametrize("host", ["bridge", "extensions"])
Anything = TypeVar("Anything", bound=np.generic)


@HOSTS
@pytest.mark.parametrize("dtype", ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "O"])
def test_every_type_passes_through(host, dtype):
    @onnx_op("test::Flip")
    def flip(x: NDArray[Anything]) -> NDArray[Anything]:
        return x[::-1]

    x = np.array(["", "é\n", "b"] if dtype == "O" else [0, 1, 1], dtype)
    if (host, dtype) == ("extensions", "f2"):
        with pytest.raises(ort_lite.LoadError, match="has no float16; use host='bridge'"):
            session_for(flip, x, host=host)
    else:
        assert_same(run(flip, x, host=host), x[::-1])


def test_bfloat16_reaches_a_body_and_a_kernel():
    @onnx_op("test::Twice")
    def twice(x: NDArray[ml_dtypes.bfloat16]) -> NDArray[ml_dtypes.bfloat16]:
        return x + x

    nodes = [
        onnx.helper.make_node("Cast", ["x"], ["a"], to=onnx.TensorProto.BFLOAT16),
        onnx.helper.make_node("Twice", ["a"], ["b"], domain="test"),
        onnx.helper.make_node("Gather", ["b", "at"], ["c"], domain="ai.ortlite"),
        onnx.helper.make_node("Cast", ["c"], ["y"], to=onnx.TensorProto.FLOAT),
    ]
    session = ort_lite.InferenceSession(model_of(nodes, {"x": f32([1, 3])}, ["y"], {"at": [1, 0]}))
    assert_same(session.run(None, {"x": f32([1, 3])})[0], f32([6, 2]))


def test_strings_come_as_the_annotation_says_and_keep_nul():
    @onnx_op("test::Shout")
    def shout(text: NDArray[np.str_], raw: NDArray[np.object_]) -> tuple[NDArray[np.str_], I64]:
        return np.strings.upper(text), np.array([len(item) for item in raw])

    upper, lengths = run(shout, np.array([["né"]], object), np.array(["a\0b\0", ""], object), outputs=2)
    assert (upper.tolist(), lengths.tolist()) == ([["NÉ"]], [4, 0])


@HOSTS
def test_optional_inputs_may_be_skipped_in_the_middle(host):
    @onnx_op("test::Count")
    def count(x: F32, low: F32 | None = None, high: I64 | None = None) -> I64:
        return np.array([low is not None, -1 if high is None else high[0]], np.int64)

    assert run(count, f32([1]), None, np.array([7]), host=host).tolist() == [0, 7]
    assert run(count, f32([1]), f32([1]), host=host).tolist() == [1, -1]


@HOSTS
def test_variadic_slots_and_shapes_that_depend_on_data(host):
    @onnx_op("test::Positive")
    def positive(*parts: NDArray[Float]) -> list[NDArray[Float]]:
        return [part[part > 0] for part in parts]

    results = run(positive, np.array([1.0, -1]), np.array([-2.0]), np.array([3.0, 4]), outputs=3, host=host)
    assert [result.tolist() for result in results] == [[1], [], [3, 4]]
    with pytest.raises(Exception, match="float"):
        run(positive, f32([1]), np.array([1.0]), outputs=2, host=host)


def test_a_variadic_slot_may_be_empty_or_of_mixed_types():
    @onnx_op("test::Sizes")
    def sizes(x: F32, *rest: NDArray[Any]) -> I64:
        return np.array([part.itemsize for part in rest], np.int64)

    assert run(sizes, f32(1)).tolist() == []
    assert run(sizes, f32(1), np.int8(1), np.float64(1)).tolist() == [1, 8]


def test_two_type_variables_decide_two_outputs():
    Whole = TypeVar("Whole", np.int32, np.int64)

    @onnx_op("test::Swap")
    def swap(x: NDArray[Float], y: NDArray[Whole], z: NDArray[Float]) -> tuple[NDArray[Whole], NDArray[Float]]:
        return y, z

    session, _ = session_for(swap, f32(1), np.int32(2), f32(3), outputs=2, shapes="unknown")
    assert [output.type for output in session.get_outputs()] == ["tensor(int32)", "tensor(float)"]
    with pytest.raises(Exception, match="'z' is float64, but must have the type of 'x', float32"):
        run(swap, f32(1), np.int32(2), np.float64(3), outputs=2)


@HOSTS
def test_attributes_arrive_whole(host):
    seen = []

    @onnx_op("test::Settings", attribute_names={"lambda_": "lambda"})
    def settings(
        x: F32,
        *,
        big: int,
        real: float,
        whole: float,
        flag: bool,
        text: str,
        mode: Literal["a", "b"] = "b",
        ints: list[int],
        floats: list[float],
        table: NDArray[np.float64],
        lambda_: float = 0.1,
        absent: int | None = None,
    ) -> F32:
        seen.append((big, real, whole, flag, text, mode, list(ints), floats, table.tolist(), lambda_, absent))
        ints.clear()
        return x

    given = {"big": 2**62 + 1, "real": 1 + 2**-23, "whole": 2, "flag": 1, "text": "né {}", "ints": [1, -(2**40)]}
    given |= {"floats": [0.5], "table": onnx.numpy_helper.from_array(np.array([[0.1]])), "lambda": 4.0}
    session, feeds = session_for(settings, f32([1]), attributes=given, host=host)
    session.run(None, feeds), session.run(None, feeds)
    assert repr(seen) == repr(
        [(2**62 + 1, 1 + 2**-23, 2.0, True, "né {}", "b", [1, -(2**40)], [0.5], [[0.1]], 4.0, None)] * 2
    )
    for wrong, message in [
        ({"flag": 2}, "'flag' is '2'"),
        ({"ints": 3.0}, "'ints' is a float, but must be a list of ints"),
        ({"big": [1, 2]}, "'big' is a list of ints, but must be an int"),
    ]:
        with pytest.raises(Exception, match=message):
            session_for(settings, f32([1]), attributes=given | wrong, host=host)


@pytest.mark.parametrize("kernels", ["numpy", "compiled"])
def test_a_node_may_leave_out_optional_outputs(kernels):
    @onnx_op("test::Multiples", compiled=True)
    def multiples(x: F32) -> tuple[F32, F32 | None, F32 | None]:
        return x * 2, x * 3, x * 4

    for count in (1, 2, 3):
        assert run(multiples, f32([1]), outputs=count, kernels=kernels) == [2, 3, 4][:count]
    with pytest.raises(Exception, match="output"):
        run(multiples, f32([1]), outputs=4, kernels=kernels)


def test_a_tuple_attribute_stays_a_tuple():
    @onnx_op("test::Pick")
    def pick(x: F32, *, at: tuple[int, ...] = (0, 1)) -> F32:
        return x[at]

    assert [run(pick, f32([[1, 2], [3, 4]]), attributes=given) for given in ({}, {"at": [1, 0]})] == [2, 3]


def test_a_list_of_strings_works_or_names_the_version_it_needs():
    @onnx_op("test::Words")
    def words(x: F32, *, names: list[str]) -> NDArray[np.str_]:
        return np.array(names)

    if RUNTIME < (1, 25):
        with pytest.raises(Exception, match=r"needs ONNX Runtime 1\.25"):
            run(words, f32(1), attributes={"names": ["a"]})
    else:
        assert run(words, f32(1), attributes={"names": ["a", "", "né"]}).tolist() == ["a", "", "né"]


@HOSTS
@pytest.mark.parametrize(
    ("name", "title"), [("::Halve", "::Halve"), ("Halve", "ai.onnx.contrib::Halve"), ("a.b::Relu",) * 2]
)
def test_any_domain(host, name, title):
    @onnx_op(name)
    def halve(x: F32) -> F32:
        return x / 2

    session, feeds = session_for(halve, f32([-4]), host=host)
    assert session.run(None, feeds)[0] == -2
    assert [f"{node.domain}::{node.op_type}" for node in session.custom_nodes()] == [title]


def test_a_standard_name_in_the_default_domain_is_refused():
    with pytest.raises(ValueError, match="Relu is a standard operator"):
        onnx_op("::Relu")(lambda x: x)


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("(x) -> F32", "parameter 'x': it needs an annotation"),
        ("(x: F32, size: int) -> F32", "parameter 'size'.*after a \\*"),
        ("(x: NDArray[float]) -> F32", "parameter 'x'.*np.float32"),
        ("(x: NDArray[np.complex64]) -> F32", "parameter 'x'.*no tensors of complex64"),
        ("(x: 'Missing') -> F32", "parameter 'x'.*Missing"),
        ("(x: F32 = 1) -> F32", "parameter 'x'.*None"),
        ("(x: F32, *, table: dict) -> F32", "parameter 'table'"),
        ("(x: F32, *, mode: Literal['a'] = 'b') -> F32", "parameter 'mode'.*one of 'a'"),
        ("(x: F32, **rest: int) -> F32", "parameter 'rest'"),
        ("(x: F32)", "return annotation"),
        ("(x: F32) -> None", "return annotation"),
        ("(x: F32) -> F32 | None", "only the last outputs"),
        ("(x: F32) -> tuple[F32, F32 | None, F32]", "only the last outputs"),
        ("(x: F32) -> np.ndarray", "return annotation.*give one type"),
        ("(x: NDArray[Float] | None) -> NDArray[Float]", "return annotation.*required input"),
    ],
)
def test_a_signature_that_is_no_schema_fails_at_decoration(signature, message):
    with pytest.raises(TypeError, match=message):
        exec(f"@onnx_op('test::Bad')\ndef bad{signature}: ...", dict(globals()))


def test_an_attachment_with_the_wrong_parameters_says_what_to_take():
    operator = unary(abs)
    for attach in (operator.shape, operator.standard, operator.kernel):
        with pytest.raises(TypeError, match=r"must take \(.*x"):
            attach(lambda: None)


def test_an_attribute_before_the_star_is_not_taken_for_an_input():
    with pytest.raises(TypeError, match=r"'out_of_range' stands before the \*"):
        ops.gather.shape(lambda data, indices, out_of_range: None)


def test_redefining_affects_new_sessions_only():
    old, feeds = session_for(unary(lambda x: x + 1), f32(1))
    new, _ = session_for(unary(lambda x: x + 2), f32(1))

    @onnx_op("test::Unary")
    def with_another_signature(x: F32) -> I64:
        return np.array(9)

    newest = ort_lite.InferenceSession(node_model("test::Unary", [f32(1)])[0])
    old.set_providers(["CPUExecutionProvider"])
    assert [session.run(None, feeds)[0] for session in (old, new, newest)] == [2, 3, 9]


def test_an_operator_is_still_a_function():
    assert ops.gather(f32([5, 6]), np.array(1)) == 6
    assert pickle.loads(pickle.dumps(ops.gather)) is ops.gather
    with pytest.raises(ValueError, match="must be one of 'error', 'zero'"):
        ops.gather(f32([5]), np.array(0), out_of_range="clip")


@HOSTS
@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ([], [0, 0]),
        ([f32(1)], [4, 0]),
        ([None, np.int64(1)], [0, 8]),
        ([f32(1), None, np.float64(1), np.float64(1)], [4, 0, 8, 8]),
    ],
)
def test_optional_inputs_before_a_variadic_one_may_be_left_out(host, inputs, expected):
    Other = TypeVar("Other", np.float32, np.float64)

    @onnx_op("test::Tail")
    def tail(
        x: NDArray[Float], bias: F32 | None = None, at: I64 | None = None, *rest: NDArray[Other]
    ) -> NDArray[Float]:
        return np.array([0 if part is None else part.itemsize for part in (bias, at, *rest)], x.dtype)

    assert_same(run(tail, np.float64(1), *inputs, host=host), np.array(expected, np.float64))
    with pytest.raises(Exception, match="'bias' is int64, but must be float32"):
        run(tail, f32(1), np.int64(1), host=host)
    with pytest.raises(Exception, match="different types"):
        run(tail, f32(1), None, None, np.float64(1), f32(1), host=host)
