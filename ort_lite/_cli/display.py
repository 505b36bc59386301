"""Text for the terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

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
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
