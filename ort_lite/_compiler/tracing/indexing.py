"""``x[key]`` and ``x[key] = value``."""

import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_lite._compiler.program import constant_folding, steps
from ort_lite._compiler.program.sizes import maximum
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.tracing import shapes
from ort_lite._compiler.tracing.array import Array, as_array, constant, leaves, new, result, with_numpy
from ort_lite._compiler.tracing.assumptions import assumptions, refuse
from ort_lite._compiler.tracing.claims import at_least, equal
from ort_lite._compiler.tracing.dispatch import Recorded, implements
from ort_lite._compiler.tracing.elementwise import apply, common_type, step_as, write_out
from ort_lite._compiler.tracing.gathers import gather, line_at, short_list
from ort_lite._compiler.tracing.numbers import BOOL, Number, as_size, python_type_of, truth_of
from ort_lite._compiler.tracing.scatters import scatter, spread
from ort_lite._compiler.tracing.selection import Selection, refuse_selection
from ort_lite._compiler.tracing.slicing import Span
from ort_lite._compiler.tracing.views import moveaxis, ravel, with_shape

_LARGEST_TABLE = 1 << 14  # elements, up to which numpy itself assigns constants to a constant


@dataclass(frozen=True)
class _Picked:
    """What is left of a key after its slices, integers and new axes: a view, and arrays for some of its axes."""

    view: Array
    arrays: dict[int, Array]
    named_axes: list[int]  # of the original array, for messages
    are_adjacent: bool


def _as_item(item: Any) -> Any:
    """A slice, None, ``...``, a size or an array."""
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, Selection):
        refuse_selection()
    if python_type_of(item) is int or isinstance(item, np.integer):
        is_size = not isinstance(item, Number) or isinstance(item.step, steps.SizeValue)
        return as_size(item) if is_size else as_array(item)
    array = constant(np.zeros(0, np.int64)) if isinstance(item, list | tuple) and not item else as_array(item)
    return as_size(array) if array.is_scalar and array.step.is_known and array.dtype.kind in "iu" else array


def _axes_taken(item: Any) -> int:
    if isinstance(item, Array) and item.dtype == BOOL:
        return len(item.sizes)
    return 0 if item is None or item is ... else 1


def _pick(x: Array, key: Any) -> _Picked:
    items = [*map(_as_item, key if isinstance(key, tuple) else (key,))]
    spare = len(x.sizes) - sum(map(_axes_taken, items))
    if spare < 0:
        raise IndexError(f"too many indices for array: array is {len(x.sizes)}-dimensional")
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    picking = [at for at, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))]
    are_scalars = all(item.is_scalar and item.dtype.kind in "iu" for item in items if isinstance(item, Array))
    shape, arrays, named_axes, axis = list[Any](), dict[int, Array](), list[int](), 0
    for item in items if any(item is ... for item in items) else [*items, ...]:
        taken = spare if item is ... else _axes_taken(item)
        if item is None:
            shape.append(1)
        elif item is ...:
            shape += x.sizes[axis : axis + taken]
        elif isinstance(item, Array) and are_scalars:  # to numpy these are plain integers
            x = x.viewed(line_at(item, axis, x.sizes[axis]), keeps_order=set(x.sizes[:axis]) <= {1})
        elif isinstance(item, Array):
            arrays[len(shape)] = item if taken else with_shape(item, (1,))  # a single bool masks a new axis
            named_axes.append(axis)
            shape += x.sizes[axis : axis + taken] or [1]
        else:
            span = (Span.of_slice if isinstance(item, slice) else Span.of_position)(axis, item, x.sizes[axis])
            is_whole = span == Span(axis, 0, x.sizes[axis])
            x = x.viewed(span.view, keeps_order=is_whole or (span.stride == 1 and set(x.sizes[:axis]) <= {1}))
            if isinstance(item, slice):
                shape.append(span.count)
        axis += taken
    are_adjacent = not picking or picking[-1] - picking[0] == len(picking) - 1
    return _Picked(with_shape(x, tuple(shape)), arrays, named_axes, are_adjacent)


