"""``elementwise=True`` in an exported library: one kernel for every rank, which reads attributes from the node.

The body is traced as any other, on inputs of rank 0, and its program then runs on vectors.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ort_lite._base.schema import Attribute, Schema
from ort_lite._compiler.codegen.elementwise_kernel import emit_everywhere
from ort_lite._compiler.kernels.arguments import Text
from ort_lite._compiler.program import steps
from ort_lite._compiler.tracing import bodies
from ort_lite._compiler.tracing.assumptions import refuse
from ort_lite._compiler.tracing.numbers import Number
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.vector import Vector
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
    inputs, outputs = arguments[: len(body.schema.inputs)], arguments[len(body.schema.inputs) :]

    def compute(settled: Mapping[str, Any]) -> None:
        bound = list(inputs)

        def as_number(scalar: Vector) -> Number:
            bound.append(scalar)
            return Number(steps.Input((), scalar.dtype, (), len(bound) - 1))

        def stand_in(value: Any) -> Any:
            if isinstance(value, Text):
                return _TextAttribute(value, as_number)
            return as_number(value) if isinstance(value, Vector) else value

        def run(arrays: list[Any]) -> list[steps.Step]:
            return body.results(arrays, {name: stand_in(value) for name, value in settled.items()}, len(outputs))

        operands = (
            None if x is None else bodies.Operand(slot.name, x.dtype, ())
            for slot, x in zip(body.schema.inputs, inputs, strict=True)
        )
        (program,) = bodies.programs(bodies.Body(run, tuple(operands), body.copy_inputs, True), "general")
        emit_everywhere(program, bound, outputs)

    switches = [
        found
        for found in body.schema.attributes
        if (found.choices or found.kind is bool) and attributes[found.name] is not None
    ]
    _for_each_choice(switches, attributes, compute)


class _TextAttribute:
    """It can only be compared with a constant."""

    def __init__(self, text: Text, as_number: Callable[[Vector], Number]) -> None:
        self._equals: Callable[[Any], Any] = functools.cache(lambda other: as_number(text == other))

    def __eq__(self, other: object) -> Any:
        return self._equals(other)

    def __ne__(self, other: object) -> Any:
        return self._equals(other) == 0

    def _refuse(self, *unused: Any) -> NoReturn:
        refuse("this use of a str attribute", "a library reads it from each node, so annotate it with Literal[...]")

    __bool__ = __hash__ = __getattr__ = __str__ = _refuse


def _for_each_choice(switches: list[Attribute], attributes: dict[str, Any], compute: Callable[[Any], None]) -> None:
    """Compile the body once for each value of a bool or a Literal, so that a plain ``if`` can test it."""
    if not switches:
        compute(attributes)
        return
    name = switches[0].name

    def choose(choices: Sequence[Any]) -> None:
        chosen = functools.partial(_for_each_choice, switches[1:], attributes | {name: choices[0]}, compute)
        if len(choices) == 1:
            chosen()
        else:
            trace.branch(attributes[name] == choices[0], chosen, lambda: choose(choices[1:]))

    choose(switches[0].choices or (False, True))
