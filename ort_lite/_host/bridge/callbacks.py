"""The functions that the bridge calls, by name."""

import itertools
import pickle
import warnings
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ort_lite._base.dependencies import RUNTIME_VERSION
from ort_lite._base.element_types import code_of, from_code, name_of
from ort_lite._compiler.machine import loader
from ort_lite._custom_ops.operator import AnyOperator, Operator
from ort_lite._custom_ops.output_types import NEEDS_A_SESSION
from ort_lite._custom_ops.shapes import TensorSpec, dtypes_of
from ort_lite._host import failures, stopping
from ort_lite._host.bridge import encoding, leftovers, library
from ort_lite._host.bridge.variants import Variants
from ort_lite._host.host import BoundNode, CustomNode, Kernels, Served
from ort_lite._host.numpy_node import NumpyNode
from ort_lite._host.regions import CompiledRegion

RawInput = tuple[int, tuple[Any, ...] | None, Any] | None
Result = TypeVar("Result")

_MOST_INPUTS_TO_COMPARE = 256

dtype_of = from_code
let_go = leftovers.let_go
raise_if_terminated = stopping.raise_if_terminated
_unknown_dimensions = itertools.count()


@dataclass
class Loading:
    """What a session knows while it loads. The runtime makes kernels on the thread that opens the session."""

    kernels: Kernels
    operators: dict[bytes, Served]  # by description
    typical_sizes: Mapping[str, int] = field(default_factory=dict)  # by the names of open sizes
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

    def notice_node(self, operator: Served, input_count: int) -> None:
        """Keep the runtime from merging equal nodes, if that would harm this one.

        It takes any operator of the default domain to be deterministic, so two random draws would become one.
        And to compare nodes it lists a node's inputs once for each output, which takes quadratic memory.
        """
        if not operator.schema.domain or input_count > _MOST_INPUTS_TO_COMPARE:
            self.disabled_optimizers.add("CommonSubexpressionElimination")


current_loading: ContextVar[Loading | None] = ContextVar("loading", default=None)


def staged_domains() -> list[list[int]]:
    return library.staged


def describe(error: BaseException) -> bytes:
    if (loading := current_loading.get()) and failures.is_interruption(error):
        loading.interruption = error
    return failures.describe(error).encode(errors="backslashreplace")


def _find_operator(description: bytes) -> Served:
    loading = current_loading.get()
    if loading and description in loading.operators:
        return loading.operators[description]
    return library.operator_described_by(description)


def _specs(inputs: list[RawInput]) -> list[TensorSpec | None]:
    return [raw and TensorSpec(from_code(raw[0]), raw[1], raw[2]) for raw in inputs]


class Binding(NamedTuple):
    """A run tries ``kernels`` in turn. The node keeps its binding, and so their code stays loaded.

    If all decline, the runtime runs ``inner_model``, or else ``call`` serves. With ``copies_inputs`` set either way
    that is a numpy body. Without, it takes the inputs' shapes and gives the address of another kernel.
    """

    kernels: tuple[int, ...]
    call: Callable[..., Any] | None = None
    copies_inputs: bool | None = None
    inner_model: bytes = b""