def _mask_in(picked: _Picked) -> tuple[int, Step] | None:
    """The axis where a mask starts, and the mask, with an axis of size 1 for each later one."""
    masks = [(axis, array) for axis, array in picked.arrays.items() if array.dtype == BOOL]
    if not masks:
        return None
    if len(picked.arrays) > 1 or not picked.are_adjacent:
        refuse("a mask beside other arrays of indices", "use np.where")
    (axis, mask), sizes = masks[0], picked.view.sizes
    covered = sizes[axis : axis + len(mask.sizes)]
    message = "a mask of shape {} does not match the axes {} that it indexes"
    step = shapes.require_shape(mask.step, covered, IndexError, message, mask.sizes, covered)
    return axis, steps.reshape(step, covered + (1,) * (len(sizes) - axis - len(covered)))


@implements(operator.getitem)
def _getitem(x: Array, key: Any) -> Any:
    if isinstance(key, Selection):
        return _looked_up(x, key)
    picked = _pick(x, key)
    view, arrays = picked.view, picked.arrays
    if not arrays:
        is_element = not view.sizes and not any(item is ... for item in (key if isinstance(key, tuple) else (key,)))
        return result(view.step) if is_element else view
    if found := _mask_in(picked):
        axis, mask = found
        covered = len(arrays[axis].sizes)
        if not arrays[axis].step.is_known:
            return Selection(view.copy(), mask, len(mask.shape) - covered)
        chosen = [*map(constant, np.nonzero(constant_folding.array_of(arrays[axis].step)))]
        return new(gather(view.step, axis, chosen, range(axis, axis + covered)))
    first = min(arrays) if picked.are_adjacent else 0
    together = moveaxis(view, list(arrays), range(first, first + len(arrays)))
    gathered = gather(together.step, first, list(arrays.values()), picked.named_axes)
    if first and gathered.shape:  # numpy lays the indexed axes out first
        return new(gathered)
    return result(gathered, together, *arrays.values())


def _looked_up(table: Array, indices: Selection) -> Selection:
    """``table[i[mask]]``. Where the mask is false it reads the first row, so an empty table is padded with one."""
    if indices.dtype.kind not in "iu" or not table.sizes:
        refuse_selection()
    if not assumptions().assumes(has_rows := at_least(table.sizes[0], 1)):
        holds = ~np.broadcast_to(new(indices.mask), indices.whole.shape).any() | truth_of(has_rows)
        assumptions().check(holds.step, IndexError, "axis 0 is empty, so no index is in bounds")
        lent = steps.broadcast(steps.constant(0, table.dtype), (maximum(1 - table.sizes[0], 0), *table.sizes[1:]))
        table = new(steps.concatenate([table.step, lent], 0))
    mask = steps.reshape(indices.mask, (*indices.mask.shape, *[1] * (table.ndim - 1)))
    rows = table[np.where(new(indices.mask), indices.whole, 0)]
    return Selection(rows, mask, indices.trailing_rank + table.ndim - 1)


@implements(operator.setitem)
def _setitem(x: Array, key: Any, value: Any) -> None:
    if x.is_scalar:
        raise TypeError("a numpy scalar does not support item assignment")
    if _is_table(x) and all(map(_is_constant, leaves((key, value)))):
        x.assign(with_numpy(_assigned, (x, key, value), {}).step)
        return
    picked = _pick(x, key)
    view = picked.view
    if found := _mask_in(picked):
        axis, mask = found
        _assign_masked(view, axis, mask, picked.arrays[axis], value)
    elif picked.arrays:
        _assign_indexed(picked, value)
    else:
        view.assign(constant_folding.folded(shapes.broadcast_to(step_as(value, x.dtype), view.sizes)))


def _is_table(x: Array) -> bool:
    return x.step.is_known and x.size <= _LARGEST_TABLE


def _is_constant(value: Any) -> bool:
    return value.step.is_known if isinstance(value, Array) else not isinstance(value, Recorded)


