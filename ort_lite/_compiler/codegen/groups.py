"""Emits a group: its tiles, shared among the session's threads."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ort_lite._base.element_types import DType
from ort_lite._compiler.codegen.functions import as_vector
from ort_lite._compiler.codegen.loops import emit_nest, when
from ort_lite._compiler.codegen.scope import Scope
from ort_lite._compiler.kernels.resources import parallel, scratch
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.sizes import ceiling
from ort_lite._compiler.program.steps import INT64
from ort_lite._compiler.scheduling.loop_body import Load
from ort_lite._compiler.scheduling.tiling import Group
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.failure import fail_unless
from ort_lite._compiler.vectors.vector import Vector, constant

_MOST_ELEMENTS = 2.0**48


def working_memory(shape: Sequence[Size], dtype: DType, scope: Scope) -> Tensor:
    if not isinstance(count := math.prod(shape), int) or count > _MOST_ELEMENTS:  # the product could wrap around
        elements = math.prod(scope.size(size).astype(np.float64) for size in shape)
        fail_unless(elements <= _MOST_ELEMENTS, "MemoryError: an intermediate array has {} elements", elements)
    return scratch(math.prod(map(scope.size, shape)), dtype)


def emit_group(group: Group, scope: Scope) -> None:
    used = {
        value.detail
        for stage in group.stages
        for nest in stage.nests
        for value in (*nest.all_values, *nest.prefetches)
        if isinstance(value, Load)
    }
    tensors = {step: tensor for step, tensor in scope.tensors.items() if step in used}
    items = math.prod(ceiling(axis.extent, axis.tile) for axis in group.axes)
    if items == 1:
        _tiles(group, scope.size(0), scope.size(1), scope.inner())
        return

    @trace.inline
    def run(start: Vector, stop: Vector, *received: Any) -> None:
        own = Scope(dict(zip(tensors, received[0], strict=True)), dict(zip(scope.symbols, received[1], strict=True)))
        own.streamed = scope.streamed
        _tiles(group, as_vector(start, INT64), as_vector(stop, INT64), own)

    parallel(run, scope.size(items), scope.size(group.cost), tuple(tensors.values()), tuple(scope.symbols.values()))


def _tiles(group: Group, start: Vector, stop: Vector, scope: Scope) -> None:
    scope.tensors = dict(scope.tensors)
    for stage in group.stages:
        if stage.step and stage.scratch_shape is not None:
            taken = scope.tensors[stage.reuses] if stage.reuses else None
            scope.tensors[stage.step] = taken or working_memory(stage.scratch_shape, stage.step.dtype, scope)
    counts = [scope.size(ceiling(axis.extent, axis.tile)).astype(np.uint64) for axis in group.axes]
    with trace.loop(start, stop, 1) as item:
        tile, rest = scope.inner(), item.astype(np.uint64)
        has_moved = [constant(True, np.dtype(bool))]  # at [k]: whether the k innermost loops just restarted
        for axis, count in zip(reversed(group.axes), reversed(counts), strict=True):
            rest, position = (rest, rest) if axis is group.axes[0] else np.divmod(rest, count)
            tile.symbols[axis.origin.text] = as_vector(position.astype(INT64), INT64) * scope.size(axis.tile)
            has_moved.append(has_moved[-1] & (position == 0))
        for stage in group.stages:
            with when(has_moved[len(group.axes) - stage.depth] | (item == start)):
                for nest in stage.nests:
                    emit_nest(nest, tile.inner())
