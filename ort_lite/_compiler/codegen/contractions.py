"""Calls a contraction's algorithm, and emits the epilogue wherever that hands over a tile."""

import functools
import operator
from typing import Any

from ort_lite._compiler.codegen.cells import checked_count
from ort_lite._compiler.codegen.functions import as_vector
from ort_lite._compiler.codegen.loops import emit_nest
from ort_lite._compiler.codegen.scope import Scope
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.program.steps import INT64, Contraction, Step
from ort_lite._compiler.routines.contractions.chain import Link, chain
from ort_lite._compiler.routines.contractions.layer import Epilogue, Layer
from ort_lite._compiler.routines.control import when
from ort_lite._compiler.scheduling.chains import Chain, read_by, result_of
from ort_lite._compiler.scheduling.epilogues import TILE, ContractionGroup, Tile
from ort_lite._compiler.scheduling.loop_body import Load
from ort_lite._compiler.scheduling.loop_transforms import stride_of
from ort_lite._compiler.scheduling.nests import Nest
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.vector import Vector

_SHORT_EPILOGUE = 10  # instructions, as for a bias, a clip and a residual


def emit_contraction(group: ContractionGroup, scope: Scope) -> None:
    step = group.contraction
    with when(_has_results(step, scope)):
        inside = scope.inner()  # a size that this branch computes does not exist after it
        _call(step, _flat(step.source, inside), _layer(step, inside), _epilogue(group, inside.inner()), inside)


def emit_chain(group: Chain, scope: Scope) -> None:
    unpacked, parcel = scope.parcel(
        {step for member in group.members for step in (*read_by(member), result_of(member))}
    )

    def compute(
        member: ContractionGroup, carried: Any, x: Tensor, part: Layer, first_row: Vector, result: Tensor | None
    ) -> None:
        inside = unpacked(*carried)
        if result is not None:
            inside.tensors[result_of(member)] = result
        whole = _epilogue(member, inside)
        arrays = tuple(array[first_row * part.columns :] for array in whole.arrays)
        _call(member.contraction, x, part, whole._replace(arrays=arrays, origin=first_row), inside)

    *inner, last = (member.contraction for member in group.members)
    for step in inner:
        checked_count(step.shape, scope)
    links = [
        Link(_layer(member.contraction, scope), result_of(member).dtype, functools.partial(compute, member))
        for member in group.members
    ]
    with when(_has_results(last, scope)):
        chain(_flat(inner[0].source, scope.inner()), links, parcel)


def _has_results(step: Contraction, scope: Scope) -> Any:
    return functools.reduce(operator.and_, (scope.size(size) > 0 for size in step.shape))


def _flat(step: Step, scope: Scope) -> Tensor:
    return Tensor.over(scope.tensors[step].pointer, scope.size(step.count), step.dtype)


def _layer(step: Contraction, scope: Scope) -> Layer:
    return step.layer.with_numbers(lambda size: size if isinstance(size, int) else scope.size(size))


def _call(step: Contraction, x: Tensor, layer: Layer, epilogue: Epilogue, scope: Scope) -> None:
    packed = [_flat(operand, scope) for operand in step.operands[1:]]
    trace.call(step.function, x, *packed, layer, epilogue, **dict(step.settings))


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

    def emit_for_vector(carried: tuple[Any, ...], results: Vector, row: Any, column: Any) -> None:
        inside, (nest,) = unpacked(*carried), stage.nests
        part = 0, row, 1, column, results.lanes
        inside.symbols |= {symbol.text: as_vector(x, INT64) for symbol, x in zip(TILE, part, strict=True)}
        down, across = nest.variables
        inside = inside.at(down, inside.size(0)).at(across, inside.size(0), results.lanes)
        for load in nest.loads:
            if isinstance(load.detail, Tile):
                inside.provide(load, results)
        inside.store(nest.stores, map(inside.splat_value, nest.values))

    alike = tuple(scope.tensors[step] for step in _like_the_result(group))
    return Epilogue(emit, parcel, alike, emit_for_vector=emit_for_vector if _is_short(stage.nests) else None)


def _is_short(nests: list[Nest]) -> bool:
    """Whether it is worth repeating for each register of a block."""
    nest, *others = nests
    is_plain = not others and not nest.conditions and len(nest.variables) == 2
    return is_plain and nest.cost <= _SHORT_EPILOGUE and not trace.current().unit.is_fallback


def _like_the_result(group: ContractionGroup) -> list[Step]:
    found = [
        value.detail
        for nest in group.stages[0].nests
        for value in nest.all_values
        if isinstance(value, Load) and nest.vector and stride_of(value.offset, nest.vector) == 1
    ]
    return [step for step in dict.fromkeys(found) if step.shape and step.count == group.contraction.count]
