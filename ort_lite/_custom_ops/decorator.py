"""``onnx_op``."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, overload

from ort_lite._base.dependencies import CONTRIB_DOMAIN
from ort_lite._base.opsets import canonical_domain
from ort_lite._base.schema import ANY_NAME
from ort_lite._custom_ops import registry
from ort_lite._custom_ops.body_types import with_compiled_types
from ort_lite._custom_ops.compiled_body import CompiledBody
from ort_lite._custom_ops.declarations import from_keywords
from ort_lite._custom_ops.elementwise import check_signature, kernel_for_any_rank
from ort_lite._custom_ops.operator import AnyOperator, Operator
from ort_lite._custom_ops.output_types import PerNodeOperator
from ort_lite._custom_ops.signature import read_schema

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@overload
def onnx_op(name: Callable[Parameters, Result], /) -> Operator[Parameters, Result]: ...
@overload
def onnx_op(
    name: str | None = None,
    /,
    *,
    compiled: bool = False,
    elementwise: bool = False,
    copy_inputs: bool = False,
    attribute_names: Mapping[str, str] | None = None,
    output_types: Callable[..., Any] | None = None,
    op_type: str | None = None,
    inputs: Sequence[int] | None = None,
    outputs: Sequence[int] | None = None,
    attrs: Mapping[str, int] | Sequence[str] | None = None,
) -> Callable[[Callable[Parameters, Result]], Operator[Parameters, Result]]: ...
def onnx_op(
    name: Any = None,
    /,
    *,
    compiled: bool = False,
    elementwise: bool = False,
    copy_inputs: bool = False,
    attribute_names: Mapping[str, str] | None = None,
    output_types: Callable[..., Any] | None = None,
    op_type: str | None = None,
    inputs: Sequence[int] | None = None,
    outputs: Sequence[int] | None = None,
    attrs: Mapping[str, int] | Sequence[str] | None = None,
) -> Any:
    """Make a function of numpy arrays an operator in every session opened from now on.

    Args:
        name: ``"domain::Name"``. ``"::Name"`` is in the default domain, and a bare name in ``ai.onnx.contrib``.
        compiled: Compile the body itself to threaded SIMD code, and take the shapes and the standard form from it.
        elementwise: The same for a body that works on each position alone. Its inputs broadcast, and an exported
            library serves any rank and any attribute values.
        copy_inputs: Give the body private, writable arrays in place of views of the runtime's memory.
        attribute_names: For each parameter whose attribute has a name that Python cannot spell, that name.
        output_types: For outputs whose count or types differ from node to node, a rule that gives them. It takes
            what a shape rule does. The name ``"domain::*"`` then serves a whole domain.
        op_type, inputs, outputs, attrs: As in onnxruntime-extensions, in place of annotations.
    """

    def define(body: Callable[..., Any], scope: Mapping[str, Any]) -> AnyOperator:
        title = (name if isinstance(name, str) else op_type) or body.__name__
        domain, bare_name = _split_title(title)
        has_keywords = any(keyword is not None for keyword in (inputs, outputs, attrs))
        if output_types is not None:
            if compiled or elementwise or has_keywords:
                raise TypeError("output_types is for a numpy body with annotations, and for no compiled one")
            schema = read_schema(body, domain, bare_name, scope, attribute_names or {}, outputs_vary=True)
            operator: AnyOperator = PerNodeOperator(body, schema, output_types, copy_inputs=copy_inputs)
        elif bare_name == ANY_NAME:
            raise ValueError(f"{title!r} serves a whole domain, which needs output_types")
        elif has_keywords or (op_type and not body.__annotations__):
            if compiled or elementwise:
                flag = "elementwise" if elementwise else "compiled"
                raise TypeError(f"{flag}=True needs annotations in place of inputs, outputs and attrs")
            operator = from_keywords(body, domain, bare_name, inputs, outputs, attrs)
        else:
            schema = read_schema(body, domain, bare_name, scope, attribute_names or {})
            operator = Operator(body, schema, copy_inputs=copy_inputs)
            if compiled or elementwise:
                _compile_body(operator, elementwise, has_standard_form=compiled)
        registry.add(operator)
        return operator

    if callable(name):
        return define(name, sys._getframe(1).f_locals)
    return lambda body: define(body, sys._getframe(1).f_locals)


def _compile_body(operator: AnyOperator, is_elementwise: bool, has_standard_form: bool) -> None:
    if is_elementwise:
        check_signature(operator._body, operator.schema)
    operator._body = with_compiled_types(operator._body, operator.schema, is_elementwise)
    operator._compiled = CompiledBody(
        operator._body, operator.schema, operator._copy_inputs, is_elementwise, has_standard_form
    )
    operator._kernel_for_any_rank = kernel_for_any_rank(operator._compiled) if is_elementwise else None


def _split_title(title: str) -> tuple[str, str]:
    domain, separator, op_type = title.rpartition("::")
    domain = canonical_domain(domain) if separator else CONTRIB_DOMAIN
    if not op_type or "\0" in title:
        raise ValueError(f"{title!r} is not an operator's name; write 'my.domain::Name'")
    if domain in ("", "ai.onnx.ml"):
        if op_type == ANY_NAME:
            raise ValueError(f"{title!r} would serve standard operators; use a domain of your own")
        import onnx

        # The runtime would replace the standard schema for the whole session, for every type.
        if onnx.defs.has(op_type, domain):
            raise ValueError(
                f"{op_type} is a standard operator; use a domain of your own, as in 'my.domain::{op_type}'"
            )
    return domain, op_type
