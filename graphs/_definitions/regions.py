"""Makes an operator of a function of nodes. The function is data from outside, so nothing in it is trusted."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from numpy.typing import DTypeLike

from ort_lite._base.element_types import DType, code_of, held_as, is_bfloat16, name_of
from ort_lite._base.opsets import canonical_domain
from ort_lite._base.schema import Schema, Slot
from ort_lite._compiler.program import steps
from ort_lite._compiler.tracing.array import Array, is_number_type, new
from ort_lite._custom_ops.compiled_body import CompiledBody
from ort_lite._custom_ops.operator import AnyOperator, Operator
from ort_lite.graphs._definitions.arrays import is_tracing, require_all, require_shape, tensor
from ort_lite.graphs._definitions.limits import MOST_FACTORS, check_function, check_step
from ort_lite.graphs._definitions.operators.reductions import softmax_for_a_product
from ort_lite.graphs._definitions.region_nodes import DefinedNode, NotCompilable, UsersNode, read_node, size_inputs
from ort_lite.graphs._definitions.sizes import is_assumed
from ort_lite.graphs._definitions.table import Tensor

_PRODUCT = re.compile(rf"([0-9]{{1,9}}|n[0-9]+)(\*n[0-9]+){{1,{MOST_FACTORS - 1}}}")
_QUIET = 0x40  # the bit that keeps a NaN one, whatever is cut from it


def region_operator(
    function: onnx.FunctionProto,
    input_dtypes: Sequence[DTypeLike],
    output_dtypes: Sequence[DTypeLike],
    domain: str,
    name: str,
    values: Mapping[str, Tensor] | None = None,
    checks_values: bool = True,
    dims: Sequence[Sequence[int | str | None]] = (),
) -> AnyOperator:
    """An operator that computes the function, compiled or with numpy. It is not registered, and returns a tuple.

    The function may have ``MOST_NODES`` nodes, which may take ``MOST_CONSTANT_BYTES`` with their constants.
    Its nodes see a bfloat16 input as float32, and a bfloat16 output is rounded from the float32 that they give.
    The inputs in ``values`` count as those constants. With ``checks_values``, a run that brings others fails.
    ``dims`` has the inputs' usual sizes. A name such as ``6*n0*n1`` says that one is a product of others.
    Raises ValueError if it cannot be a region. What depends on types and shapes is found when it is traced.
    """
    inputs, outputs = (tuple(np.dtype(dtype) for dtype in given) for given in (input_dtypes, output_dtypes))

    def schema(inputs: Sequence[DType], outputs: Sequence[DType]) -> Schema:
        slots = _slots("input", len(function.input), inputs), _slots("output", len(function.output), outputs)
        return Schema(domain, name, *slots, (), returns_sequence=True)

    declared, held = schema(inputs, outputs), schema([*map(held_as, inputs)], [*map(held_as, outputs)])
    constants = values or {}
    calls = _read_calls(function, constants)
    body = _Region(
        tuple(function.input), calls, tuple(function.output), inputs, outputs, constants, checks_values, dims
    )
    operator = Operator(body, declared)
    operator._compiled = _CompiledRegion(body, held, copy_inputs=False, is_elementwise=False)
    return operator


class _CompiledRegion(CompiledBody):
    def serves(self, dtypes: Sequence[DType | None]) -> bool:
        return super().serves([None if dtype is None else held_as(dtype) for dtype in dtypes])


def _slots(role: str, count: int, dtypes: Sequence[DType]) -> tuple[Slot, ...]:
    if not count or count != len(dtypes):
        raise ValueError(f"the region has {count} {role}s, and its node {len(dtypes)}; both need the same, and not 0")
    if others := [dtype for dtype in dtypes if not is_number_type(held_as(dtype))]:
        raise ValueError(f"an {role} of a region cannot be {name_of(others[0])}")
    return tuple(Slot(f"{role}{position}", (code_of(dtype),)) for position, dtype in enumerate(dtypes))


@dataclass(frozen=True)
class _Call:
    title: str
    node: DefinedNode | UsersNode
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def _read_calls(function: onnx.FunctionProto, constants: Iterable[str]) -> tuple[_Call, ...]:
    check_function(function)
    opsets = {entry.domain: entry.version for entry in function.opset_import}
    holds_data = dict.fromkeys(function.input, True)
    if len(holds_data) != len(function.input) or "" in holds_data:
        raise ValueError("each input of a region needs a name of its own")
    holds_data.update(dict.fromkeys(constants, False))
    calls = []
    for node in function.node:
        title = f"the {node.op_type} node that gives {next(iter(node.output), '')!r}"
        try:
            read = _as_used(read_node(node, opsets), node, function)
            calls.append(_Call(title, read, tuple(node.input), tuple(node.output)))
            _follow_names(node, holds_data)
        except NotCompilable as reason:
            raise ValueError(f"{title} cannot be in a region: {reason}") from None
    if missing := [name for name in function.output if name not in holds_data]:
        raise ValueError(f"nothing in the region gives its output {missing[0]!r}")
    return tuple(calls)


def _as_used(
    read: DefinedNode | UsersNode, node: onnx.NodeProto, function: onnx.FunctionProto
) -> DefinedNode | UsersNode:
    """Attention's weights go only into a product, where those next to 0 count for nothing."""
    if node.op_type != "Softmax" or not isinstance(read, DefinedNode) or set(node.output) & set(function.output):
        return read
    readers = {other.op_type for other in function.node if set(node.output) & set(other.input)}
    if not readers <= {"MatMul", "FusedMatMul", "Einsum"}:
        return read
    return DefinedNode(read.node, replace(read.definition, function=softmax_for_a_product))