def bind(
    description: bytes,
    name: str,
    inputs: list[RawInput],
    output_count: int,
    given: dict[str, Any],
    kernels: Any,
) -> Binding:
    """The init step: check a node, and choose its code."""
    operator = _find_operator(description)
    if operator.schema.outputs_vary:
        raise NotImplementedError(NEEDS_A_SESSION)
    loading = current_loading.get() or Loading("auto", {})
    if isinstance(operator, CompiledRegion):
        loading.nodes.append(BoundNode(CustomNode(name, *operator.schema.key, "compiled"), operator))
        return Binding(tuple(map(loader.link, operator.kernels)), inner_model=operator.inner_model)
    mode = (kernels or "auto") if loading.kernels == "auto" else loading.kernels  # ``kernels`` is from the options
    schema, specs = operator.schema, _specs(inputs)
    attributes, dtypes = schema.complete_attributes(given), dtypes_of(specs)
    loading.once(("check", operator, inputs, given, output_count), lambda: operator.infer(specs, given, output_count))
    is_compiled = mode != "numpy" and operator.is_compiled(dtypes)
    if not is_compiled and mode == "compiled":
        types = ", ".join("absent" if dtype is None else name_of(dtype) for dtype in dtypes)
        raise NotImplementedError(f"no compiled kernel serves inputs of type ({types}); use kernels='auto'")
    record = CustomNode(name, schema.domain, schema.op_type, "compiled" if is_compiled else "numpy")
    loading.nodes.append(BoundNode(record, operator, dtypes, attributes, output_count, specs, given))
    if not is_compiled:
        return Binding((), NumpyNode(operator, dtypes, attributes, output_count), operator._copy_inputs)
    if kernel := operator._specialize(dtypes, attributes):
        address = loading.once((operator, kernel.pattern), lambda: loader.load(kernel, mode == "checked"))
        return Binding((address,))
    declared = [raw and raw[:2] for raw in inputs]
    node = operator._compiled_node(
        [raw and TensorSpec(from_code(raw[0]), raw[1]) for raw in declared], attributes, output_count
    )
    assert node is not None
    variants = loading.once(
        ("compile", operator, declared, given, output_count),
        lambda: Variants(node, mode == "checked", loading.typical_sizes),
    )
    return Binding(variants.addresses, variants.address_for)


def infer(description: bytes, inputs: list[RawInput], raw_attributes: dict[str, tuple[int, bytes]]) -> list[Any]:
    """For each output that can safely be declared, its type and dimensions; None for the others."""
    operator = _find_operator(description)
    loading = current_loading.get() or Loading("auto", {})
    loading.notice_node(operator, len(inputs))
    if isinstance(operator, CompiledRegion):  # the model declares its shapes
        return []
    # Here an unknown rank looks like rank 0.
    specs = [spec and TensorSpec(spec.dtype, spec.dims or None) for spec in _specs(inputs)]
    given = {name: _decode_attribute(*raw) for name, raw in raw_attributes.items()}
    if operator.schema.outputs_vary:
        return _until_refused(operator, specs, given)
    outputs = loading.once(("infer", operator, inputs, given), lambda: operator.infer(specs, given))
    if RUNTIME_VERSION < (1, 28):
        # The count of outputs is not shown, and declaring one that the node lacks aborts these versions.
        outputs = outputs[:1]
    return [None if spec.dims is None else (code_of(spec.dtype), tuple(map(_dimension, spec.dims))) for spec in outputs]


def _until_refused(operator: AnyOperator, specs: list[TensorSpec | None], given: dict[str, Any]) -> list[Any]:
    """The runtime would give the first output an input's type, and refuse the model before ``bind`` can say why.

    It may still do so, since a type cannot be declared without a shape, which is a guess here. Hence the warning.
    """
    warnings.warn(f"{operator.schema.title}: {NEEDS_A_SESSION}", stacklevel=1)
    rank = max((len(spec.dims or ()) for spec in specs if spec), default=0)
    return [(code_of(operator.infer(specs, given)[0].dtype), tuple(map(_dimension, [None] * rank)))]


def _dimension(size: int | str | None) -> int | bytes:
    # A dimension with no name would be taken as a literal -1.
    if isinstance(size, int):
        return size
    return (size or f"unknown_{next(_unknown_dimensions)}_ort_lite").encode(errors="surrogateescape")


def _decode_attribute(kind: int, raw: bytes) -> Any:
    if kind in (encoding.TEXT, encoding.TEXTS):
        text = raw.decode(errors="surrogateescape")
        return text if kind == encoding.TEXT else text.split("\0")[:-1]
    if kind > encoding.TEXTS:
        raise NotImplementedError("the runtime does not show tensor attributes during inference")
    numbers = np.frombuffer(raw, np.int64 if kind <= encoding.INTS else np.float32).tolist()
    return numbers if kind in (encoding.INTS, encoding.FLOATS) else numbers[0]
