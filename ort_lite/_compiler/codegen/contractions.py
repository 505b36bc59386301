"""Calls a contraction's algorithm, and emits the epilogue wherever that hands over a tile."""

import functools
import operator
from typing import Any

from ort_lite._compiler.codegen.functions import as_vector
from ort_lite._compiler.codegen.loops import emit_nest
from ort_lite._compiler.codegen.scope import Scope
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.steps import INT64, Step
from ort_lite._compiler.routines.contractions.layer import Epilogue
from ort_lite._compiler.routines.control import when
from ort_lite._compiler.scheduling.epilogues import TILE, ContractionGroup, Tile
from ort_lite._compiler.scheduling.loop_body import Load
from ort_lite._compiler.scheduling.loop_transforms import stride_of
from ort_lite._compiler.vectors import trace


def emit_contraction(group: ContractionGroup, scope: Scope) -> None:
    def number(size: Size) -> Any:
        return size if isinstance(size, int) else scope.size(size)

    step = group.contraction
    tensors = [Tensor.over(scope.tensors[x].pointer, scope.size(x.count), x.dtype) for x in step.operands]
    layer = step.layer.with_numbers(number)
    with when(functools.reduce(operator.and_, (scope.size(size) > 0 for size in step.shape))):
        trace.call(step.function, *tensors, layer, _epilogue(group, scope.inner()), **dict(step.settings))


def _epilogue(group: ContractionGroup, scope: Scope) -> Epilogue:
    (stage,) = group.stages
    values = [value for nest in stage.nests for value in nest.all_values]
    scope.streamed = frozenset()  # a tile's rows are too short to bypass the cache
    arrays, sizes = {x.detail for x in values if isinstance(x, Load)}, [size for x in values for size in x.sizes]
    unpacked, parcel = scope.parcel(arrays, sizes)

    def emit(carried: tuple[Any, ...], tile: Tensor, *part: Any) -> None:
        inside = unpacked(*carried)
        inside.tensors[Tile.of(group.contraction)] = tile
        inside.symbols |= {symbol.text: as_vector(x, INT64) for symbol, x in zip(TILE, part, strict=True)}
        for nest in stage.nests:
            emit_nest(nest, inside.inner())

    return Epilogue(emit, parcel, tuple(scope.tensors[step] for step in _like_the_result(group)))


def _like_the_result(group: ContractionGroup) -> list[Step]:
    found = [
        value.detail
        for nest in group.stages[0].nests
        for value in nest.all_values
        if isinstance(value, Load) and nest.vector and stride_of(value.offset, nest.vector) == 1
    ]
    return [step for step in dict.fromkeys(found) if step.shape and step.count == group.contraction.count]
