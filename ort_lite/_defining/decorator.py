"""``onnx_op``."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, overload

from ort_lite._defining import registry
from ort_lite._defining.declarations import CONTRIB_DOMAIN, from_keywords
from ort_lite._defining.elementwise import make_elementwise
from ort_lite._defining.operator import AnyOperator, Operator
from ort_lite._defining.signature import read_schema

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@overload
def onnx_op(name: Callable[Parameters, Result], /) -> Operator[Parameters, Result]: ...
@overload
def onnx_op(
    name: str | None = None,
    /,
    *,
    elementwise: bool = False,
    copy_inputs: bool = False,
    attribute_names: Mapping[str, str] | None = None,
    op_type: str | None = None,
    inputs: Sequence[int] | None = None,
    outputs: Sequence[int] | None = None,
    attrs: Mapping[str, int] | Sequence[str] | None = None,
) -> Callable[[Callable[Parameters, Result]], Operator[Parameters, Result]]: ...
def onnx_op(
    name: Any = None,
    /,
    *,
    elementwise: bool = False,
    copy_inputs: bool = False,
    attribute_names: Mapping[str, str] | None = None,
    op_type: str | None = None,
    inputs: Sequence[int] | None = None,
    outputs: Sequence[int] | None = None,
    attrs: Mapping[str, int] | Sequence[str] | None = None,
) -> Any:
    """Make a function of numpy arrays an operator in every session opened from now on.

    Args:
        name: ``"domain::Name"``. ``"::Name"`` is in the default domain, and a bare name in ``ai.onnx.contrib``.
        elementwise: Compile the body itself to threaded SIMD code, with broadcasting.
        copy_inputs: Give the body private, writable arrays in place of views of the runtime's memory.
        attribute_names: For each parameter whose attribute has a name that Python cannot spell, that name.
        op_type, inputs, outputs, attrs: As in onnxruntime-extensions, in place of annotations.
    """

    def define(body: Callable[..., Any], scope: Mapping[str, Any]) -> AnyOperator:
        title = (name if isinstance(name, str) else op_type) or body.__name__
        domain, bare_name = _split_title(title)
        has_keywords = any(keyword is not None for keyword in (inputs, outputs, attrs))
        if has_keywords or (op_type and not body.__annotations__):
            if elementwise:
                raise TypeError("elementwise=True needs annotations in place of inputs, outputs and attrs")
            operator = from_keywords(body, domain, bare_name, inputs, outputs, attrs)
        else:
            schema = read_schema(body, domain, bare_name, scope, attribute_names or {})
            operator = (make_elementwise if elementwise else Operator)(body, schema, copy_inputs=copy_inputs)
        registry.add(operator)
        return operator

    if callable(name):
        return define(name, sys._getframe(1).f_locals)
    return lambda body: define(body, sys._getframe(1).f_locals)


def _split_title(title: str) -> tuple[str, str]:
    domain, separator, op_type = title.rpartition("::")
    domain = CONTRIB_DOMAIN if not separator else "" if domain == "ai.onnx" else domain
    if not op_type or "\0" in title:
        raise ValueError(f"{title!r} is not an operator's name; write 'my.domain::Name'")
    if domain in ("", "ai.onnx.ml"):
        import onnx

        # The runtime would replace the standard schema for the whole session, for every type.
        if onnx.defs.has(op_type, domain):
            raise ValueError(
                f"{op_type} is a standard operator; use a domain of your own, as in 'my.domain::{op_type}'"
            )
    return domain, op_type
