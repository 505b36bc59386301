"""Text for the terminal."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

_NAMES_SHOWN = 3


def printable(text: str) -> str:
    """A model's names may hold escape sequences."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def print_table(title: str, headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(heading, overflow="fold") for heading in headings), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(printable(str(cell)) for cell in row))
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 1000
    console.print(title, style="bold")
    console.print(table)


def abridged(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def shape_text(shape: Sequence[Any] | None) -> str:
    return "unknown shape" if shape is None else f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def duration_text(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def size_text(size: int) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.2f} MB"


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
