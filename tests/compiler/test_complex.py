"""Complex values inside a body. Each body gives many results, since a compilation is what takes time."""

import itertools

import numpy as np
import pytest
from authoring import session_for
from compiling import as_tuple, assert_like_numpy, check, operator_for, run_on, session_of, with_numpy
from numpy.lib.stride_tricks import sliding_window_view

from support import IS_SOAK

pytestmark = pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")

rng = np.random.default_rng(0)
X, Y = rng.standard_normal((2, 5, 12)).astype(np.float32)
TABLE = np.exp(-2j * np.pi * np.outer(np.arange(12), np.arange(7)) / 12)


def in_parts(function):
    """A body of two real inputs, whose results have the parts of the function's, in their own precision."""

    def body(x, y):
        z = np.empty(x.shape, np.result_type(x, 1j))
        z.real, z.imag = x, y
        found = as_tuple(function(z))
        return [part for w in found for part in ((w.real, w.imag) if np.iscomplexobj(w) else (w,))]

    return body


def arithmetic(z):
    w = z[::-1]
    return z + w, 2 - z, z * w, z / w, 1 / z, -z, z.conj(), abs(z), np.angle(z, deg=True), z**2, z**-3, z == w, z != 0


def types(z):
    x, n = z.real, z.shape[1]
    weak = x * 1j, x + np.complex128(1j), x.astype(np.int16) * 1j, (x > 0) * 2j, z * np.float64(2), x.astype("e") * 1j
    of_sizes = z * (2j * np.pi / n), x * abs(n * 1j + 1), np.exp(-2j * np.pi * np.arange(n) / n), x * n * 1j
    casts = z.astype(np.complex128), z.astype(np.float64), (1j * z.imag).astype(bool), np.complex64(x[0, 0])
    return *weak, *of_sizes, *casts, x.imag, x.conj(), np.conj(x), np.angle(x), np.real(z), np.imag(z[0, 0])


def totals(z):
    sums = z.sum(), z.mean(0), z.cumsum(1), z.var(1), z.std(), np.linalg.norm(z, axis=1), z.sum(1, where=z.real > 0)
    return *sums, z.any(0), np.trace(z), np.diff(z), z.real.sum(0, dtype=np.complex64), np.round(z, 1)


def products(z):
    of_vectors = np.vdot(z[0], z[1]), np.vecdot(z, z[0]), np.outer(z[0], z[1]), np.correlate(z[0], z[1, :3])
    return (
        *of_vectors,
        z @ z.conj().T,
        z.real.astype(float) @ TABLE,
        np.einsum("ij,ij->i", z, z),
        np.einsum("ij,kj", z, z),
    )


def moves(z):
    places = (abs(z[0, :4]) * 2).astype(np.int64) % 5
    views = z.T, z.reshape(-1, 3)[::-2], z[places], z[:, [3, 1]], np.roll(z, 2, 1), sliding_window_view(z, 3, 1)
    joins = np.concatenate([z, z.real]), np.pad(z, 1), np.pad(z, 2, "reflect"), np.stack([z[0], z[1]], -1), np.tril(z)
    return *views, *joins, np.where(z.real > 0, z, 1j), np.array([z[0, 0], 1j]), np.full_like(z, 2j)


def writes(z):
    w = np.zeros(z.shape, np.complex64)
    real = w.real
    w[1:] = z[:-1]
    w[:, ::2] *= 1j
    w.imag[0] = 3
    real += 1
    w[abs(z) > 1] = 2j
    w[2, [1, 4]] = z[0, :2]
    narrowed = np.zeros(z.shape, np.float32)
    narrowed[...] = z
    return w, real, narrowed


def reinterpreted(z):
    pairs = z.view(np.float32)
    pairs[:, 1::4] = 7
    rotated = (z.real.copy().view(np.complex64) * np.exp(1j * z.imag[:, ::2].copy())).view(np.float32)
    return z, pairs, rotated, np.stack([z.imag, z.real], -1).copy().view(np.complex64)[..., 0]


SWEPT = [
    pytest.param(function, marks=pytest.mark.sweep) for function in (types, totals, products, moves, reinterpreted)
]


@pytest.mark.parametrize("function", [arithmetic, writes, *SWEPT])
def test_complex_values_are_numpys(function):
    """Most hold no logic for open sizes but that of real arrays, which other tests try."""
    check(in_parts(function), X, Y, shapes=["dynamic" if function is types or IS_SOAK else "static"], tolerance=2)


def test_a_loop_carries_complex_arrays_and_numbers():
    def body(x, y):
        state, escapes = np.zeros(x.shape[1], np.complex64), np.zeros(len(x), np.int64)
        for t in range(len(x)):
            state[1:] = state[:-1] * 0.5j + x[t, 1:]
            z, c = 0j, complex(x[t, 0], y[t, 0])
            while z.real**2 + z.imag**2 < 4 and escapes[t] < 20:
                z = (z * z).conjugate() + c
                escapes[t] += 1
        return state.imag, escapes

    check(body, X, Y, shapes=["static"])


def transcendental(z):
    return np.exp(z), np.log(z), np.sqrt(z), np.exp(1j * z.real), np.reciprocal(z), z / z[::-1], abs(z)


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.sweep)])
def test_special_values_follow_numpy(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, 1e-20, 0.6, 0.8, 1, 3, np.log(info.max) + 0.25, info.max, np.inf]
    x, y = np.array([*itertools.product([*sizes, *np.negative(sizes), np.nan], repeat=2)], dtype).T.copy()
    body = in_parts(transcendental)
    found, expected = run_on(session_of(body, x, y), x, y), with_numpy(body, x, y)
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=8 * info.eps, atol=info.eps)


@pytest.mark.sweep
def test_powers_follow_numpy():
    def powers(z):
        z = np.where(abs(z) < 0.5, 0, z)
        return z ** z[::-1], z**0, z**0.3, 2**z, z**5, z**-1.5, np.log10(z + 9), 1j**z.real

    check(in_parts(powers), X, Y, shapes=["static"], tolerance=2)


def test_a_complex_value_serves_in_an_elementwise_body():
    def body(x, y):
        return abs(np.exp(1j * x) * y + 1)

    operator = operator_for(body, (X, Y[0]), elementwise=True)
    assert_like_numpy(run_on(session_for(operator, X, Y[0])[0], X, Y[0]), [body(X, Y[0])])


def test_numpy_still_computes_with_complex_constants():
    check(lambda x: x * np.sort(np.sin(TABLE[1])).imag.max() + np.roots([1, 0, 1]).imag.max(), X, shapes=["static"])


REFUSED = [np.max, np.argmax, np.prod, np.sin, np.nan_to_num, np.cov, np.nanmean, np.sign, np.multiply.reduce]
REFUSED += [lambda z: z < 1, lambda z: np.maximum(z, 0), lambda z: np.clip(z, 0, 1), lambda z: z.view(np.int64)]


@pytest.mark.parametrize("function", REFUSED)
def test_the_rest_is_refused(function):
    with pytest.raises(Exception, match=r"complex.*cannot be compiled.*test_complex.py"):
        session_of(in_parts(function), X, Y)
