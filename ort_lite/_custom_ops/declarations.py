"""Operators declared with onnxruntime-extensions' keywords, through its decorator or ours."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ort_lite._base.dependencies import CONTRIB_DOMAIN
from ort_lite._base.element_types import ALL_CODES, STRING, code_of
from ort_lite._base.schema import Attribute, Schema, Slot
from ort_lite._custom_ops.operator import AnyOperator, Operator

HOSTED_DOMAIN = "ort_lite.hosted"

_FLOAT32 = code_of(np.dtype(np.float32))
_ATTRIBUTE_KINDS = {code_of(np.dtype(np.int64)): int, _FLOAT32: float, code_of(STRING): str}


def from_keywords(
    function: Callable[..., Any],
    domain: str,
    op_type: str,
    inputs: Sequence[int] | None,
    outputs: Sequence[int] | None,
    attrs: Mapping[str, int] | Sequence[str] | None,
) -> AnyOperator:
    """As in onnxruntime-extensions, inputs are private and writable, and results are cast."""
    input_slots = _slots("input", [_FLOAT32] if inputs is None else inputs)
    output_slots = _slots("output", [_FLOAT32] if outputs is None else outputs)
    if not output_slots or (_has_variable(output_slots) and not _has_variable(input_slots)):
        raise TypeError(f"outputs of {op_type} must list a type for each output")
    codes = attrs if isinstance(attrs, Mapping) else dict.fromkeys(attrs or (), code_of(STRING))
    attributes = tuple(_attribute(function, name, code) for name, code in codes.items())
    schema = Schema(domain, op_type, input_slots, output_slots, attributes, len(output_slots) > 1)

    @functools.wraps(function)
    def body(*arrays: Any, **given: Any) -> Any:
        returned = function(*arrays, **given)
        results = returned if isinstance(returned, tuple) else (returned,)
        if len(results) != len(output_slots):
            raise ValueError(f"{len(output_slots)} outputs are declared, but the function returned {len(results)}")
        cast = tuple(map(_cast, results, output_slots))
        return cast if schema.returns_sequence else cast[0]

    operator: AnyOperator = Operator(body, schema, copy_inputs=True)
    operator._is_overload = True
    return operator


def _has_variable(slots: Sequence[Slot]) -> bool:
    return any(slot.variable for slot in slots)


def _slots(role: str, codes: Sequence[int]) -> tuple[Slot, ...]:
    if unknown := [code for code in codes if code and code not in ALL_CODES]:
        raise TypeError(f"{role}s has {unknown[0]!r}, which is not the code of a type that ONNX Runtime has")
    # An output of undefined type takes that of the last such input.
    undefined = [position for position, code in enumerate(codes) if not code]
    sharing = undefined if role == "output" else undefined[-1:]
    return tuple(
        Slot(f"{role} {position}", (code,), selects=True)
        if code
        else Slot(f"{role} {position}", ALL_CODES, "T" if position in sharing else None)
        for position, code in enumerate(codes)
    )


def _attribute(function: Callable[..., Any], name: str, code: int) -> Attribute:
    if code not in _ATTRIBUTE_KINDS:
        raise TypeError(f"attribute '{name}' must be dt_int64, dt_float or dt_string; use annotations for others")
    kind = _ATTRIBUTE_KINDS[code]
    parameter = inspect.signature(function).parameters.get(name)
    if parameter and parameter.default is not parameter.empty:
        return Attribute(name, kind, required=False, default=parameter.default)
    return Attribute(name, kind, required=kind is not str, default="" if kind is str else None)


def _cast(result: Any, slot: Slot) -> Any:
    dtype = slot.first_dtype
    is_array = isinstance(result, np.ndarray | np.generic)
    return result.astype(dtype, copy=False) if is_array and not slot.variable and dtype != STRING else result


def are_overloads(first: AnyOperator, second: AnyOperator) -> bool:
    """Whether two operators of one name can stand side by side, told apart by their inputs' types."""
    one, other = first.schema, second.schema
    return (
        first._is_overload
        and second._is_overload
        and (len(one.inputs), len(one.outputs)) == (len(other.inputs), len(other.outputs))
        and one.inputs != other.inputs
        and all(slot.selects for slot in one.inputs + other.inputs)
    )


def extensions_operators() -> list[AnyOperator]:
    """Those declared with onnxruntime-extensions' own decorator, if the program has imported it."""
    opdef = getattr(sys.modules.get("onnxruntime_extensions._ocos"), "Opdef", None)
    # Another thread may be filling a declaration in, so its contents are part of the key.
    adopted = (
        _adopt(declaration, tuple(native.input_types), tuple(native.output_types), tuple(native.attrs.items()))
        for declaration in (list(opdef._odlist.values()) if opdef else ())
        if (native := getattr(declaration, "_nativedef", None)) and not declaration.op_type.startswith(HOSTED_DOMAIN)
    )
    return [operator for operator in adopted if operator]


@functools.cache
def _adopt(declaration: Any, inputs: tuple[int, ...], outputs: tuple[int, ...], attrs: Any) -> AnyOperator | None:
    domain, separator, op_type = declaration.op_type.rpartition("::")
    try:
        domain = domain if separator else CONTRIB_DOMAIN
        return from_keywords(declaration.body, domain, op_type, inputs, outputs, dict(attrs))
    except TypeError:  # it could not run there either, and must not stop other models from loading
        return None
