"""``elementwise=True``: the numpy body is also the compiled kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ort_lite._base.element_types import DType, name_of
from ort_lite._base.schema import Attribute, Schema
from ort_lite._compiler.kernels.mapping import elementwise
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.failure import fail_unless
from ort_lite._compiler.vectors.vector import Vector, computed_as
from ort_lite._defining.kernel import Kernel
from ort_lite._defining.operator import AnyOperator, Operator
from ort_lite._defining.shapes import broadcast_shapes


def make_elementwise(body: Callable[..., Any], schema: Schema, *, copy_inputs: bool) -> AnyOperator:
    _check_signature(body, schema)
    operator: AnyOperator = Operator(_on_arrays(body, schema), schema, copy_inputs=copy_inputs)

    @operator.shape
    def common_shape(*inputs: Any) -> Any:
        shape = broadcast_shapes(*(x.shape for x in inputs if x is not None))
        return [shape] * len(schema.outputs) if schema.returns_sequence else shape

    def has_vectors(dtypes: Sequence[DType | None]) -> bool:
        return all(dtype is None or dtype.isbuiltin == 1 for dtype in (*dtypes, *schema.output_dtypes(dtypes)))

    names = tuple(attribute.name for attribute in schema.attributes)
    operator._kernels.append(Kernel(functools.partial(_resize, body, schema), schema, names, has_vectors))
    return operator


def _check_signature(body: Callable[..., Any], schema: Schema) -> None:
    lists = [found.name for found in schema.attributes if found.is_list or found.kind is np.ndarray]
    if unfit := [slot.name for slot in schema.inputs + schema.outputs if slot.variadic] + lists:
        raise TypeError(
            f"{body.__name__}(), '{unfit[0]}': with elementwise=True nothing can be variadic, "
            "and attributes are single values; pass an array as an input"
        )
    if "random" in getattr(getattr(body, "__code__", None), "co_names", ()):
        raise TypeError(f"{body.__name__}(): a compiled body would draw its random numbers once; pass them as an input")
    if all(slot.optional for slot in schema.inputs):
        raise TypeError(f"{body.__name__}(): with elementwise=True it needs a required input")


def _on_arrays(body: Callable[..., Any], schema: Schema) -> Callable[..., Any]:
    """The body as the compiled kernel runs it: float16 in float32, and every result of the common shape."""

    @functools.wraps(body)
    def on_arrays(*inputs: Any, **attributes: Any) -> Any:
        inputs += tuple(attributes.pop(slot.name, None) for slot in schema.inputs[len(inputs) :])
        arrays = [x for x in inputs if isinstance(x, np.ndarray)]
        if len(arrays) < sum(x is not None for x in inputs):  # numbers, or vectors when another body calls this one
            return body(*inputs, **attributes)
        halves = [x is not None and x.dtype == np.float16 for x in inputs]
        returned = body(
            *[x.astype(np.float32) if half else x for x, half in zip(inputs, halves, strict=True)],
            **attributes,
        )
        half_variables = {slot.variable for slot, half in zip(schema.inputs, halves, strict=False) if half}
        shape = np.broadcast(*arrays).shape

        def finished(result: Any, position: int) -> Any:
            if not isinstance(result, np.ndarray | np.generic):
                return result
            slot = schema.outputs[min(position, len(schema.outputs) - 1)]
            if result.dtype == np.float32 and (
                slot.variable in half_variables if slot.variable else slot.first_dtype == np.float16
            ):
                result = result.astype(np.float16)
            return result if result.shape == shape else np.broadcast_to(result, shape)

        if isinstance(returned, tuple | list):
            return tuple(finished(result, position) for position, result in enumerate(returned))
        return finished(returned, 0)

    return on_arrays


def _resize(body: Callable[..., Any], schema: Schema, /, *arguments: Any, **attributes: Any) -> None:
    inputs, outputs = arguments[: len(schema.inputs)], arguments[len(schema.inputs) :]
    shape = broadcast_shapes(*(x.shape for x in inputs if x is not None))
    tensors = tuple(output.allocate(shape) for output in outputs)

    def compute(settled: dict[str, Any]) -> None:
        @trace.inline
        def on_vectors(*operands: Any) -> tuple[Any, ...]:
            trace.current().check_narrowing = fail_unless
            returned = body(*operands[: len(inputs)], **dict(zip(settled, operands[len(inputs) :], strict=True)))
            trace.current().check_narrowing = None
            results = tuple(returned) if isinstance(returned, tuple | list) else (returned,)
            _check_results(results, tensors)
            return results

        elementwise(on_vectors, tensors, *inputs, *settled.values())

    switches = [
        found
        for found in schema.attributes
        if (found.choices or found.kind is bool) and attributes[found.name] is not None
    ]
    _for_each_choice(switches, attributes, compute)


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


def _check_results(results: tuple[Any, ...], tensors: tuple[Any, ...]) -> None:
    if len(results) != len(tensors):
        raise ValueError(f"the node has {len(tensors)} outputs, but the body returned {len(results)}")
    for position, (result, tensor) in enumerate(zip(results, tensors, strict=True)):
        found = name_of(result.dtype) if isinstance(result, Vector | np.generic) else type(result).__name__
        if found != computed_as(tensor.dtype).name:
            raise TypeError(
                f"output {position} is {found}, but is declared {tensor.dtype}; convert it with .astype(), or "
                "change the annotation. A numpy scalar such as np.sqrt(2) widens float32, and 2 ** 0.5 does not"
            )
