"""Users' hand-written kernels."""

import math
from typing import Any

import numpy as np
import pytest
from authoring import F32, I64, Float, run, session_for, unary
from numpy.typing import NDArray

from ort_lite import kernels, onnx_op, require, simd
from support import assert_same, f32, normal

pytestmark = pytest.mark.bridge


def test_plain_loops_and_threads():
    @onnx_op("test::RowNorms")
    def row_norms(x: NDArray[Float], *, weights: list[float]) -> NDArray[Float]: ...

    def rows(start, stop, x, y, weights):
        for row in range(start, stop):
            total = 0.0
            for column in range(x.shape[1]):
                total += x[row, column] ** 2 * weights[column % weights.size]
            y[row] = math.sqrt(total)

    @row_norms.kernel(types=[np.float32])
    def resize(x, out, *, weights):
        require(x.ndim == 2, "x has the shape {}", x.shape)
        kernels.parallel(rows, x.shape[0], x.shape[1], x, out.allocate(x.shape[:1]), weights)

    x, attributes = normal(20_001, 4), {"weights": [1.0, 4.0]}
    for threads in (1, 3):
        found = run(row_norms, x, attributes=attributes, threads=threads, kernels="compiled")
        np.testing.assert_allclose(found, np.linalg.norm(x * [1, 2, 1, 2], axis=1), 1e-6)
    with pytest.raises(Exception, match=r"ValueError: x has the shape \[3\]"):
        run(row_norms, normal(3), attributes=attributes)
    assert session_for(row_norms, x.astype(float), attributes=attributes)[0].custom_nodes()[0].path == "numpy"


def test_vectors_with_a_tail():
    operator = unary(None)

    @operator.kernel
    def resize(x, out):
        lanes = simd.width(x)
        sums = simd.full(lanes, 0, x.dtype)
        for at in range(0, x.size, lanes):
            sums += np.maximum(x.load(at, lanes, x.size - at), 0)
        out.allocate(())[0] = simd.total(sums)

    for size in (0, 1, 8, 37):
        assert run(operator, np.arange(size, dtype=np.float32) - 1, kernels="checked") == sum(range(size - 1))


def test_variadic_inputs_and_tensor_attributes():
    @onnx_op("test::Firsts")
    def firsts(*parts: NDArray[Any], table: I64 = (10, 20, 30)) -> I64: ...

    @firsts.kernel
    def resize(parts, out, *, table):
        y = out.allocate((len(parts),))
        for at in range(len(parts)):
            y[at] = parts[at].read(0, np.int64) + table[at]

    assert run(firsts, f32([1.5]), np.int8([-2]), kernels="compiled").tolist() == [11, 18]


def past_the_end(x, out):
    out.allocate(x.shape)[x.size] = 1


def before_the_start(x, out):
    out.allocate(())[0] = x[-1]


def whole_vector(x, out):
    out.allocate((64,)).store(0, x.load(0, 4))


def wrong_axis(x, out):
    out.allocate(())[0] = x[0, 3]


def in_a_thread(x, out):
    kernels.parallel(one_too_far, 100, 10_000, kernels.scratch(99, np.float32))


def one_too_far(start, stop, scratch):
    for at in range(start, stop):
        scratch[at] = 0


@pytest.mark.parametrize("resize", [past_the_end, before_the_start, whole_vector, wrong_axis, in_a_thread])
def test_the_checked_mode_turns_a_stray_access_into_an_error(resize):
    (operator := unary(None)).kernel(resize)
    with pytest.raises(Exception, match=r"IndexError: .*outside.*test_hand_written_kernels.py:\d+ in "):
        run(operator, normal(1, 3), kernels="checked", threads=2)


def reading_by_two(x, out):
    out.allocate(())[0] = x[1, 1]


def writing_by_two(x, out):
    out.allocate(x.shape)[1, 1] = 3


def converting_by_two(x, out):
    out.allocate(())[0] = x.read((1, 1), np.float32)


def reading_by_two_in_a_thread(x, out):
    kernels.parallel(read_by_two, 100, 10_000, x, out.allocate((100,)))


def read_by_two(start, stop, x, y):
    for at in range(start, stop):
        y[at] = x[at % 2, 1]


@pytest.mark.parametrize("resize", [reading_by_two, writing_by_two, converting_by_two, reading_by_two_in_a_thread])
def test_the_count_of_indices_must_be_the_rank_in_the_unchecked_mode_too(resize):
    (operator := unary(None)).kernel(resize)
    assert run(operator, f32([[0, 1], [2, 3]]), kernels="compiled").flat[-1] == 3
    for shape in [(2, 3, 4), (2, 3, 1), (6,), ()]:
        with pytest.raises(
            Exception, match=r"IndexError: 2 indices for the shape .*test_hand_written_kernels.py:\d+ in "
        ) as caught:
            run(operator, normal(*shape), kernels="compiled", threads=2)
        assert str(list(shape)) in str(caught.value)


