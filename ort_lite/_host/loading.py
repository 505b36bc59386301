"""What a host reports of the nodes that it serves."""

from dataclasses import dataclass
from typing import Any, Literal

from ort_lite._custom_ops.operator import AnyOperator

Kernels = Literal["auto", "numpy", "compiled", "checked"]
Path = Literal["compiled", "numpy", "repaired", "reference"]


@dataclass(frozen=True)
class CustomNode:
    """A node that ort-lite serves. ``name`` is its first output's if it has none.

    For a fused region, ``replaced`` names the nodes that it stands for, and ``left_out`` has each neighbour that
    stays with the runtime, with the reason.
    """

    name: str
    domain: str
    op_type: str
    path: Path
    replaced: tuple[str, ...] = ()
    left_out: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class BoundNode:
    record: CustomNode
    operator: AnyOperator
    dtypes: list[Any]
    attributes: dict[str, Any]
    output_count: int
