"""A model on its way to the runtime. Each step of opening takes a draft and returns one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ort_lite._base.domains import REGION_DOMAIN
from ort_lite._base.source import Source
from ort_lite._base.typical_sizes import TypicalSizes, checked_dims
from ort_lite._custom_ops import registry
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite._host.host import BoundNode, CustomNode, HostedModel, Path
from ort_lite._session.outline import Outline, dims_in


class ShownAs(NamedTuple):
    """How ``custom_nodes()`` shows the nodes of an operator that a step has put in place of others."""

    domain: str
    path: Path


@dataclass(frozen=True)
class Draft(HostedModel):
    fallback: bool = True
    fuse: bool = False
    has_spare: bool = True  # a second session, for inputs that the first would get wrong
    obstacle: str = ""  # why the session cannot gain from regions
    may_have_regions: bool = True  # False spares a search of the whole file
    is_optimized: bool = False  # already, by the runtime
    needs_layout: bool = False  # it is optimized, but lacks the runtime's layout for convolutions that it still has
    copies_options: bool = False  # so that its regions leave no trace in the caller's
    shown_as: Mapping[AnyOperator, ShownAs] = field(default_factory=dict)
    repaired: tuple[CustomNode, ...] = ()
    parts_of_repairs: frozenset[str] = frozenset()  # the names of nodes that ``repaired`` already accounts for
    warning: str = ""  # for the user, if it opens
    explanation: str = ""  # for the user, if it does not

    @staticmethod
    def of(model: Any, dims: TypicalSizes | None, fallback: bool, fuse: bool) -> "Draft":
        source = Source.of(model)
        typical = checked_dims(dims, _names_of_sizes(source) if dims else None)
        return Draft(source, tuple(registry.operators()), dims=typical, fallback=fallback, fuse=fuse)

    def records_of(self, nodes: Iterable[BoundNode]) -> list[CustomNode]:
        own = (node for node in nodes if node.record.name not in self.parts_of_repairs)
        return [*self.repaired, *map(self._record_of, own)]

    def _record_of(self, node: BoundNode) -> CustomNode:
        if node.record.domain.startswith(REGION_DOMAIN) and (report := self.fusion.reports.get(node.record.name)):
            return replace(node.record, replaced=report.replaced, left_out=report.left_out)
        shown = self.shown_as.get(node.operator)
        if shown is None:
            return node.record
        return CustomNode(node.record.name, shown.domain, node.record.op_type, shown.path)


def _names_of_sizes(source: Source) -> list[str] | None:
    outline = Outline(source)
    names = [size for given in outline.inputs for size in dims_in(given) or () if isinstance(size, str)]
    return names if outline.is_binary else None
