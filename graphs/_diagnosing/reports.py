"""What ``inspect`` says of a value and of a node, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ValueReport:
    name: str
    type: str | None
    shape: list[int | str | None] | None


@dataclass(frozen=True)
class NodeReport:
    """``path`` is how ort-lite serves it, if it can. ``reason`` is why the runtime alone cannot, or is None.

    A type is None where it is not known, and "" for an absent input.
    """

    name: str
    domain: str
    op_type: str
    input_types: list[str | None]
    output_types: list[str | None]
    attributes: dict[str, str]
    path: str | None = None
    reason: str | None = None
    detail: str = ""
    remedy: str = ""


@dataclass(frozen=True)
class FusedRegion:
    """The names of the nodes that it replaced, and its neighbours, each with why it was left out."""

    name: str
    replaced: tuple[str, ...]
    left_out: tuple[tuple[str, str], ...]
