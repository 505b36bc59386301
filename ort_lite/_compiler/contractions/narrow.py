"""Keeps the weights of a matrix product narrow, where the program only widens them.

In ``x @ ((q.astype(np.float32) - 8) * scales[:, :, None]).reshape(n, -1).T`` the views move below the arithmetic.
That leaves codes, zero points and scales, each as a matrix ``[depth, columns]``. Following an index back through the
views shows that a scale is the same for a block of terms, so one row of each block is enough.
"""

from typing import Any, NamedTuple

import numpy as np

from ort_lite._compiler.contractions.hints import Hints
from ort_lite._compiler.contractions.packing import in_panels, padded
from ort_lite._compiler.contractions.recognition import Found
from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size, Variable, exact_quotient, variables_of
from ort_lite._compiler.program.sizes import Shape, ceiling, flat_index, unravelled
from ort_lite._compiler.program.steps import Special, Step
from ort_lite._compiler.routines.contractions.blocking import PANEL
from ort_lite._compiler.routines.contractions.narrow import RUN, Format, narrow_product

_BYTES = (np.dtype(np.uint8), np.dtype(np.int8))
_MANY_COLUMNS = 1024  # enough to keep the threads busy with wider tiles


class _Widening(NamedTuple):
    """``(codes - zeros) * scales``. All are matrices of one shape, in their narrowest types."""

    codes: Step
    zeros: Step | None = None
    scales: Step | None = None


def has_nibbles(weights: Step) -> bool:
    """Those need no packing, so they gain even where each run brings its own."""
    widening = _widening(weights)
    return widening is not None and _fits_a_nibble(widening.codes)


def plan(found: Found, hints: Hints) -> steps.Contraction | None:
    layer = found.layer
    if layer.axes or layer.groups != 1 or found.weights.dtype != np.float32:
        return None
    widening = _widening(steps.reshape(found.weights, (layer.channels, layer.outputs)))
    if widening is None:
        return None
    codes, zeros, scales = widening
    zero = 0 if zeros is None else _small_integer(zeros)
    parameters = [step for step in (scales, zeros if zero is None else None) if step is not None]
    blocks = [size for size in _block_sizes(parameters) if all(_is_constant_in(size, step) for step in parameters)]
    if not blocks:
        return None
    block, are_nibbles = blocks[0], _fits_a_nibble(codes)
    is_by_columns = are_nibbles and not hints.is_weight(codes)
    if are_nibbles:
        packed = _bytes_by_columns(codes) if is_by_columns else _nibbles_in_panels(_bytes_by_columns(codes))
    else:
        packed = in_panels(_in_whole_runs(codes))
    tables = [in_panels(_one_row_a_block(step, block)) for step in parameters]
    form = Format(are_nibbles, is_by_columns, block, scales is not None, zero)
    strip = PANEL * (4 if hints.typical(layer.outputs) >= _MANY_COLUMNS else 2)
    return found.computed_by(narrow_product, packed, *tables, form=form, strip=strip)


def _widening(weights: Step) -> _Widening | None:
    if (halves := _uncast(weights)).dtype == np.float16:
        return _Widening(halves)
    if factors := _operands_of(weights, np.multiply):
        for centred, scales in (factors, factors[::-1]):
            if widening := _centred(centred):
                return widening._replace(scales=_narrowest_float(scales))
    return _centred(weights)


def _centred(step: Step) -> _Widening | None:
    """A difference of 8-bit integers is exact in any wider type that has a sign."""
    if (step := _uncast(step)).dtype in _BYTES:
        return _Widening(step)
    terms = _operands_of(step, np.subtract) if step.dtype.kind in "if" and step.dtype != np.float16 else ()
    if not terms or (codes := _uncast(terms[0])).dtype not in _BYTES:
        return None
    zeros = _uncast(terms[1])
    if zeros.dtype in _BYTES or _small_integer(zeros) is not None:
        return _Widening(codes, zeros)
    return _Widening(codes, _narrowest_float(terms[1])) if step.dtype == np.float32 else None


