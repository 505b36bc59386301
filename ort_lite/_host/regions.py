"""Fused regions as a host serves them: machine code, with no graph and no tracer. ``graphs`` makes them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ort_lite._base.errors import InvalidNode
from ort_lite._base.schema import Schema
from ort_lite._compiler.machine.loader import ObjectCode


class DamagedRegion(InvalidNode):
    """A saved model holds a region that nothing can run."""


@dataclass(frozen=True, eq=False)
class CompiledRegion:
    """A run tries the kernels in turn. The runtime runs ``inner_model``, unless that is empty, if they all decline."""

    schema: Schema
    kernels: tuple[ObjectCode, ...]
    inner_model: bytes


class RegionReport(NamedTuple):
    replaced: tuple[str, ...] = ()
    left_out: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Fusion:
    regions: tuple[CompiledRegion, ...] = ()
    reports: Mapping[str, RegionReport] = field(default_factory=dict)  # by the name of the region's node
    declined: tuple[tuple[str, str], ...] = ()  # nodes that could be in a region but are not, each with the reason

    def __add__(self, other: "Fusion") -> "Fusion":
        return Fusion(self.regions + other.regions, {**self.reports, **other.reports}, self.declined + other.declined)
