"""Medians and quantiles. Each needs one or two neighbouring elements of a sorted row, so the rest is left unsorted."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_lite._compiler.program import constant_folding, steps
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.sizes import quotient, remainder
from ort_lite._compiler.program.steps import INT64
from ort_lite._compiler.routines.merge_sort import comparators
from ort_lite._compiler.tracing import shapes
from ort_lite._compiler.tracing.array import Array, as_array, new, result
from ort_lite._compiler.tracing.assumptions import assumptions, refuse
from ort_lite._compiler.tracing.claims import at_least
from ort_lite._compiler.tracing.dispatch import implements
from ort_lite._compiler.tracing.gathers import take_along_axis
from ort_lite._compiler.tracing.handlers import tracing
from ort_lite._compiler.tracing.numbers import number_for, python_type_of
from ort_lite._compiler.tracing.sorting import sorted_window
from ort_lite._compiler.tracing.views import moveaxis

_LONGEST_NETWORK = 32  # elements; a larger network takes too long to compile


def _plotted(alpha: float, beta: float) -> Callable[[Any, Any], Any]:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


# Where each method places the quantile q among n sorted elements. The formulas round as numpy's do.
_PLACES: dict[str, Callable[[Any, Any], Any]] = {
    "linear": lambda n, q: (n - 1) * q,
    "lower": lambda n, q: np.floor((n - 1) * q).astype(INT64),
    "higher": lambda n, q: np.ceil((n - 1) * q).astype(INT64),
    "nearest": lambda n, q: np.round((n - 1) * q).astype(INT64),
    "midpoint": lambda n, q: 0.5 * (np.floor((n - 1) * q) + np.ceil((n - 1) * q)),
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1).astype(INT64),
    "interpolated_inverted_cdf": _plotted(0.0, 1.0),
    "hazen": _plotted(0.5, 0.5),
    "weibull": _plotted(0.0, 0.0),
    "median_unbiased": _plotted(1 / 3, 1 / 3),
    "normal_unbiased": _plotted(3 / 8, 3 / 8),
}


class _Samples:
    """An array whose axes to reduce come last. ``length`` is how many elements they hold."""

    def __init__(self, a: Any, axis: Any, keepdims: bool) -> None:
        x = as_array(a)
        axes = shapes.some_axes(axis, x.ndim)
        self.moved = moveaxis(x, axes, range(-len(axes), 0))
        self.leading = self.moved.sizes[: x.ndim - len(axes)]
        self.length = math.prod(x.sizes[at] for at in axes)
        self.rows = new(steps.reshape(self.moved.step, (*self.leading, self.length)))
        self.result_shape = tuple(
            1 if at in axes else size for at, size in enumerate(x.sizes) if keepdims or at not in axes
        )

    @property
    def is_short(self) -> bool:
        return isinstance(self.length, int) and 0 < self.length <= _LONGEST_NETWORK

    def window(self, start: Size, count: Size) -> Any:
        """Of the sorted rows. Where a row has a NaN, all of its window is NaN."""
        if self.is_short and isinstance(start, int) and isinstance(count, int):
            return np.stack(self._by_network[start : start + count], -1)
        window = new(sorted_window(self.rows.step, start, count))
        return _spoilt(window, np.isnan(self.rows).any(-1, keepdims=True))

    @functools.cached_property
    def _by_network(self) -> list[Any]:
        """Steps that nothing uses are dropped, which prunes it to the comparisons that a window needs."""
        reduced: Any = self.moved.sizes[len(self.leading) :]
        items = [self.moved[(..., *position)] for position in np.ndindex(*reduced)]
        has_nan = functools.reduce(np.logical_or, map(np.isnan, items))
        for low, high in comparators(len(items)):
            one, other = items[low], items[high]
            is_less = one < other
            items[low], items[high] = np.where(is_less, one, other), np.where(is_less, other, one)
        return [_spoilt(item, has_nan) for item in items]

    def ranked(self, lower: Any, upper: Any) -> list[Any]:
        """The elements of two arrays of ranks, which differ by 1 or less. Their axes come last."""
        known = tracing()
        if lower.step.is_known and lower.step.count == 1:
            start, stop = (constant_folding.array_of(rank.step).item() for rank in (lower, upper))
            count: Size = stop + 1 - start
        elif lower.step.count == 1:
            count = known.smaller(self.length, 2)
            latest = self.length - count
            start = known.computed(np.minimum(lower, number_for(latest)).reshape(()).step, most=latest)
        else:
            start, count = 0, self.length
        window = self.window(start, count)
        return [window.take(rank - number_for(start), -1, mode="clip") for rank in (lower, upper)]

    def ranked_without_nan(self, place_in: Callable[[Any], Any], rank: int) -> tuple[Any, Any, Any]:
        """Each row has a count of numbers of its own, and so a place of its own, which has ``rank`` more axes."""
        counts = (~np.isnan(self.rows)).sum(-1)[(..., *[None] * rank)]
        place = place_in(counts)
        ordered = np.pad(np.sort(self.rows), [(0, 0)] * len(self.leading) + [(0, 1)], constant_values=np.nan)
        flat = (*self.leading, math.prod(place.sizes[len(self.leading) :]))
        lower, upper = (
            take_along_axis(ordered, new(steps.reshape(each.step, flat)), -1).reshape(place.shape)
            for each in _neighbours(place, counts)
        )
        return lower, upper, place


def _spoilt(values: Any, has_nan: Any) -> Any:
    return np.where(has_nan, np.nan, values) if values.dtype.kind == "f" else values


def _neighbours(place: Any, count: Any) -> list[Any]:
    lower = np.floor(place).astype(INT64) if place.dtype.kind == "f" else place.astype(INT64)
    return [np.maximum(np.minimum(lower + step, count - 1), 0) for step in (0, int(place.dtype.kind == "f"))]


@implements(np.median, on_data=True)
def _median(a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Array:
    samples, known = _Samples(a, axis, keepdims), assumptions()
    start = quotient(known.larger(samples.length - 1, 0), 2)
    middle = samples.window(start, known.smaller(samples.length, 2 - remainder(samples.length, 2)))
    return result(steps.reshape(middle.mean(-1).step, samples.result_shape))


@implements(np.nanmedian, on_data=True)
def _nanmedian(a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False) -> Array:
    if as_array(a).dtype.kind != "f":
        return _median(a, axis, keepdims=keepdims)
    samples = _Samples(a, axis, keepdims)
    lower, upper, place = samples.ranked_without_nan(lambda count: (count - 1) / 2, 0)
    middle = np.where(place == np.floor(place), lower, np.stack([lower, upper], -1).mean(-1))
    return result(steps.reshape(as_array(middle).step, samples.result_shape))


def _quantile(
    whole: int,
    skips_nan: bool,
    a: Any,
    q: Any,
    axis: Any = None,
    *,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
) -> Array:
    if method not in _PLACES:
        np.quantile([0], 0, method=method)  # type: ignore[call-overload]
        refuse(f"a quantile with method={method!r}", f"these compile: {', '.join(_PLACES)}")
    samples, shares = _Samples(a, axis, keepdims), _shares(q, whole)
    if skips_nan and samples.rows.dtype.kind == "f":
        lower, upper, place = samples.ranked_without_nan(
            lambda count: _PLACES[method](count.astype(shares.dtype) if shares.dtype.kind == "f" else count, shares),
            shares.ndim,
        )
    else:
        assumptions().require(at_least(samples.length, 1), IndexError, "an empty axis has no quantiles")
        place = _PLACES[method](number_for(samples.length), shares)
        lower, upper = samples.ranked(*_neighbours(place, number_for(samples.length)))
    if place.dtype.kind == "f":
        lower = _interpolated(lower, upper, place - np.floor(place), is_weak=python_type_of(q) is not None)
    found = moveaxis(lower, range(-shares.ndim, 0), range(shares.ndim))
    return result(steps.reshape(found.step, (*shares.sizes, *samples.result_shape)))


def _shares(q: Any, whole: int) -> Any:
    shares: Any = as_array(q) if whole == 1 else as_array(q) / whole
    if shares.ndim > 2:
        raise ValueError("q must be a scalar or 1d")
    is_valid = ((shares >= 0) & (shares <= 1)).all()
    message = f"{'Quantiles' if whole == 1 else 'Percentiles'} must be in the range [0, {whole}]"
    if not is_valid.step.is_known:
        assumptions().check(is_valid.step, ValueError, message)
    elif not is_valid:
        raise ValueError(message)
    return shares


def _interpolated(lower: Any, upper: Any, share: Any, is_weak: bool) -> Any:
    """From the nearer end. A share that came from a Python number takes the type of the floats."""
    rise, dtype = upper - lower, lower.dtype if is_weak and lower.dtype.kind == "f" else share.dtype
    return np.where(share >= 0.5, upper - rise * (1 - share).astype(dtype), lower + rise * share.astype(dtype))


implements(np.quantile, on_data=True)(functools.partial(_quantile, 1, False))
implements(np.percentile, on_data=True)(functools.partial(_quantile, 100, False))
implements(np.nanquantile, on_data=True)(functools.partial(_quantile, 1, True))
implements(np.nanpercentile, on_data=True)(functools.partial(_quantile, 100, True))