def _uncast(step: Step) -> Step:
    """Before the casts that keep its values."""
    while (operands := _operands_of(step, Special.CAST)) and _keeps_values(operands[0].dtype, step.dtype):
        step = operands[0]
    return step


def _keeps_values(source: np.dtype, target: np.dtype) -> bool:
    """Where it rounds an integer to float32, so does the routine."""
    return source.kind != "b" and (np.can_cast(source, target) or (source.kind == "i" and target == np.float32))


def _narrowest_float(step: Step) -> Step:
    return halves if (halves := _uncast(step)).dtype == np.float16 else step


def _operands_of(step: Step, function: Any) -> tuple[Step, ...]:
    """If it is views of a map of this function: the same views of the map's operands."""
    inner = _viewed(step)
    if not isinstance(inner, steps.Map) or inner.function is not function:
        return ()
    return tuple(_with_views_of(step, steps.broadcast(operand, inner.shape)) for operand in inner.operands)


def _is_a_view(step: Step) -> bool:
    """Not a broadcast of an open size, of which only a run shows whether it repeats."""
    if isinstance(step, steps.Broadcast):
        sizes = zip(step.source.shape[::-1], step.shape[::-1], strict=False)
        return all(old in (1, new) for old, new in sizes)
    return isinstance(step, steps.VIEWS)


def _viewed(step: Step) -> Step:
    return _viewed(step.source) if _is_a_view(step) else step


def _with_views_of(step: Step, source: Step) -> Step:
    """``source`` takes the place of what the step views."""
    match step:
        case steps.Broadcast() if _is_a_view(step):
            return steps.broadcast(_with_views_of(step.source, source), step.shape)
        case steps.Reshape():
            return steps.reshape(_with_views_of(step.source, source), step.shape)
        case steps.Transpose():
            return steps.transpose(_with_views_of(step.source, source), step.order)
        case steps.Slice():
            count = step.shape[step.axis]
            return steps.slice_of(_with_views_of(step.source, source), step.axis, step.start, count, step.stride)
    return source


def _index_in_source(view: Step, index: Shape) -> Shape:
    shape = view.source.shape
    if isinstance(view, steps.Transpose):
        return tuple(index[view.order.index(axis)] for axis in range(len(shape)))
    if isinstance(view, steps.Slice):
        return steps.with_size(index, view.axis, view.start + view.stride * index[view.axis])
    moving = unravelled(flat_index(index, view.shape), shape) if isinstance(view, steps.Reshape) else index
    return tuple(0 if size == 1 else at for at, size in zip(moving[len(moving) - len(shape) :], shape, strict=True))


def _index_in_viewed(step: Step, index: Shape) -> Shape:
    return _index_in_viewed(step.source, _index_in_source(step, index)) if _is_a_view(step) else index


def _small_integer(step: Step) -> int | None:
    """The value of all its elements, if that is a constant that either kind of byte could hold."""
    inner = _viewed(step)
    if not isinstance(inner, steps.Constant) or inner.count != 1:
        return None
    return int(number) if (number := inner.array.item()) in range(-128, 256) else None


def _block_sizes(parameters: list[Step]) -> list[int | None]:
    """Those worth trying, largest first. None is the whole depth."""
    spreads = [step for step in steps.in_order(parameters) if isinstance(step, steps.Broadcast)]
    sizes = {size for step in spreads for size in step.shape if isinstance(size, int) and size and size % RUN == 0}
    return [None, *sorted(sizes, reverse=True)]


def _is_constant_in(block: int | None, matrix: Step) -> bool:
    """Whether each column has one value in each block of so many rows."""
    depth, columns = matrix.shape
    inside = Variable("inside", block or depth)
    start = Variable("block", ceiling(depth, block)).size * block if block else 0
    return _is_independent(matrix, (start + inside.size, Variable("column", columns).size), inside)


def _is_independent(step: Step, index: Shape, variable: Variable) -> bool:
    if all(variable not in variables_of(at) for at in index):
        return True
    if _is_a_view(step):
        return _is_independent(step.source, _index_in_source(step, index), variable)
    return isinstance(step, steps.Map) and all(
        _is_independent(steps.broadcast(operand, step.shape), index, variable) for operand in step.operands
    )


