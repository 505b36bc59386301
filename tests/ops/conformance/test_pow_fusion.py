import itertools

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from support import assert_same, f32, normal, ulps

INF, NAN = np.inf, np.nan
FLOATS = [np.float32, np.float64, np.float16]


def exactly(base, exponent):
    """The C library's powl."""
    with np.errstate(all="ignore"):
        return np.asarray(np.float_power(base.astype(np.longdouble), exponent.astype(np.longdouble)))


def check(run, x, exponent, **attributes):
    found = run("PowFusion", x, exponent, **attributes)
    base = x.astype(np.promote_types(x.dtype, np.float32))
    if attributes:
        base = base * base.dtype.type(np.float32(attributes["scale"])) + base.dtype.type(
            np.float32(attributes["shift"])
        )
    exact = exactly(base, exponent)
    assert (found.dtype, found.shape) == (x.dtype, exact.shape)
    assert ulps(found, exact).max(initial=0) <= 2


def test_known_answers(run):
    assert run("PowFusion", np.array(3), np.array(39)) == 4052555153018976267
    assert_same(run("PowFusion", f32([2] * 16), f32([1, -1] * 8)), f32([2, 0.5] * 8))
    for x, exponent, expected in [(0, 5e-7, 0), (-0.0, -1, -INF), (2, -130, 2.0**-130), (-2, 0.5, NAN)]:
        assert_same(run("PowFusion", f32(x), f32(exponent)), f32(expected))


def test_powers_that_a_float_can_hold_are_exact(run):
    pairs = [(x, y) for x in range(-40, 4097) for y in range(1, 16) if abs(x) ** y < 2**24]
    assert_same(run("PowFusion", *f32(pairs).T.copy()), f32([x**y for x, y in pairs]))


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values_follow_c_on_every_path(run, dtype):
    info = np.finfo(dtype)
    sizes = [
        0,
        info.smallest_subnormal,
        info.tiny,
        0.5,
        1 - info.epsneg,
        1,
        1 + info.eps,
        2,
        3,
        2.5,
        1001,
        info.max,
        INF,
    ]
    values = np.array([NAN, *sizes, *np.negative(sizes)], dtype)
    check(run, values[:, None], values)
    for exponent in values:
        check(run, values, np.array(exponent))


@pytest.mark.parametrize("dtype", FLOATS)
def test_two_ulps_over_the_whole_range_of_results(run, dtype):
    generator, info, count = np.random.default_rng(0), np.finfo(dtype), 60_001
    anywhere = np.exp2(generator.uniform(info.minexp - info.nmant, info.maxexp - 0.01, count))
    for base in (anywhere, generator.uniform(0.7, 1.42, count), 1 + generator.uniform(-1, 1, count) * 300 * info.eps):
        base = base.astype(dtype)
        with np.errstate(all="ignore"):
            exponent = generator.uniform(info.minexp - info.nmant - 2, info.maxexp + 1, count) / np.log2(
                base.astype(float)
            )
            check(run, base, exponent.astype(dtype))
            check(run, -base, np.rint(exponent).astype(dtype))
            check(run, base, exponent)


@pytest.mark.parametrize("exponent", [2, 3, 0.5, 2.2, -1, 0, 7])
@pytest.mark.parametrize("dtype", FLOATS)
def test_scale_and_shift_are_each_rounded(run, exponent, dtype):
    check(run, normal(1031, dtype=dtype), np.array(exponent, np.float32), scale=0.7, shift=-0.3)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint32, np.int64, np.uint64, np.float16, np.float64])
def test_any_type_of_exponent(run, dtype):
    check(run, normal(3, 37), np.arange(37).astype(dtype))
    check(run, normal(37), np.array(5, dtype))