def _assigned(table: Any, key: Any, value: Any) -> Any:
    changed = table.copy()
    changed[key] = value
    return changed


def _assign_masked(view: Array, axis: int, mask: Step, given: Array, value: Any) -> None:
    trailing = view.sizes[axis + len(given.sizes) :]
    if given.step.is_known and not isinstance(value, Selection) and as_array(value).ndim > len(trailing):
        is_chosen = constant_folding.array_of(given.step)
        count = int(is_chosen.sum())
        values = shapes.broadcast_to(step_as(value, view.dtype), (*view.sizes[:axis], count, *trailing))
        if count == 0:
            return
        sources = np.maximum(is_chosen.cumsum() - 1, 0).reshape(is_chosen.shape)
        spread = gather(values, axis, [constant(sources)], [axis])
    else:
        spread = step_as(Selection(view, mask, len(trailing)).unwrapped(value), view.dtype)
    view.assign(shapes.broadcast_to(apply(np.where, [mask, spread, view.step], view.dtype), view.sizes))


def _assign_indexed(picked: _Picked, value: Any) -> None:
    view, (axis, indices) = picked.view, max(picked.arrays.items(), key=operator.itemgetter(0))
    before, after = view.sizes[:axis], view.sizes[axis + 1 :]
    if picked.are_adjacent and len(picked.arrays) == 1:
        if indices.ndim == 1 and short_list(indices):
            _assign_listed(view, axis, short_list(indices), value)
            return
        values = spread(value, view, (*before, *indices.sizes, *after))
        values = new(steps.reshape(values.step, (*before, indices.step.count, *after)))
        scatter(moveaxis(view, axis, -1), ravel(indices), moveaxis(values, axis, -1), picked.named_axes[-1])
    elif picked.are_adjacent and list(picked.arrays) == [axis - 1, axis] and _counts_rows(picked, axis - 1):
        rows = picked.arrays[axis - 1]
        shape = (before[-1], *indices.sizes[-1:]) if rows.ndim == 2 and indices.ndim else rows.sizes
        values = spread(value, view, (*before[:-1], *shape, *after))
        lines = before[-1], math.prod(shape[1:])
        values = new(steps.reshape(values.step, (*before[:-1], *lines, *after)))
        indices = new(steps.reshape(shapes.broadcast_to(indices.step, shape), lines))
        along = (axis - 1, axis), (-2, -1)
        scatter(moveaxis(view, *along), indices, moveaxis(values, *along), picked.named_axes[-1])
    else:
        way_out = "y[i] = v, y[:, i] = v, y[np.arange(len(y)), j] = v and np.put_along_axis compile"
        refuse("assignment by these arrays of indices", way_out)


def _counts_rows(picked: _Picked, axis: int) -> bool:
    """Whether the indices of this axis are ``np.arange`` of its length, as a vector or a column."""
    rows, size = picked.arrays[axis], picked.view.sizes[axis]
    if rows.sizes[1:] not in ((), (1,)) or picked.arrays[axis + 1].ndim > rows.ndim or rows.dtype.kind not in "iu":
        return False
    flat = steps.reshape(rows.step, [rows.step.count])
    if flat.is_known and isinstance(size, int):
        return np.array_equal(constant_folding.array_of(flat), np.arange(size)) and rows.ndim > 0
    return isinstance(flat, steps.Range) and assumptions().decides(equal(flat.count, size))


def _assign_listed(view: Array, axis: int, listed: list[int], value: Any) -> None:
    parts = shapes.broadcast_to(step_as(value, view.dtype), steps.with_size(view.sizes, axis, len(listed)))
    for number, position in enumerate(listed):
        span = Span.of_position(axis, position, view.sizes[axis])
        view.assign(span.write(view.step, steps.slice_of(parts, axis, number, 1)))


@implements(np.copyto)
def _copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    write_out(dst, step_as(src, common_type(dst, src) if python_type_of(src) else as_array(src).dtype), where, casting)
