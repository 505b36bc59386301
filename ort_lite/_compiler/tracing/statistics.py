"""Statistics that are formulas of the reductions: those that skip NaN, weighted means, and covariances."""

import functools
from typing import Any

import numpy as np

from ort_lite._compiler.tracing import shapes
from ort_lite._compiler.tracing.array import Array, as_array, new
from ort_lite._compiler.tracing.assumptions import assumptions
from ort_lite._compiler.tracing.dispatch import implements
from ort_lite._compiler.tracing.numbers import FLOAT64


def _filled(a: Any, value: Any) -> Any:
    x = as_array(a)
    return np.where(np.isnan(x), value, x) if x.dtype.kind == "f" else x


def _nan_total(total: Any, identity: int, a: Any, axis: Any = None, dtype: Any = None, **keywords: Any) -> Any:
    return total(_filled(a, identity), axis, dtype, **keywords)


implements(np.nansum)(functools.partial(_nan_total, np.sum, 0))
implements(np.nanprod)(functools.partial(_nan_total, np.prod, 1))
implements(np.nancumsum)(functools.partial(_nan_total, np.cumsum, 0))
implements(np.nancumprod)(functools.partial(_nan_total, np.cumprod, 1))


@implements(np.nanmean)
def _nanmean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    x = as_array(a)
    return np.mean(x, axis, dtype, keepdims=keepdims, where=~np.isnan(x))


@implements(np.nanvar)
def _nanvar(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    x = as_array(a)
    if x.dtype.kind != "f":
        return np.var(x, axis, dtype, ddof=ddof, keepdims=keepdims)
    is_number = ~np.isnan(x)
    variance = np.var(x, axis, dtype, ddof=ddof, keepdims=keepdims, where=is_number)
    return np.where(is_number.sum(axis, keepdims=keepdims) > ddof, variance, np.nan)[()]


@implements(np.nanstd)
def _nanstd(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    return np.sqrt(_nanvar(a, axis, dtype, ddof=ddof, keepdims=keepdims))


def _nan_extreme(extreme: Any, worst: float, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    x = as_array(a)
    found = extreme(_filled(x, worst), axis, keepdims=keepdims)
    return np.where(np.isnan(x).all(axis, keepdims=keepdims), np.nan, found)[()] if x.dtype.kind == "f" else found


def _nan_position(position_of: Any, worst: float, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    x = as_array(a)
    found = position_of(_filled(x, worst), axis, keepdims=keepdims)
    if x.dtype.kind == "f":
        assumptions().check((~np.isnan(x)).any(axis).all().step, ValueError, "All-NaN slice encountered")
    return found


implements(np.nanmax)(functools.partial(_nan_extreme, np.max, -np.inf))
implements(np.nanmin)(functools.partial(_nan_extreme, np.min, np.inf))
implements(np.nanargmax)(functools.partial(_nan_position, np.argmax, -np.inf))
implements(np.nanargmin)(functools.partial(_nan_position, np.argmin, np.inf))


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    x = as_array(a)
    if weights is None:
        return np.mean(x, axis, keepdims=keepdims)
    weights = _along_axes(as_array(weights), x, axis)
    dtype = np.result_type(x.dtype, weights.dtype, x.dtype if x.dtype.kind == "f" else FLOAT64)
    total = weights.sum(axis, dtype, keepdims=keepdims)
    assumptions().check((total != 0).all().step, ZeroDivisionError, "Weights sum to zero, can't be normalized")
    return np.multiply(x, weights, dtype=dtype).sum(axis, keepdims=keepdims) / total


def _along_axes(weights: Array, x: Array, axis: Any) -> Any:
    """Weights have the shape of the array, or of the axes that are averaged."""
    every = tuple(range(x.ndim))
    axes = every if weights.ndim == x.ndim else shapes.some_axes(axis, x.ndim)
    message = "weights of shape {} do not fit the shape {}"
    wanted = tuple(x.sizes[at] for at in axes)
    fitted = new(shapes.require_shape(weights.step, wanted, ValueError, message, weights.sizes, x.sizes))
    return np.expand_dims(np.transpose(fitted, np.argsort(axes).tolist()), [at for at in every if at not in axes])


@implements(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    given = [as_array(part) for part in (m, y) if part is not None]
    if any(part.ndim > 2 for part in given):
        raise ValueError("np.cov takes arrays of at most 2 dimensions")
    rows: list[Any] = [np.atleast_2d(part if rowvar else part.T) for part in given]
    if y is not None and not rowvar and given[1].ndim == 2 and given[1].shape[0] == 1:
        rows[1] = given[1]  # numpy leaves a single row of y as it is
    x = np.concatenate(rows, dtype=FLOAT64)
    deviation = x - x.mean(1, keepdims=True)
    count = np.maximum(as_array(x.shape[1] - (int(not bias) if ddof is None else ddof)), 0)
    return np.squeeze(deviation @ deviation.T * (1 / count))


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    covariance = _cov(x, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    deviation = np.sqrt(covariance.diagonal())
    return np.clip(covariance / deviation[:, None] / deviation, -1, 1)
