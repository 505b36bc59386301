"""Inverses, solutions, determinants and Cholesky factors of stacks of matrices."""

import math
import operator
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from ort_lite._base.element_types import DType
from ort_lite._compiler.program import steps
from ort_lite._compiler.program.sizes import Shape
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.routines import elimination
from ort_lite._compiler.tracing import barriers, shapes
from ort_lite._compiler.tracing.array import Array, as_array, call, new, result, with_numpy
from ort_lite._compiler.tracing.assumptions import assumptions
from ort_lite._compiler.tracing.claims import equal
from ort_lite._compiler.tracing.complex_functions import joined
from ort_lite._compiler.tracing.dispatch import implements, takes_complex
from ort_lite._compiler.tracing.elementwise import step_as
from ort_lite._compiler.tracing.numbers import FLOAT64

_SlogdetResult = type(np.linalg.slogdet([[1]]))

takes_complex(np.linalg.inv, np.linalg.solve)


def _result_type(*arrays: Array) -> DType:
    if any(x.dtype == np.float16 for x in arrays):
        raise TypeError("array type float16 is unsupported in linalg")
    return np.result_type(*(x.dtype if x.dtype.kind in "fc" else FLOAT64 for x in arrays))


def _square(a: Array, dtype: DType) -> Step:
    if a.ndim < 2:
        raise LinAlgError(f"{a.ndim}-dimensional array given. Array must be at least two-dimensional")
    message = "the last 2 dimensions of the array must be square, but its shape is {}"
    return shapes.require_shape(step_as(a, dtype), (*a.sizes[:-1], a.sizes[-2]), LinAlgError, message, a.sizes)


def _eliminated(routine: Any, operands: list[Step], shape: Shape | None, *sizes: Any) -> list[Any]:
    """A result of this shape, if there is one, and the pivots."""
    *stack, size, _ = operands[0].shape
    results = [*([] if shape is None else [(operands[0].dtype, shape)]), (FLOAT64, (*stack, size))]
    found = barriers.routine(routine, operands, results, sizes=(math.prod(stack), size, *sizes))
    return [new(step) for step in found]


def _check_regular(pivots: Any) -> None:
    assumptions().check((pivots != 0).all().step, LinAlgError, "Singular matrix")


@implements(np.linalg.inv)
def _inv(a: Any) -> Any:
    a = as_array(a)
    if a.step.is_known:
        return with_numpy(np.linalg.inv, (a,), {})
    matrices = _square(a, _result_type(a))
    if a.dtype.kind == "c":
        return _solve(a, np.eye(a.shape[-1], dtype=a.dtype))
    inverses, pivots = _eliminated(elimination.inverse, [matrices], matrices.shape)
    _check_regular(pivots)
    return inverses


@implements(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if a.step.is_known and b.step.is_known:
        return with_numpy(np.linalg.solve, (a, b), {})
    dtype = _result_type(a, b)
    left = _square(a, dtype)
    if not b.ndim:
        raise ValueError("solve: the right-hand side does not have enough dimensions")
    right = step_as(b[:, None] if b.ndim == 1 else b, dtype)
    size, columns = left.shape[-1], right.shape[-1]
    message = "matrices of the shape {} do not match a right-hand side of {}"
    assumptions().require(equal(size, right.shape[-2]), ValueError, message, a.sizes, b.sizes)
    stack = shapes.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    left = shapes.broadcast_to(left, (*stack, size, size))
    right = shapes.broadcast_to(right, (*stack, size, columns))
    x = (_complex_solution if dtype.kind == "c" else _solution)(new(left), new(right))
    return new(steps.reshape(x.step, x.sizes[:-1])) if b.ndim == 1 else x


def _solution(a: Any, b: Any) -> Any:
    x, pivots = _eliminated(elimination.solve, [a.step, b.step], b.sizes, b.sizes[-1])
    _check_regular(pivots)
    return x


def _complex_solution(a: Any, b: Any) -> Any:
    """As a real system of twice the size."""
    rows = np.concatenate([a.real, -a.imag], -1), np.concatenate([a.imag, a.real], -1)
    x, size = _solution(np.concatenate(rows, -2), np.concatenate([b.real, b.imag], -2)), a.sizes[-1]
    return joined(*(new(steps.slice_of(x.step, x.ndim - 2, start, size)) for start in (0, size)))


def _sign_and_logarithm(a: Array) -> tuple[Any, Any]:
    (pivots,) = _eliminated(elimination.signed_pivots, [_square(a, _result_type(a))], None)
    is_singular = (pivots == 0).any(-1)
    sign, logarithm = np.where(pivots < 0, -1.0, 1.0).prod(-1), np.log(abs(pivots)).sum(-1)
    return np.where(is_singular, 0, sign), np.where(is_singular, -np.inf, logarithm)


@implements(np.linalg.slogdet)
def _slogdet(a: Any) -> Any:
    a = as_array(a)
    if a.step.is_known:
        return with_numpy(np.linalg.slogdet, (a,), {})
    return _SlogdetResult(*(result(step_as(x, _result_type(a)), a) for x in _sign_and_logarithm(a)))


@implements(np.linalg.det)
def _det(a: Any) -> Any:
    """Through logarithms, as numpy's is, so that no partial product overflows."""
    a = as_array(a)
    if a.step.is_known:
        return with_numpy(np.linalg.det, (a,), {})
    sign, logarithm = _sign_and_logarithm(a)
    return result(step_as(sign * np.exp(logarithm), _result_type(a)), a)


@implements(np.linalg.cholesky)
def _cholesky(a: Any, /, *, upper: bool = False) -> Any:
    a = as_array(a)
    if a.step.is_known:
        return with_numpy(np.linalg.cholesky, (a,), {"upper": upper})
    matrices = new(_square(a, _result_type(a)))
    matrices = matrices.mT if upper else matrices
    factors, pivots = _eliminated(elimination.cholesky, [matrices.step], matrices.sizes)
    assumptions().check((~(pivots <= 0).any()).step, LinAlgError, "Matrix is not positive definite")
    return new(factors.mT.step) if upper else factors


@implements(np.linalg.matrix_power)
def _matrix_power(a: Any, n: Any) -> Any:
    """By repeated squaring."""
    x, count = as_array(a), operator.index(n)
    square: Any = new(_square(x, x.dtype))
    if count == 0:
        return new(shapes.broadcast_to(call(np.eye, (x.shape[-1],), {"dtype": x.dtype}).step, square.sizes))
    if count == 1:
        return x
    square, count, product = _inv(square) if count < 0 else square, abs(count), None
    while count:
        if count & 1:
            product = square if product is None else product @ square
        square, count = square @ square, count >> 1
    return product
