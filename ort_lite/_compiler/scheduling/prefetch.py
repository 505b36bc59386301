"""Software prefetching, so that a tile's memory traffic overlaps its arithmetic.

A softmax makes three passes over a tile. The first would wait for its input, and the last for its output. So the
costliest pass, the one with ``exp``, prefetches the next tile's input and this tile's output.
"""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from ort_lite._compiler.program.expressions import Size, Variable
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.scheduling.loop_body import Rewriter, Value
from ort_lite._compiler.scheduling.nests import Nest


def with_prefetches(
    nests: Sequence[Nest], in_tiles: Collection[Step], next_tile: Mapping[Variable, Size]
) -> list[Nest]:
    """``next_tile`` has each shared loop, and its index one tile on."""

    def own_loops(nest: Nest) -> list[Variable]:
        return [variable for variable in nest.loops if variable not in next_tile]

    def streams(nest: Nest, accesses: Sequence[Value]) -> list[Value]:
        return [x for x in accesses if x.detail not in in_tiles and x.variables == set(nest.loops) and not x.parts]

    passes = [nest for nest in nests if own_loops(nest) and not nest.is_matmul and set(next_tile) <= set(nest.loops)]
    if len(passes) < 2:
        return list(nests)
    busiest = max(reversed(passes), key=lambda nest: nest.cost)
    prefetches: dict[Step, Value] = {}
    touched: set[Step] = set()
    for nest in passes:
        reads, writes = (
            [access for access in streams(nest, accesses) if access.detail not in touched]
            for accesses in (nest.loads, nest.stores)
        )
        touched.update(access.detail for access in reads + writes)
        own, theirs = (sorted(own_loops(found), key=lambda variable: str(variable.extent)) for found in (nest, busiest))
        if nest is not busiest and [variable.extent for variable in own] == [variable.extent for variable in theirs]:
            alike = {variable: counterpart.size for variable, counterpart in zip(own, theirs, strict=True)}
            is_past = passes.index(nest) < passes.index(busiest)
            rewrite = Rewriter({**alike, **(next_tile if is_past else {})})
            prefetches |= {access.detail: rewrite(access) for access in reads + writes}
    return [
        dataclasses.replace(nest, prefetches=tuple(prefetches.values())) if nest is busiest else nest for nest in nests
    ]
