"""What ``inspect`` says of a value and of a node, as plain data."""

from dataclasses import dataclass

WRITE_IT = "import its definition (--ops), or write it with onnx_op, starting from --stubs"


@dataclass(frozen=True)
class ValueReport:
    name: str
    type: str | None
    shape: list[int | str | None] | None


@dataclass(frozen=True)
class NodeReport:
    """``path`` is how ort-lite serves it, if it can. ``reason`` is why the runtime alone cannot, or is None.

    A type is None where it is not known, and "" for an absent input. A problem that is no node's, such as a stale
    declaration, has no ``op_type``.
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

    @property
    def has_stub(self) -> bool:
        """Whether it needs a definition, which ``onnx_op`` can give."""
        return self.remedy.startswith(WRITE_IT)


@dataclass(frozen=True)
class FusedRegion:
    """The names of the nodes that it replaced, and its neighbours, each with why it was left out."""

    name: str
    replaced: tuple[str, ...]
    left_out: tuple[tuple[str, str], ...]
