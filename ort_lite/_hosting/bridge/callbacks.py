"""The functions that the bridge calls, by name."""

import itertools
from typing import Any

import numpy as np

from ort_lite._base.element_types import code_of, from_code, name_of
from ort_lite._compiler.machine import loader
from ort_lite._defining import registry
from ort_lite._defining.operator import AnyOperator
from ort_lite._defining.shapes import TensorSpec
from ort_lite._hosting import failures
from ort_lite._hosting.bridge import encoding, leftovers, library
from ort_lite._hosting.loading import BoundNode, CustomNode, Loading, current_loading
from ort_lite._hosting.numpy_node import NumpyNode
from ort_lite._hosting.version import RUNTIME_VERSION

RawInput = tuple[int, tuple[Any, ...] | None, Any] | None

dtype_of = from_code
let_go = leftovers.let_go
_unknown_dimensions = itertools.count()


def staged_domains() -> list[list[int]]:
    return library.staged


def describe(error: BaseException) -> bytes:
    if (loading := current_loading.get()) and failures.is_interruption(error):
        loading.interruption = error
    return failures.describe(error).encode(errors="backslashreplace")


def _find_operator(description: bytes) -> AnyOperator:
    loading = current_loading.get()
    if loading and description in loading.operators:
        return loading.operators[description]
    for operator in registry.operators():
        if library.description_of(operator, operator.schema.domain) == description:
            return operator
    raise TypeError("the operator got another signature after these SessionOptions were used; make new ones")


def _specs(inputs: list[RawInput]) -> list[TensorSpec | None]:
    return [raw and TensorSpec(from_code(raw[0]), raw[1], raw[2]) for raw in inputs]


def bind(
    description: bytes,
    name: str,
    inputs: list[RawInput],
    output_count: int,
    given: dict[str, Any],
    kernels: Any,
) -> int | tuple[NumpyNode, bool]:
    """The init step: check a node, and give its kernel's address or its numpy body."""
    operator = _find_operator(description)
    loading = current_loading.get() or Loading("auto", {})
    mode = (kernels or "auto") if loading.kernels == "auto" else loading.kernels  # ``kernels`` is from the options
    schema, specs = operator.schema, _specs(inputs)
    operator.infer(specs, given, output_count)
    attributes = schema.complete_attributes(given)
    dtypes = [spec.dtype if spec else None for spec in specs]
    specialization = None if mode == "numpy" else operator._specialize(dtypes, attributes)
    if specialization is None and mode == "compiled":
        types = ", ".join("absent" if dtype is None else name_of(dtype) for dtype in dtypes)
        raise NotImplementedError(f"no compiled kernel serves inputs of type ({types}); use kernels='auto'")
    record = CustomNode(name, schema.domain, schema.op_type, "compiled" if specialization else "numpy")
    loading.nodes.append(BoundNode(record, operator, dtypes, attributes, output_count))
    if specialization is None:
        return NumpyNode(operator, dtypes, attributes, output_count), operator._copy_inputs
    if specialization not in loading.addresses:
        loading.addresses[specialization] = loader.load(specialization, checked=mode == "checked")
    return loading.addresses[specialization]


def infer(description: bytes, inputs: list[RawInput], raw_attributes: dict[str, tuple[int, bytes]]) -> list[Any]:
    """For each output that can safely be declared, its type and dimensions; None for the others."""
    operator = _find_operator(description)
    if loading := current_loading.get():
        loading.notice_node(operator, len(inputs))
    # Here an unknown rank looks like rank 0.
    specs = [spec and TensorSpec(spec.dtype, spec.dims or None) for spec in _specs(inputs)]
    outputs = operator.infer(specs, {name: _decode_attribute(*raw) for name, raw in raw_attributes.items()})
    if RUNTIME_VERSION < (1, 28):
        # The count of outputs is not shown, and declaring one that the node lacks aborts these versions.
        outputs = outputs[:1]
    return [None if spec.dims is None else (code_of(spec.dtype), tuple(map(_dimension, spec.dims))) for spec in outputs]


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
