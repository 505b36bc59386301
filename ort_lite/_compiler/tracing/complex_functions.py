"""Which functions take complex arrays, and the parts of such an array as views of it."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.sizes import quotient
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.tracing import pairs
from ort_lite._compiler.tracing.array import Array, as_array, result
from ort_lite._compiler.tracing.assumptions import assumptions, refuse
from ort_lite._compiler.tracing.claims import divisible
from ort_lite._compiler.tracing.dispatch import FUNCTIONS, OF_COMPLEX, implements, takes_complex
from ort_lite._compiler.tracing.elementwise import paired
from ort_lite._compiler.tracing.numbers import python_type_of
from ort_lite._compiler.tracing.storage import View

# These only move, choose, add and multiply, so their recording forms serve as they are.
takes_complex(
    *(np.shape, np.ndim, np.size, np.isscalar, np.iterable, np.result_type, np.astype, np.where, np.select, np.isclose),
    *(np.reshape, np.ravel, np.expand_dims, np.squeeze, np.atleast_1d, np.atleast_2d, np.atleast_3d, np.transpose),
    *(np.swapaxes, np.matrix_transpose, np.linalg.matrix_transpose, np.moveaxis, np.rollaxis, np.flip, np.flipud),
    *(np.fliplr, np.rot90, np.broadcast_to, np.broadcast_arrays, np.lib.stride_tricks.sliding_window_view),
    *(operator.getitem, operator.setitem, np.copyto, np.take, np.take_along_axis, np.put_along_axis, np.diagonal),
    *(np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack, np.append, np.unstack, np.split),
    *(np.array_split, np.vsplit, np.hsplit, np.dsplit, np.pad, np.roll, np.tile, np.repeat, np.meshgrid),
    *(np.full, np.full_like, np.zeros_like, np.empty_like, np.ones_like, np.asarray, np.asanyarray, np.array, np.copy),
    *(np.ascontiguousarray, np.tril, np.triu, np.diag, np.fill_diagonal, np.real, np.imag, np.angle),
    *(np.sum, np.mean, np.std, np.cumsum, np.diff, np.trace, np.any, np.all, np.count_nonzero, np.polyval),
    *(np.matmul, np.linalg.matmul, np.tensordot, np.linalg.tensordot, np.dot, np.inner, np.outer, np.ufunc.outer),
    *(np.einsum, np.convolve, np.iscomplexobj, np.isrealobj, np.compress, np.extract, np.delete, np.put, np.putmask),
)

implements(np.iscomplexobj, elementwise=True)(lambda x: as_array(x).dtype.kind == "c")
implements(np.isrealobj, elementwise=True)(lambda x: as_array(x).dtype.kind != "c")


def joined(real: Any, imaginary: Any) -> Array:
    """A fresh complex array, from two real ones of one type."""
    return result(paired(real.step, imaginary.step), real, imaginary)


def _part(z: Array, side: int) -> Array:
    def read(whole: Step) -> Step:
        return pairs.parts(whole)[side]

    def write(whole: Step, part: Step) -> Step:
        other = pairs.parts(whole)[1 - side]
        return paired(other, part) if side else paired(part, other)

    return result(read(z.step), z) if z.is_scalar else z.viewed(View(read, write, may_reorder=False))


@implements(np.real, elementwise=True)
def _real(val: Any) -> Any:
    if python_type_of(val):
        return val.real
    x = as_array(val)
    return _part(x, 0) if x.dtype.kind == "c" else x


@implements(np.imag, elementwise=True)
def _imag(val: Any) -> Any:
    if python_type_of(val):
        return val.imag
    x = as_array(val)
    if x.dtype.kind == "c":
        return _part(x, 1)
    zeros = result(steps.broadcast(steps.constant(0, x.dtype), x.sizes), x)
    return zeros if x.is_scalar else zeros.viewed(View(lambda whole: whole, None))


@implements(np.angle, elementwise=True)
def _angle(z: Any, deg: bool = False) -> Any:
    z = as_array(z)
    angle = np.arctan2(_part(z, 1), _part(z, 0)) if z.dtype.kind == "c" else np.arctan2(0, z)
    return angle * (180 / math.pi) if deg else angle


def _view(x: Array, dtype: Any) -> Array:
    """Between complex numbers and pairs along the last axis."""
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    if dtype == x.dtype:
        return x.view_or_copy(x.step)
    if {x.dtype.char, dtype.char} not in ({"f", "F"}, {"d", "D"}) or not dtype.isnative:
        refuse(f"a view of {x.dtype} as {dtype}", "view complex64 as float32, and complex128 as float64")
    if not x.is_in_order or x.is_scalar:
        refuse(f"a view as {dtype} of an array that may not be contiguous", "call np.ascontiguousarray first")
    if not x.ndim:
        raise ValueError("Changing the dtype of a 0d array is only supported if the itemsize is unchanged")
    if dtype.kind == "c":
        message = f"a view as {dtype} needs a last axis of even size, but the shape is {{}}"
        assumptions().require(divisible(x.sizes[-1], 2), ValueError, message, x.sizes)
    there, back = (_from_neighbours, _as_neighbours) if dtype.kind == "c" else (_as_neighbours, _from_neighbours)
    view = View(there, lambda whole, part: steps.reshape(back(part), whole.shape), may_reorder=False)
    return x.viewed(view, keeps_order=True)


def _from_neighbours(x: Step) -> Step:
    real, imaginary = (steps.slice_of(x, len(x.shape) - 1, side, quotient(x.shape[-1], 2), 2) for side in range(2))
    return pairs.pair(real, imaginary)


def _as_neighbours(z: Step) -> Step:
    stacked = steps.concatenate([steps.reshape(part, (*z.shape, 1)) for part in pairs.parts(z)], len(z.shape))
    return steps.reshape(stacked, (*z.shape[:-1], 2 * z.shape[-1]))


def _only_adding(method: Any, ufunc: np.ufunc, *arguments: Any, **keywords: Any) -> Any:
    if ufunc not in (np.add, np.logical_or, np.logical_and):
        refuse(f"np.{ufunc.__name__}.{method.__name__} of a complex array", pairs.ON_PARTS)
    return FUNCTIONS[method](ufunc, *arguments, **keywords)


def _var(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    if dtype is not None:
        refuse("a variance of a complex array with dtype=", "call .astype first")
    real, imaginary = (np.var(part, axis, ddof=ddof, keepdims=keepdims) for part in (_real(a), _imag(a)))
    return real + imaginary


def _round(a: Any, decimals: int = 0) -> Array:
    return joined(*(np.round(_part(as_array(a), side), decimals) for side in range(2)))


def _on_changed(function: Any, position: int, change: Callable[[Array], Any], *arguments: Any, **keywords: Any) -> Any:
    if len(arguments) <= position:
        refuse(f"np.{function.__name__} with a complex array as a keyword argument", "pass it by position")
    changed = [change(as_array(x)) if at == position else x for at, x in enumerate(arguments)]
    return FUNCTIONS[function](*changed, **keywords)


def _conjugated(x: Array) -> Any:
    return np.conjugate(x) if x.dtype.kind == "c" else x


OF_COMPLEX.update({np.ndarray.view: _view, np.var: _var, np.round: _round, np.around: _round})
for _method in (np.ufunc.reduce, np.ufunc.accumulate, np.ufunc.at):
    OF_COMPLEX[_method] = functools.partial(_only_adding, _method)
for _function, _position, _change in (
    (np.linalg.norm, 0, abs),
    (np.linalg.vector_norm, 0, abs),
    (np.vdot, 0, _conjugated),
    (np.vecdot, 0, _conjugated),
    (np.linalg.vecdot, 0, _conjugated),
    (np.correlate, 1, _conjugated),
):
    OF_COMPLEX[_function] = functools.partial(_on_changed, _function, _position, _change)