def _one_row_a_block(matrix: Step, block: int | None) -> Step:
    """Mostly that is what it views, or the transpose of that."""
    depth, columns = matrix.shape
    rows, source = ceiling(depth, block) if block else 1, _viewed(matrix)
    row, column = Variable("row", rows).size if block else 0, Variable("column", columns).size
    position = flat_index(_index_in_viewed(matrix, (row * (block or 0), column)), source.shape)
    if source.count == rows * columns and position == column * rows + row:
        return steps.transpose(steps.reshape(source, (columns, rows)), (1, 0))
    return steps.slice_of(matrix, 0, 0, rows, block or 1)


def _in_whole_runs(codes: Step) -> Step:
    """If they are cut from longer ones, those are packed, so that the original need not be kept beside them."""
    (depth, columns), source = codes.shape, _viewed(codes)
    runs = exact_quotient(source.count, columns * RUN)
    term, column = Variable("term", depth).size, Variable("column", columns).size
    position = flat_index(_index_in_viewed(codes, (term, column)), source.shape)
    if runs is not None and position == column * runs * RUN + term:
        return steps.transpose(steps.reshape(source, (columns, runs * RUN)), (1, 0))
    return padded(codes, 0, ceiling(depth, RUN) * RUN)


def _fits_a_nibble(step: Step) -> bool:
    inner = _viewed(step)
    if isinstance(inner, steps.Concatenate):
        return all(map(_fits_a_nibble, inner.operands))
    return any(_nibble_source(inner, is_high) for is_high in (False, True))


def _nibble_source(step: Step, is_high: bool) -> Step | None:
    """The bytes of which it is the low or the high half."""
    operands = _operands_of(step, np.right_shift if is_high else np.bitwise_and) if step.dtype == np.uint8 else ()
    return operands[0] if operands and _small_integer(operands[1]) == (4 if is_high else 15) else None


def _bytes_by_columns(nibbles: Step) -> Step:
    """``[columns, depth / 2]``, padded to whole runs."""
    length = ceiling(nibbles.shape[0], RUN) * (RUN // 2)
    stored = _as_stored(nibbles)
    if stored is not None and exact_quotient(stored.shape[1], RUN // 2) is not None:
        return stored
    by_columns = padded(steps.transpose(nibbles, (1, 0)), 1, 2 * length)
    low, high = (steps.slice_of(by_columns, 1, start, length, 2) for start in (0, 1))
    shifted = steps.Map((high, steps.constant(4, np.uint8)), high.dtype, high.shape, np.left_shift)
    return steps.Map((low, shifted), low.dtype, low.shape, np.bitwise_or)


def _as_stored(nibbles: Step) -> Step | None:
    """The bytes that they come from, if each column is a row of those, with the low halves first."""
    (depth, columns), pairs = nibbles.shape, _viewed(nibbles)
    if not isinstance(pairs, steps.Concatenate) or len(pairs.operands) != 2 or pairs.shape[pairs.axis] != 2:
        return None
    low, high = map(_nibble_source, pairs.operands, (False, True))
    if low is None or low is not high or (pitch := exact_quotient(low.count, columns)) is None:
        return None
    byte, column = Variable("byte", ceiling(depth, 2)).size, Variable("column", columns).size

    def lies_in_order(half: int) -> bool:
        index = _index_in_viewed(nibbles, (2 * byte + half, column))
        position: Size = flat_index(steps.with_size(index, pairs.axis, 0), low.shape)
        return bool(index[pairs.axis] == half and position == column * pitch + byte)

    return steps.reshape(low, (columns, pitch)) if lies_in_order(0) and lies_in_order(1) else None


def _nibbles_in_panels(by_columns: Step) -> Step:
    """As the bytes ``[panels, depth / 4, 16, 2]``."""
    columns, length = by_columns.shape
    panels = ceiling(columns, PANEL)
    split = steps.reshape(padded(by_columns, 0, panels * PANEL), (panels, PANEL, ceiling(length, 2), 2))
    return steps.transpose(split, (0, 2, 1, 3))
