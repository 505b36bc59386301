"""What a session needs of the library that runs its operators, and what that reports of their nodes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import onnxruntime

from ort_lite._base.source import Source
from ort_lite._base.typical_sizes import TypicalSizes
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite._custom_ops.shapes import TensorSpec
from ort_lite._host.lifecycle import Gate
from ort_lite._host.regions import CompiledRegion, Fusion

Kernels = Literal["auto", "numpy", "compiled", "checked"]
Path = Literal["compiled", "numpy", "repaired", "reference"]
Served = AnyOperator | CompiledRegion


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
    operator: Any  # or a CompiledRegion, which needs none of the rest
    dtypes: Sequence[Any] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    output_count: int = 0
    specs: Sequence[TensorSpec | None] = ()  # the inputs and the attributes, as the runtime shows them
    given: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class HostedModel:
    """A model, and the operators that a host is to serve in it."""

    source: Source
    operators: tuple[AnyOperator, ...]  # the registry's, and those that were added for this session alone
    fusion: Fusion = field(default_factory=Fusion)
    aliases: Mapping[str, str] = field(default_factory=dict)  # for a domain, the one to register it under
    libraries: tuple[str, ...] = ()  # the paths of other libraries of operators
    dims: TypicalSizes = field(default_factory=dict)

    @property
    def served(self) -> tuple[Served, ...]:
        return *self.operators, *self.fusion.regions

    @property
    def registered_names(self) -> set[tuple[str, str]]:
        """The domain and the ``op_type`` of each operator, as the runtime is given them."""
        schemas = (operator.schema for operator in self.served)
        return {(self.aliases.get(schema.domain, schema.domain), schema.op_type) for schema in schemas}


class Host(Protocol):
    """Each session has one of its own."""

    gate: Gate
    check_feeds: Callable[[Any], None] | None  # None spares each run a call

    def __init__(self, kernels: Kernels, disabled_optimizers: set[str]) -> None:
        """It may add to ``disabled_optimizers`` until the runtime has inferred the model's types."""

    def adapt(self, hosted: HostedModel) -> Source:
        """The model in the form that this host needs."""

    def register(self, hosted: HostedModel, options: onnxruntime.SessionOptions, /) -> None:
        """Make the operators known to the runtime."""

    def load(self, open_model: Callable[[], object]) -> list[BoundNode]:
        """Call ``open_model``, and return the nodes that this host then serves."""

    def translate(self, error: Exception) -> None:
        """Raise a body's failure, if the runtime's error only stands for one."""
