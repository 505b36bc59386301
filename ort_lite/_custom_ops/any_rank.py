"""``elementwise=True`` in an exported library: one kernel for every rank, which reads attributes from the node.

The body is traced as any other, on inputs of rank 0, and its program then runs on vectors.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from ort_lite._base.schema import Attribute
from ort_lite._compiler.codegen.elementwise_kernel import emit_everywhere
from ort_lite._compiler.kernels.arguments import Text
from ort_lite._compiler.program import steps
from ort_lite._compiler.tracing import bodies
from ort_lite._compiler.tracing.assumptions import refuse
from ort_lite._compiler.tracing.numbers import Number
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.vector import Vector
from ort_lite._custom_ops.compiled_body import CompiledBody


def resize(body: CompiledBody, /, *arguments: Any, **attributes: Any) -> None:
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