def test_a_view_with_the_same_item_size_keeps_its_axes():
    def bits(x, out):
        out.allocate(())[0] = x.view(np.int32)[1, 0]

    (operator := unary(None)).kernel(bits)
    assert run(operator, np.int32([[5, 6], [7, 8]]).view(np.float32), kernels="compiled") == 7


TABLE = np.array([7.0, 8.0, 9.0])


def test_the_checked_mode_covers_a_global_table():
    def look_up(x, out):
        out.allocate(())[0] = TABLE[x.size]

    (operator := unary(None)).kernel(look_up)
    assert run(operator, normal(2), kernels="checked") == 9
    with pytest.raises(Exception, match="outside a global array"):
        run(operator, normal(3), kernels="checked")


def raising(x, out):
    raise NotImplementedError("not yet")


def forgetful(x, out):
    pass


def twice(x, out):
    out.allocate(()), out.allocate(())


def negative(x, out):
    out.allocate((-1,))


def overflowing(x, out):
    out.allocate((2**40, 2**40))


def greedy(x, out):
    kernels.scratch(2**60, np.uint8)


def writing_its_input(x, out):
    x[0] = 1


def making_an_array(x, out):
    out.allocate(())[0] = np.zeros(3)[0]


def printing(x, out):
    print(1)


def indexing_a_part_by_two(x, out):
    out.allocate(())[0] = x[1:][0, 1]


def indexing_bytes_by_axis(x, out):
    out.allocate((1, 1)).view(np.uint8)[0, 0] = 1


def stepping(x, out):
    out.allocate(())[0] = x[::2][1]


def stepping_inline(x, out):
    out.allocate(backwards(x.shape))


@kernels.inline
def backwards(shape):
    return shape[::-1]


def transposing_an_oblong(x, out):
    simd.transpose((x.load(0, 3), x.load(0, 3)))


def recursive(x, out):
    recursive(x, out)


@pytest.mark.parametrize(
    ("resize", "message"),
    [
        (raising, r"NotImplementedError: not yet \(.*test_hand_written_kernels.py"),
        (forgetful, "did not allocate output 0"),
        (twice, "allocated twice"),
        (negative, "the dimension -1"),
        (overflowing, "its size overflows"),
        (greedy, "MemoryError"),
        (writing_its_input, "(?s)cannot write to an input.*test_hand_written_kernels.py"),
        (making_an_array, "kernels.scratch"),
        (printing, "cannot print"),
        (recursive, "cannot recurse"),
        (indexing_a_part_by_two, r"2 indices for the shape \[2\]"),
        (indexing_bytes_by_axis, r"the shape \[1, 1\] counts items of 4 bytes, so a view of it as uint8"),
        (stepping, "step is 2, but must be 1"),
        (stepping_inline, "step is -1, but must be 1"),
        (transposing_an_oblong, "takes a square"),
    ],
)
def test_a_faulty_kernel_is_an_error(resize, message):
    (operator := unary(None)).kernel(resize)
    with pytest.raises(Exception, match=message):
        run(operator, normal(3))


def test_integer_division_by_zero_does_not_trap():
    @onnx_op("test::Divide")
    def divide(x: I64, y: I64) -> F32: ...

    @divide.kernel
    def resize(x, y, out):
        out.allocate(())[0] = x[0] // y[0] + x[0] % y[0]

    assert_same(run(divide, np.array(5), np.array(0)), f32(0))
    assert run(divide, np.array(-(2**63)), np.array(-1)).shape == ()


@pytest.mark.parametrize("level", [-16_000, -32, 0, 500])
def test_add_exp_at_a_level_on_joined_vectors(level):
    operator = unary(None)

    @operator.kernel
    def resize(x, out):
        halves = simd.join((x.load(8, 8), x.load(0, 8)))
        out.allocate(x.shape).stream(0, simd.add_exp(0, halves, level))

    x = f32(level * np.log(2) + np.linspace(-40, 40, 16))
    exact = np.roll(np.exp(x.astype(float) - level * np.log(2)), 8)
    np.testing.assert_allclose(run(operator, x, kernels="checked"), exact, 3e-7 + 1.4e-8 * abs(x).max())


@pytest.mark.parametrize("lanes", [1, 4, 16])
def test_add_exp_onto_fewer_lanes_adds_every_part(lanes):
    operator = unary(None)

    @operator.kernel
    def resize(x, out):
        out.allocate((lanes,)).store(0, simd.add_exp(simd.full(lanes, 1, x.dtype), x.load(0, 16)))

    x = f32(np.linspace(-2, 2, 16))
    exact = 1 + np.exp(x.astype(float)).reshape(-1, lanes).sum(0)
    np.testing.assert_allclose(run(operator, x, kernels="checked"), exact, 1e-6)