def test_an_integer_exponent_past_float64_keeps_its_parity_and_its_low_bits(run):
    assert_same(
        run("PowFusion", f32([-1, -1, -2, -0.5]), np.array([2**60 + 1, 2**60, 2**62 + 1, 2**62 + 1])),
        f32([-1, 1, -INF, -0.0]),
    )
    assert_same(run("PowFusion", f32([-1]), np.array(2**64 - 1, np.uint64)), f32([-1]))
    base, exponent = 1 + 2.0**-52, 2**60 + 127
    with mpmath.workdps(60):
        exact = np.longdouble(str(mpmath.mpf(base) ** exponent))
    assert ulps(run("PowFusion", np.array([base]), np.array([exponent])), np.array([exact])) <= 2


@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=4, min_side=0, max_side=9))
def test_broadcasting(run, shapes):
    check(run, np.asarray(abs(normal(*shapes.input_shapes[0]))), normal(*shapes.input_shapes[1], seed=1))


@pytest.mark.parametrize(
    "shapes", [((30_001, 3), (3,)), ((41, 1), (2003,)), ((3, 1, 5, 1, 701), (7, 1, 2, 1)), ((), (70_001,))]
)
def test_broadcasting_across_blocks_and_threads(run, shapes):
    check(run, np.asarray(abs(normal(*shapes[0]))), normal(*shapes[1], seed=1))


@pytest.mark.parametrize("value", [2, 3, 0.5, 2.2, NAN])
@pytest.mark.parametrize("odd_one", [None, 0, 4])
def test_an_exponent_that_is_the_same_everywhere_or_nearly(run, value, odd_one):
    exponent = np.full((5, 1), value, np.float32)
    if odd_one is not None:
        exponent[odd_one] = 4
    check(run, normal(2, 1, 77), exponent)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_powers_wrap_and_truncate(run, dtype):
    def expected(x, exponent):
        if exponent < 0:
            return x ** (exponent % 2) if abs(x) == 1 else 0
        return (pow(x, exponent, 2**bits) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)

    bits = 8 * np.dtype(dtype).itemsize
    bases = [-(2 ** (bits - 1)), -7, -2, -1, 1, 2, 3, 46341, 2 ** (bits - 1) - 1]
    exponents = [-(2**63), -3, -2, 0, 1, 2, 3, 31, 39, 64, 2**32, 2**63 - 1]
    table = np.array([expected(*pair) for pair in itertools.product(bases, exponents)], dtype).reshape(len(bases), -1)
    assert_same(run("PowFusion", np.array(bases, dtype)[:, None], np.array(exponents)), table)
    for column, exponent in enumerate(exponents):
        assert_same(run("PowFusion", np.array(bases, dtype), np.array(exponent)), table[:, column])
    assert run("PowFusion", np.array([3, 0], dtype), np.array(2**64 - 1, np.uint64)).tolist() == [
        expected(3, 2**64 - 1),
        0,
    ]


def test_an_integer_base_with_a_floating_exponent_is_truncated(run):
    found = run("PowFusion", np.array([3, 10, 2, -2, 0, -2], np.int32), f32([2, 0.5, -1, 3, 0, 31]))
    assert_same(found, np.array([9, 3, 0, -8, 1, -(2**31)], np.int32))


def test_refusals(run):
    whole = np.array([1, 0, 2], np.int32)
    run.refuses(r"the shapes \[3\] and \[2\] do not broadcast", "PowFusion", normal(3), normal(2), at_load=True)
    run.refuses("scale is 2 and shift is 0, but an integer x needs", "PowFusion", whole, whole, scale=2.0, at_load=True)
    run.refuses("no negative integer power, but the exponent is -4", "PowFusion", whole, np.array([-3, -4, -5]))
    run.refuses(r"2 \*\* 31 is 2.14748365e\+09, but must fit in int32", "PowFusion", whole, f32(31))
    run.refuses(r"-1 \*\* 0.5 is nan", "PowFusion", -whole, f32(0.5))
    run.refuses(r"0 \*\* -1 is inf", "PowFusion", whole.astype(np.int64), f32(-1))
    run.refuses("'exponent' is bool", "PowFusion", normal(1), np.array(True), at_load=True)


def test_an_output_too_large_for_the_cache(run):
    x = normal(2**22 + 77)
    assert_same(run("PowFusion", x, f32(2)), x * x)
