import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import assert_same, f32, normal

INF, NAN = np.inf, np.nan
# One of each way in which the kernel cuts its work, and lengths around the vector widths.
LAYOUTS = [
    *(((5, length), 1) for length in (1, 2, 7, 8, 9, 30, 31, 33, 96, 97, 192, 193, 385, 1001, 2049)),
    ((2, 3), 1),
    *(((83, length), 1) for length in (1, 2, 3, 17)),
    ((3001, 29), 1),
    ((1003, 77), 1),
    ((70, 1001), -1),
    ((17, 5003), 1),
    ((1, 70_001), 1),
    ((2, 19, 37), 1),
    ((40, 21, 3), 1),
    ((2003, 5, 2), 1),
    ((17, 64, 2), 1),
    ((3, 15, 2), 1),
    *(((3, 131, inner), 1) for inner in (2, 3, 5, 8, 9)),
    ((2, 40_003, 2), 1),
    *(((2, 3, inner), 1) for inner in (33, 64, 65, 127)),
    ((7, 301, 23), 1),
    ((150, 230), 0),
    ((3, 19, 2001), -2),
    ((30_001, 3), 0),
    ((2, 4001, 35), 1),
]


def exactly(x, axis):
    """In extended precision, with the line's first maximum left out of the sum."""
    below = x.astype(np.longdouble) - x.max(axis, keepdims=True)
    terms = np.exp(below)
    np.put_along_axis(terms, x.argmax(axis, keepdims=True), 0, axis)
    return below - np.log1p(terms.sum(axis, keepdims=True))


def check(run, x, axis):
    found, exact = run("LogSoftmax", x, axis=axis), exactly(x, axis)
    assert (found.dtype, found.shape) == (x.dtype, x.shape)
    finite = np.isfinite(exact)
    assert_same(found[~finite], exact[~finite].astype(x.dtype))
    error, size = np.abs(found[finite] - exact[finite]), np.abs(exact[finite])
    if x.dtype == np.float32:
        assert np.all((error <= 1e-5 * size) | ((size < 1e-30) & (error <= 1e-30)))
        assert np.all(error <= 1e-6 * np.maximum(1, size))
    elif x.dtype == np.float16:  # one rounding of the float32 result
        assert np.all(error <= np.spacing(np.abs(found[finite])).astype(float) / 2 + 1e-5 * size)
    else:
        assert np.all(error <= 2e-13 * size + 1e-300)


def test_the_oracle_agrees_with_arbitrary_precision():
    row = f32([0.5, -18, -40, 0.25])
    with mpmath.workdps(60):
        total = mpmath.log(sum(mpmath.exp(float(x)) for x in row))
        np.testing.assert_allclose(exactly(row, 0).astype(float), [float(float(x) - total) for x in row], 1e-15)


def test_known_answers(run):
    np.testing.assert_allclose(run("LogSoftmax", f32([0, -18, -18])), [-3.046e-8, -18, -18], 1e-4)
    assert np.isnan(run("LogSoftmax", f32([NAN, INF, -INF]))).all()
    assert run("LogSoftmax", f32([3, -INF])).tolist() == [0, -INF]


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64])
def test_accuracy(run, shape, axis, dtype):
    check(run, (normal(*shape) * 4).astype(dtype), axis)


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_confident_lines_ties_and_special_values(run, shape, axis):
    generator, length = np.random.default_rng(0), shape[axis]
    lines = normal(int(np.prod(shape)) // length, length)

    def laid_out(lines):
        return np.moveaxis(lines.reshape(*np.delete(shape, axis), length), -1, axis).copy()

    def planted(value, into=lines):
        changed = into.copy()
        changed[np.arange(len(lines)), generator.integers(0, length, len(lines))] = value
        return changed

    confident = planted(generator.uniform(15, 75, len(lines)))
    masked = planted(1, np.where(np.arange(length) < length * 3 // 4, -np.float32(INF), lines))
    for variant in (confident, confident + 1e4, planted(30, planted(30)), lines * 0 - 3e38, masked):
        check(run, laid_out(variant), axis)
    for poisoned in (planted(NAN), planted(INF), lines * 0 - INF, planted(NAN, lines * 0 - INF)):
        poisoned[1::2] = lines[1::2]
        assert_same(
            np.isnan(run("LogSoftmax", laid_out(poisoned), axis=axis)),
            laid_out(poisoned != lines).any(axis, keepdims=True) | np.zeros(shape, bool),
        )


@pytest.mark.parametrize("offset", [-1e7, -10_050, -9990, -200, 87, 3000, 9900, 1e5])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lines_far_from_zero(run, offset, dtype):
    x = normal(6, 3001, dtype=dtype) * 2
    x[np.arange(6), np.arange(6) * 599] = [0, 9, 20, 40, 60, 75]
    check(run, x[:, :1900] + dtype(offset), 1)
    check(run, x + dtype(offset), 1)


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(1_000_000,), (1_000_000, 2)])
def test_a_million_equal_terms_do_not_drift(run, shape):
    x = np.full(shape, -13.37, np.float32)
    x[777] = 0
    check(run, x, 0)


@pytest.mark.parametrize("peak", [0, 9990, -10_010, 10_010])
@pytest.mark.parametrize("length", [30, 192, 1000, 2048])
def test_equal_terms_do_not_drift_at_any_level(run, peak, length):
    x = np.repeat(f32(peak - np.linspace(2, 9, 64))[:, None], length, 1)
    x[:, 3] = peak
    check(run, x, 1)


@pytest.mark.parametrize(("shape", "axis"), [((1, 2048), 1), ((1, 10**6), 1), ((20_000, 20), 0), ((999, 3), 0)])
def test_terms_too_small_for_float32_still_add_up(run, shape, axis):
    x = np.full(shape, -87.8, np.float32)
    np.moveaxis(x, axis, -1)[:, :2] = 0, -69
    check(run, x, axis)


@given(
    st.lists(st.sampled_from([1, 2, 3, 8, 17, 33]), min_size=1, max_size=3), st.sampled_from([0.01, 1, 30]), st.data()
)
def test_any_axis(run, shape, spread, draws):
    check(run, normal(*shape) * np.float32(spread), draws.draw(st.integers(-len(shape), len(shape) - 1)))


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 3), (2, 0, 2)])
def test_empty_input(run, shape):
    assert run("LogSoftmax", normal(*shape)).shape == shape


def test_refusals(run):
    run.refuses("must have rank 1 or more", "LogSoftmax", f32(1), at_load=True)
    run.refuses(
        r"axis 2 is out of range for rank 2; it must be in \[-2, 1\]", "LogSoftmax", normal(2, 2), axis=2, at_load=True
    )
    run.refuses(
        "'x' is int32, but must be float32, float16 or float64", "LogSoftmax", np.ones(2, np.int32), at_load=True
    )
    run.refuses("'axis' is a float, but must be an int", "LogSoftmax", normal(2), axis=0.5, at_load=True)
