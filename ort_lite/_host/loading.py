"""What a session knows while it loads. The runtime makes kernels on the thread that opens the session."""

import pickle
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from ort_lite._custom_ops.operator import AnyOperator, Operator
from ort_lite._host.region_code import RegionCode

Kernels = Literal["auto", "numpy", "compiled", "checked"]
Path = Literal["compiled", "numpy", "repaired", "reference"]

Result = TypeVar("Result")

_MOST_INPUTS_TO_COMPARE = 256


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


@dataclass
class Loading:
    kernels: Kernels
    operators: dict[bytes, AnyOperator]  # by description
    regions: dict[AnyOperator, RegionCode] = field(default_factory=dict)
    nodes: list[BoundNode] = field(default_factory=list)
    interruption: BaseException | None = None  # during inference, whose errors the runtime drops
    disabled_optimizers: set[str] = field(default_factory=set)  # the runtime reads it after inference

    _results: dict[Any, Any] = field(default_factory=dict)

    def once(self, key: tuple[Any, ...], compute: Callable[[], Result]) -> Result:
        """A large model repeats the same few nodes. The key may hold lists, dictionaries and arrays."""
        key = tuple(part if isinstance(part, Operator) else pickle.dumps(part) for part in key)
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]

    def notice_node(self, operator: AnyOperator, input_count: int) -> None:
        """Keep the runtime from merging equal nodes, if that would harm this one.

        It takes any operator of the default domain to be deterministic, so two random draws would become one.
        And to compare nodes it lists a node's inputs once for each output, which takes quadratic memory.
        """
        if not operator.schema.domain or input_count > _MOST_INPUTS_TO_COMPARE:
            self.disabled_optimizers.add("CommonSubexpressionElimination")


current_loading: ContextVar[Loading | None] = ContextVar("loading", default=None)
