"""A tile's first pass would wait for its inputs, and its last for its outputs. So the busiest pass fetches for them."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence

from ort_lite._compiler.program.expressions import Size, Variable
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.scheduling.loop_body import Rewriting, Value
from ort_lite._compiler.scheduling.nests import Nest


def with_fetches(nests: Sequence[Nest], in_tiles: Collection[Step], next_tile: Mapping[Variable, Size]) -> list[Nest]:
    """``next_tile`` has each shared loop, and its index one tile on."""

    def own_loops(nest: Nest) -> list[Variable]:
        return [variable for variable in nest.loops if variable not in next_tile]

    def streams(nest: Nest, accesses: Sequence[Value]) -> list[Value]:
        return [x for x in accesses if x.detail not in in_tiles and x.variables == set(nest.loops) and not x.parts]

    passes = [nest for nest in nests if own_loops(nest) and not nest.is_product and set(next_tile) <= set(nest.loops)]
    if len(passes) < 2:
        return list(nests)
    host = max(reversed(passes), key=lambda nest: nest.cost)
    fetches: dict[Step, Value] = {}
    touched: set[Step] = set()
    for nest in passes:
        reads, writes = (
            [access for access in streams(nest, accesses) if access.detail not in touched]
            for accesses in (nest.loads, nest.places)
        )
        touched.update(access.detail for access in reads + writes)
        own, hosts = (sorted(own_loops(found), key=lambda variable: str(variable.extent)) for found in (nest, host))
        if nest is not host and [variable.extent for variable in own] == [variable.extent for variable in hosts]:
            alike = {variable: twin.size for variable, twin in zip(own, hosts, strict=True)}
            is_past = passes.index(nest) < passes.index(host)
            rewrite = Rewriting({**alike, **(next_tile if is_past else {})})
            fetches |= {access.detail: rewrite(access) for access in reads + writes}
    return [dataclasses.replace(nest, fetches=tuple(fetches.values())) if nest is host else nest for nest in nests]
