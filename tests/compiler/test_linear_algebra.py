"""linalg's inv, solve, det, slogdet and cholesky. numpy computes them in float64, whatever their type."""

import numpy as np
import pytest
from compiling import assert_like_numpy, check, run_on, session_of, with_numpy
from lowering import lowered

rng = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


@pytest.mark.sweep
def test_one_kernel_solves_systems_of_any_size():
    def body(a, b):
        return np.linalg.solve(a, b), *np.linalg.slogdet(a)

    session = session_of(body, normal(2, 9, 9), normal(2, 9, 10), shapes="dynamic")
    for size in (0, 1, 2, 3, 4, 7, 8, 9, 17, 24, 25, 41, 100):
        for count, columns in [(1, 1), (7, 5), (2, 33), (0, 2), (2, 0)]:
            a, b = normal(count, size, size), normal(count, size, columns)
            assert_like_numpy(run_on(session, a, b), with_numpy(body, a, b), tolerance=0.1)


def test_cholesky_reads_one_triangle_of_any_size():
    session = session_of(np.linalg.cholesky, np.eye(9, dtype=np.float32)[None], shapes="dynamic")
    for size in (0, 1, 2, 5, 24, 25, 70):
        root = normal(5, size, size + 3)
        a = np.where(np.tri(size, dtype=bool), root @ root.mT, np.nan)
        assert_like_numpy(run_on(session, a), [np.linalg.cholesky(a)], tolerance=0.1)
    with pytest.raises(Exception, match=r"LinAlgError: Matrix is not positive definite"):
        run_on(session, np.array([[[1, 0], [0, 1]], [[1, 2], [2, 4]]], np.float32))
    with pytest.raises(Exception, match=r"LinAlgError: .* must be square"):
        run_on(session, normal(1, 2, 3))


def test_a_singular_matrix_is_an_error_and_has_no_determinant():
    a = np.stack([np.eye(3)[::-1], np.arange(1, 10).reshape(3, 3), np.zeros((3, 3)), np.eye(3) * [1, -2, 1e-310]])
    a = np.concatenate([a, np.full((1, 3, 3), np.nan)])
    found = run_on(session_of(lambda a: (np.linalg.det(a), *np.linalg.slogdet(a)), a), a)
    np.testing.assert_allclose(found[0], [-1, 0, 0, -2e-310, np.nan], rtol=1e-12)
    np.testing.assert_allclose(found[1][:4], [-1, 0, 0, -1])
    np.testing.assert_allclose(found[2], [0, -np.inf, -np.inf, np.log(2e-310), np.nan])
    session = session_of(np.linalg.inv, a[0])
    np.testing.assert_array_equal(run_on(session, a[0])[0], a[0])
    assert np.isnan(run_on(session, a[4])[0]).all()
    for singular in a[1:3]:
        with pytest.raises(Exception, match=r"LinAlgError: Singular matrix"):
            run_on(session, singular)


@pytest.mark.sweep
def test_types_and_broadcasting_are_numpys():
    def body(a, b):
        z = np.linalg.inv(a + 1j * a.mT)
        solutions = np.linalg.solve(a, b[0, 0, :, 0]), np.linalg.solve(a, b), np.linalg.solve(np.eye(3) + 1, b)
        upper = np.linalg.cholesky(np.triu(a) + 9 * np.eye(3, dtype=a.dtype), upper=True)
        return *solutions, z.real, z.imag, upper, np.linalg.det((9 * a[0]).astype(np.int8))

    check(body, normal(5, 3, 3), normal(2, 1, 3, 2), shapes=["static"], tolerance=4)


def test_catching_a_singular_matrix_is_refused():
    def body(a):
        try:
            return np.linalg.inv(a)
        except np.linalg.LinAlgError:
            return a

    with pytest.raises(Exception, match="catching an error that depends on the data"):
        session_of(body, normal(3, 3))


def test_lowering_says_that_the_model_needs_the_library():
    with pytest.raises(ValueError, match="inverse, so the model needs the library"):
        lowered(np.linalg.inv, [normal(3, 3)])
