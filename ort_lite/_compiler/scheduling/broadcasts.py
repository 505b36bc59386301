"""Loads along an axis that only a run will show to be broadcast, as a general program has them.

Such an axis has a flag in its stride, which is 0 for a broadcast and else 1. That costs nothing in an outer loop. In
the vector loop it would make a gather of each load, so there the load gets two versions:

    for j < m: b[j * (k > 1)]    ─▶    for j < m: b[j] if k > 1 else b[0]
"""

import dataclasses
import math

from ort_lite._compiler.program.expressions import Size, Symbol, Variable, atoms_of, substituted, terms_of
from ort_lite._compiler.program.sizes import is_within
from ort_lite._compiler.scheduling.loop_body import Load, Rewriter, Value, choice
from ort_lite._compiler.scheduling.loop_transforms import stride_of
from ort_lite._compiler.scheduling.nests import Nest


def _flags_in(stride: Size | None) -> dict[Symbol, int]:
    """Those of a stride that is a number times flags, each with the value that it usually has."""
    if stride is None or len(terms_of(stride)) != 1:
        return {}
    flags = {atom: 1 for atom in atoms_of(stride) if isinstance(atom, Symbol) and _is_flag(atom)}
    return flags if len(flags) == len(atoms_of(stride)) else {}


def _is_flag(symbol: Symbol) -> bool:
    return symbol.definition is not None and is_within(symbol.definition, 2)


def usual_stride(offset: Size, variable: Variable) -> Size | None:
    """Where the axis is not broadcast."""
    stride = stride_of(offset, variable)
    return None if stride is None else substituted(stride, _flags_in(stride))


def with_versioned_loads(nest: Nest, vector: Variable) -> Nest:
    def versioned(value: Value) -> Value:
        if not isinstance(value, Load) or not (flags := _flags_in(stride_of(value.offset, vector))):
            return value
        dense, single = (
            Load(value.dtype, (), (substituted(value.offset, replacements),), value.detail)
            for replacements in (flags, {vector: 0})
        )
        return choice(math.prod(flag.size for flag in flags) - 1, dense, single, False)

    if not any(_flags_in(stride_of(load.offset, vector)) for load in nest.loads):
        return nest
    return dataclasses.replace(nest, values=tuple(map(Rewriter({}, versioned), nest.values)))
