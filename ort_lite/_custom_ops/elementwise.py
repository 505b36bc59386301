"""``elementwise=True``: what such a body may take, and its kernel for an exported library."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_lite._base.schema import Schema
from ort_lite._custom_ops.compiled_body import CompiledBody
from ort_lite._custom_ops.kernel import Kernel


def check_signature(body: Callable[..., Any], schema: Schema) -> None:
    lists = [found.name for found in schema.attributes if found.is_list or found.kind is np.ndarray]
    if unfit := [slot.name for slot in schema.inputs + schema.outputs if slot.variadic] + lists:
        raise TypeError(
            f"{body.__name__}(), '{unfit[0]}': with elementwise=True nothing can be variadic, "
            "and attributes are single values; pass an array as an input, or use compiled=True"
        )
    if "random" in getattr(getattr(body, "__code__", None), "co_names", ()):
        raise TypeError(f"{body.__name__}(): a compiled body would draw its random numbers once; pass them as an input")
    if all(slot.optional for slot in schema.inputs):
        raise TypeError(f"{body.__name__}(): with elementwise=True it needs a required input")


def kernel_for_any_rank(body: CompiledBody) -> Kernel:
    names = tuple(attribute.name for attribute in body.schema.attributes)
    return Kernel(functools.partial(_resize, body), body.schema, names, body.serves)


def _resize(body: CompiledBody, /, *arguments: Any, **attributes: Any) -> None:
    from ort_lite._custom_ops import any_rank  # and with it the tracer, which defining an operator does not need

    any_rank.resize(body, *arguments, **attributes)
