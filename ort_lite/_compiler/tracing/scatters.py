"""Writing by arrays of indices. A program has no scatter, so each position is compared with each index.

That multiplies the work by the count of indices or by the length of the axis, whichever is less. So one must be short.
"""

from typing import Any

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.tracing import shapes
from ort_lite._compiler.tracing.array import Array, as_array, new
from ort_lite._compiler.tracing.assumptions import refuse
from ort_lite._compiler.tracing.dispatch import implements
from ort_lite._compiler.tracing.elementwise import step_as
from ort_lite._compiler.tracing.gathers import positions, take_along_axis
from ort_lite._compiler.tracing.views import moveaxis, ravel

_SHORT = 64


def _hits(indices: Array, size: Size, named_axis: int) -> Any:
    """Whether each position of the axis is each index. The two are the last axes, in that order."""
    if not any(isinstance(count, int) and count <= _SHORT for count in (size, indices.sizes[-1])):
        refuse(
            "writing by many indices along a long axis",
            f"the model must fix the count of indices or the axis's length at {_SHORT} or fewer; "
            "otherwise write a .kernel, or leave the body to numpy",
        )
    return new(positions(indices, named_axis, size))[..., None, :] == new(steps.counting(size))[:, None]


def scatter(lines: Array, indices: Array, values: Array, named_axis: int) -> None:
    """Along the last axis of all three. Of equal indices the last one counts, as in numpy."""
    hits, count = _hits(indices, lines.sizes[-1], named_axis), indices.sizes[-1]
    if count == 1:
        is_hit, chosen = hits[..., 0], values
    else:
        last = np.where(hits, new(steps.counting(count)) + 1, 0).max(-1, initial=0)
        padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(1, 0)])
        is_hit, chosen = last > 0, take_along_axis(padded, last[(None,) * (values.ndim - last.ndim)], -1)
    lines.assign(shapes.broadcast_to(as_array(np.where(is_hit, chosen, lines)).step, lines.sizes))


def spread(value: Any, like: Array, shape: tuple[Size, ...]) -> Array:
    return new(shapes.broadcast_to(step_as(value, like.dtype), shape))


@implements(np.put_along_axis)
def _put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if not isinstance(arr, Array) or axis is None:
        refuse("this use of np.put_along_axis", "it compiles along one axis of an array that the body made")
    indices, axis = as_array(indices), shapes.one_axis(axis, arr.ndim)
    if indices.ndim != arr.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    shape = steps.with_size(arr.sizes, axis, indices.sizes[axis])
    operands = arr, new(shapes.broadcast_to(indices.step, shape)), spread(values, arr, shape)
    lines, indices, values = (moveaxis(operand, axis, -1) for operand in operands)
    scatter(lines, indices, values, axis)


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    if not isinstance(a, Array) or a.ndim != 2 or as_array(val).ndim:
        refuse("this use of np.fill_diagonal", "it compiles with one number, on a matrix that the body made")
    rows, columns = (new(steps.counting(size)) for size in a.sizes)
    a[rows[:, None] == columns] = val


@implements(np.ufunc.at)
def _at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None) -> None:
    is_plain = isinstance(a, Array) and a.ndim and not isinstance(indices, tuple | slice) and b is not None
    if ufunc not in (np.add, np.maximum, np.minimum) or not is_plain or as_array(indices).dtype.kind not in "iu":
        refuse(f"this use of np.{ufunc.__name__}.at", "add, maximum and minimum compile, with one array of indices")
    indices, given = as_array(indices), as_array(b).dtype
    if not np.can_cast(given, a.dtype) and not (given.kind == "i" and a.dtype.kind in "if" and type(b) is int):
        refuse(f"np.{ufunc.__name__}.at of {given} into {a.dtype}", f"cast the values to {a.dtype}")
    rows = steps.reshape(spread(b, a, indices.sizes + a.sizes[1:]).step, (indices.step.count, *a.sizes[1:]))
    hits, lines = _hits(ravel(indices), a.sizes[0], 0), moveaxis(a, 0, -1)
    terms = np.where(hits, moveaxis(new(rows), 0, -1)[..., None, :], steps.identity_of(ufunc, a.dtype))
    total = ufunc.reduce(terms, -1, a.dtype, initial=steps.identity_of(ufunc, a.dtype))
    lines.assign(as_array(ufunc(lines, total)).step)
