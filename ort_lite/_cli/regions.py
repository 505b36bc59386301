"""Shows what fusion did."""

from collections.abc import Sequence
from typing import Protocol

from ort_lite._cli.display import abridged, print_table


class Record(Protocol):
    """A ``CustomNode``, a ``Decision`` or a ``FusedRegion``. That of a region has replaced some nodes."""

    @property
    def name(self) -> str: ...
    @property
    def replaced(self) -> tuple[str, ...]: ...
    @property
    def left_out(self) -> tuple[tuple[str, str], ...]: ...


def print_regions(records: Sequence[Record]) -> None:
    rows = [
        (region.name, len(region.replaced), ", ".join(region.replaced), abridged([name for name, _ in region.left_out]))
        for region in records
        if region.replaced
    ]
    if rows:
        print_table("Regions", ["region", "nodes", "in place of", "neighbours left out"], rows)
    else:
        print("Nothing was fused.\n")


def print_left_out(records: Sequence[Record], declined: Sequence[tuple[str, str]]) -> None:
    """``declined`` are the nodes of would-be regions, each with the reason."""
    reasons = dict(pair for record in records for pair in record.left_out) | dict(declined)
    by_reason: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        by_reason.setdefault(reason, []).append(name)
    if by_reason:
        rows = ((len(names), reason, abridged(names)) for reason, names in by_reason.items())
        print_table("Left out", ["nodes", "because", "names"], rows)