def nodes_on_data(graph: onnx.GraphProto, constants: Iterable[str]) -> list[onnx.NodeProto]:
    """Those nodes of a region that depend on more than its constants and the shapes of its inputs."""
    holds_data = {given.name: True for given in graph.input} | dict.fromkeys(constants, False)
    for node in graph.node:
        _follow_names(node, holds_data)
    return [node for node in graph.node if any(map(holds_data.get, node.output))]


def _follow_names(node: onnx.NodeProto, holds_data: dict[str, bool]) -> None:
    """Add the node's outputs, with whether each depends on more than the shapes of the region's inputs."""
    if missing := [name for name in node.input if name and name not in holds_data]:
        raise NotCompilable(f"no earlier node gives its input {missing[0]!r}")
    if from_data := [node.input[at] for at in size_inputs(node) if holds_data[node.input[at]]]:
        raise NotCompilable(f"its input {from_data[0]!r} must be computed from constants and shapes alone")
    reads_shape = node.op_type in ("Shape", "Size") and not canonical_domain(node.domain)
    for name in filter(None, node.output):
        if name in holds_data:
            raise NotCompilable(f"the name {name!r} is already taken")
        holds_data[name] = not reads_shape and any(holds_data[source] for source in node.input if source)


@dataclass(frozen=True, eq=False)
class _Region:
    """It is no function, so the tracer calls it as it is and makes no copies of the definitions."""

    inputs: tuple[str, ...]
    calls: tuple[_Call, ...]
    outputs: tuple[str, ...]
    input_dtypes: tuple[DType, ...]
    output_dtypes: tuple[DType, ...]
    constants: Mapping[str, Tensor]
    checks_constants: bool
    dims: Sequence[Sequence[int | str | None]]

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        _assume_products(inputs, self.dims)
        given = zip(self.inputs, inputs, self.input_dtypes, strict=True)
        values = {name: _from_bfloat16(x) if is_bfloat16(dtype) else x for name, x, dtype in given}
        for name, constant in self.constants.items():
            if self.checks_constants:
                _require_constant(values[name], constant)
            values[name] = tensor(constant)
        folded: set[steps.Step] = set()
        with np.errstate(all="ignore"):
            for call in self.calls:
                results = _run(call, [values[name] if name else None for name in call.inputs])
                for name, result in zip(call.outputs, results, strict=False):
                    if name:
                        values[name] = _settled(result, folded) if isinstance(result, Array) else np.asarray(result)
        wanted = zip(self.outputs, self.output_dtypes, strict=True)
        return tuple(
            _to_bfloat16(values[name], dtype) if is_bfloat16(dtype) else values[name] for name, dtype in wanted
        )


def _assume_products(inputs: Sequence[Tensor], dims: Sequence[Sequence[int | str | None]]) -> None:
    pairs = (pair for x, names in zip(inputs, dims, strict=False) for pair in zip(names, x.shape, strict=False))
    sizes = {name: size for name, size in pairs if isinstance(name, str)}
    for product in filter(_PRODUCT.fullmatch, sizes):
        factors = [int(name) if name.isdigit() else sizes.get(name) for name in product.split("*")]
        if all(factor is not None for factor in factors):
            is_assumed(sizes[product] == math.prod(factors))  # type: ignore[arg-type]


def _require_constant(x: Tensor, constant: Tensor) -> None:
    require_shape(x, constant.shape, "an initializer that the kernel holds")
    is_same = np.where(tensor(constant != constant), x != x, x == tensor(constant))
    require_all(is_same, "an initializer differs from the value that the kernel holds; fuse the model with that one")


def _run(call: _Call, inputs: list[Tensor]) -> list[Tensor]:
    try:
        call.node.check([None if x is None else x.dtype for x in inputs])
    except NotCompilable as reason:
        raise TypeError(f"{call.title} cannot be in a region: {reason}") from None
    try:
        results = call.node.run(inputs)
    except OverflowError:  # numpy holds sizes in 64 bits
        raise ValueError(f"the result of {call.title} is too large") from None
    if any(call.outputs[len(results) :]):
        raise ValueError(f"{call.title} has {len(call.outputs)} outputs, but its operator gives {len(results)}")
    return results


def _settled(x: Array, folded: set[steps.Step]) -> Array:
    """Without its chain of views, which every later use would walk."""
    check_step(x.step, folded)
    return new(x.step, is_in_order=True)


def _from_bfloat16(x: Tensor) -> Tensor:
    """bfloat16 is the upper half of a float32. A compiled program holds its bits as uint16."""
    return (x.view(np.uint16).astype(np.uint32) << 16).view(np.float32) if is_tracing() else x.astype(np.float32)


def _to_bfloat16(x: Tensor, dtype: DType) -> Tensor:
    """From float32 to the nearest bfloat16, and from a tie to the even one."""
    if x.dtype != np.float32:
        raise TypeError(f"a bfloat16 output must be computed in float32, but is {x.dtype}")
    if not is_tracing():
        return x.astype(dtype)
    bits = x.view(np.uint32)
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return np.where(np.isnan(x), (bits >> 16) | _QUIET, nearest).astype(np.uint16)
