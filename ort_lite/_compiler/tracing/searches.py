"""Looking values up in a table: ``searchsorted``, and the functions that are made of it."""

from typing import Any

import numpy as np

from ort_lite._compiler.program import constant_folding, steps
from ort_lite._compiler.routines.search import is_passed, search, sorts_before
from ort_lite._compiler.tracing import barriers, shapes
from ort_lite._compiler.tracing.array import Array, as_array, constant, new, result
from ort_lite._compiler.tracing.assumptions import assumptions, refuse
from ort_lite._compiler.tracing.claims import at_least
from ort_lite._compiler.tracing.dispatch import implements, record_call
from ort_lite._compiler.tracing.numbers import FLOAT64, as_size

_LONGEST_COMPARED = 64  # every entry of such a table is compared; a longer one is searched by halves
_LONGEST_CHECKED, _CHECKED_PER_VALUE = 4096, 16  # entries of a table that a run checks for order
_ROUNDING = 8  # in ULP


def _is_short(table: Array) -> bool:
    return isinstance(table.step.count, int) and table.step.count <= _LONGEST_COMPARED


def _as_table(given: Any) -> Array:
    table = as_array(given)
    if table.ndim != 1:
        raise ValueError(f"the table to search must have 1 dimension, but has {table.ndim}")
    return table


def _sample(table: Array, values: Any) -> Array:
    """Evenly spaced entries of a table that each run brings, so that its check costs no more than the search."""
    most = _LONGEST_CHECKED + _CHECKED_PER_VALUE * as_array(values).size
    if table.step.is_known or assumptions().known(at_least(as_size(most), table.sizes[0])):
        return table
    stride = table.size // (most + 1) + 1
    return table[record_call(np.arange, ((table.size + stride - 1) // stride,), {}) * stride]


def _require_sorted(table: Array, name: str) -> None:
    """In any other table, what numpy finds depends on its version, and on the order of the values."""
    earlier, later = table[:-1], table[1:]
    falls = sorts_before(later, earlier)
    computed = (step for step in steps.in_order([table.step]) if isinstance(step, steps.Map | steps.Scan))
    if table.dtype.kind == "f" and any(step.dtype.kind == "f" for step in computed):  # a rounded cumsum can dip
        falls &= ~(earlier - later < _ROUNDING * np.finfo(table.dtype).eps * abs(earlier))
    holds, message = (~falls.any()).step, f"the table that np.{name} searches must be in increasing order"
    if not holds.is_known:
        assumptions().check(holds, ValueError, message)
    elif not constant_folding.array_of(holds):
        refuse(f"np.{name} in a table that is out of order", "sort the table")


@implements(np.searchsorted)
def _checked_searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    a = a if sorter is None else _as_table(a)[as_array(sorter)]
    _require_sorted(_sample(_as_table(a), v), "searchsorted")
    return _searchsorted(a, v, side)


def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    if side not in ("left", "right"):
        raise ValueError(f"search side must be 'left' or 'right' (got {side!r})")
    dtype = np.result_type(as_array(a).dtype, as_array(v).dtype)
    table, values = _as_table(a).astype(dtype), as_array(v).astype(dtype)

    if _is_short(table):
        return is_passed(table, values[..., None], side).sum(-1, np.int32).astype(np.int64)
    if not isinstance(table.step.count, int):
        (found,) = barriers.routine(search, [table.step, values.step], [(steps.INT64, values.sizes)], side=side)
        return result(found)
    strides = [1]
    while 2 * strides[-1] <= table.size:
        strides.append(2 * strides[-1])
    passed: Any = np.zeros_like(values, np.int64)
    for stride in reversed(strides) if table.size > 0 else ():
        tried = np.minimum(passed + stride, table.size)
        passed = np.where(is_passed(table[tried - 1], values, side), tried, passed)
    return passed[()]


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins = _as_table(bins)
    rises, falls = (~sorts_before(bins[1:], bins[:-1]).any(), ~sorts_before(bins[:-1], bins[1:]).any())
    if bins.step.is_known:  # or each run would look through them
        rises, falls = (constant(constant_folding.array_of(truth.step)) for truth in (rises, falls))
    assumptions().check((rises | falls).step, ValueError, "bins must be monotonically increasing or decreasing")
    found = _searchsorted(np.where(rises, bins, bins[::-1]), x, "left" if right else "right")
    return np.where(rises, found, bins.size - found)[()]


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    _require_sorted(_sample(_as_table(xp), x), "interp")
    x, xp, fp = as_array(x).astype(FLOAT64), _as_table(xp).astype(FLOAT64), _as_table(fp).astype(FLOAT64)
    assumptions().require(at_least(xp.sizes[0], 1), ValueError, "array of sample points is empty")
    fp = new(shapes.require_shape(fp.step, xp.sizes, ValueError, "fp and xp are not of the same length"))
    low = np.clip(_searchsorted(xp, x, "right") - 1, 0, xp.size - 1)
    high = np.minimum(low + 1, xp.size - 1)
    x0, x1, y0, y1 = xp[low], xp[high], fp[low], fp[high]
    slope = (y1 - y0) / (x1 - x0)
    # As numpy does, try from each end in turn, so that an infinity in the table gives no NaN.
    y = slope * (x - x0) + y0
    y = np.where(np.isnan(y), slope * (x - x1) + y1, y)
    y = np.where((x == x0) | (np.isnan(y) & (y0 == y1)), y0, y)
    y = np.where(np.isnan(x), np.where(as_array(xp.size > 1), x, y0), y)
    y = np.where(x < xp[0], fp[0] if left is None else left, y)
    return np.where(x > xp[-1], fp[-1] if right is None else right, y)[()]


@implements(np.isin)
def _isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    x, table = as_array(element), as_array(test_elements).ravel()
    if _is_short(table):
        found = (x[..., None] == table).any(-1)
    elif table.step.is_known:
        table = constant(np.unique(constant_folding.array_of(table.step)))
        found = table.take(_searchsorted(table, x), mode="clip") == x
    else:
        table = np.sort(table)
        places, last = _searchsorted(table, x), table.size - 1
        found = (np.pad(table, (0, 1)).take(places) == x) & (places <= last)
    return new((~found if invert else found).step)
