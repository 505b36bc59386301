"""The routines that sort and select. TopK keeps ties in their order, but has no place for NaN."""

import math
from typing import Any

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.sizes import Shape, minimum
from ort_lite._compiler.routines import argmax, compaction, sorting
from ort_lite._compiler.standard_form import layout
from ort_lite._compiler.standard_form.sizes import SizeNodes
from ort_lite._compiler.standard_form.values import FLOAT64, INT32, INT64, Value, implements, where

_PAST_FLOAT32 = 1e300


@implements(compaction.nonzero)
def _nonzero(routine: steps.Routine, operands: list[Value], sizes: SizeNodes) -> list[Value]:
    found = operands[0].call("NonZero", dtype=INT64)
    return [layout.reshaped(found, (1, routine.results[0].count), routine.results[0].shape, sizes)]


@implements(argmax.first_extremes)
def _first_extremes(routine: steps.Routine, operands: list[Any], sizes: SizeNodes) -> list[Value]:
    x, last = operands[0], len(routine.source.shape) - 1
    name = "ArgMax" if dict(routine.settings)["ufunc"] is np.maximum else "ArgMin"
    first_nan = np.isnan(x).cast(INT32).call("ArgMax", dtype=INT64, axis=last)
    return [where(np.isnan(_taken(x, first_nan)), first_nan, x.call(name, dtype=INT64, axis=last))]


@implements(sorting.sort_rows)
def _sort_rows(routine: steps.Routine, operands: list[Value], sizes: SizeNodes) -> list[Value]:
    (length, start, count), settings = routine.arguments, dict(routine.settings)
    x = -operands[0] if settings["is_negated"] else operands[0]
    order = _order(x, (*routine.source.shape[:-1], length), start + count, sizes)
    if start != 0:
        order = order.call("Slice", sizes.listed([start]), [layout.END], [len(routine.source.shape) - 1])
    return [order if settings["gives_positions"] else _taken(x, order)]


@implements(sorting.lexsort)
def _lexsort(routine: steps.Routine, operands: list[Value], sizes: SizeNodes) -> list[Value]:
    length, count = routine.arguments
    if not isinstance(count, int):
        raise NotImplementedError("standard ONNX cannot sort by an open count of keys, so the model needs the library")
    order = sizes.counting(length)
    for row in range(count):
        order = _taken(order, _order(_taken(operands[0].call("Gather", row, axis=0), order), (length,), length, sizes))
    return [order]


def _taken(x: Value, order: Value) -> Value:
    return x.call("GatherElements", order, axis=-1)


def _order(x: Any, shape: Shape, count: Size, sizes: SizeNodes) -> Value:
    """The positions of the first ``count`` along the last axis."""
    *rows, length = shape

    def smallest(keys: Value, some: Size) -> Value:
        asked = some * minimum(math.prod(rows), 1)  # of no rows, runtime 1.24 can take none without crashing
        found = keys.nodes.output(keys.call("TopK", sizes.listed([asked]), largest=0), 1, INT64)
        return layout.reshaped(found, (*rows, asked), (*rows, some), sizes)

    if x.dtype.kind != "f":
        return smallest((x + 2**63 if x.dtype == np.uint64 else x).cast(INT64), count)
    wide = x.cast(FLOAT64)
    if x.dtype != FLOAT64:
        return smallest(where(np.isnan(x), np.inf, where(wide > _PAST_FLOAT32, _PAST_FLOAT32, wide)), count)
    order = smallest(where(np.isnan(x), np.inf, x), length)
    return _taken(order, smallest(_taken(np.isnan(x).cast(INT32), order), count))
