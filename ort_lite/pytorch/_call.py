"""``call``: one of our operators inside a module."""

import base64
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import onnx
import onnx_ir as ir
import torch

from ort_lite import Operator, TensorSpec
from ort_lite._base.errors import describe_exception
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite._custom_ops.shapes import dtypes_of
from ort_lite._host.numpy_node import NumpyNode
from ort_lite.graphs._builder import conventions
from ort_lite.graphs._builder.literals import operator_attribute, other_attribute
from ort_lite.graphs._model.values import plain
from ort_lite.pytorch import _exporter_hooks, _optimizer
from ort_lite.pytorch._tensors import as_array, as_tensor, numpy_dtype, torch_dtype

_called: dict[str, AnyOperator] = {}  # by title, since torch's graph can hold only plain values
_call_numbers = itertools.count()


def call(operator: AnyOperator, /, *tensors: torch.Tensor | None, **attributes: Any) -> Any:
    """Apply an operator made with ``onnx_op`` to tensors. It exports as that operator's node, and has no gradient.

    Returns a tensor, or a tuple if the operator can have several outputs. ``outputs=`` gives their count where
    nothing else does.
    """
    if not isinstance(operator, Operator):
        raise TypeError(f"{operator!r} is not an operator; decorate it with onnx_op")
    schema = operator.schema
    if torch.jit.is_tracing():
        raise NotImplementedError(f"{schema.title} cannot be traced by torch.jit; export it with dynamo=True")
    own = {found.name for found in schema.attributes} | {slot.name for slot in schema.inputs}
    count = None if "outputs" in own else attributes.pop("outputs", None)
    tensors += tuple(attributes.pop(slot.name, None) for slot in schema.inputs[len(tensors) :] if not slot.variadic)
    for position, tensor in enumerate(schema.padded(tensors)):
        if not isinstance(tensor, torch.Tensor | None):
            name = schema.input_slot(position).name
            raise TypeError(f"{schema.title}: input '{name}' is {type(tensor).__name__}, but must be a tensor")
    conventions.check_named(operator, attributes)
    _called[schema.title] = operator
    written = _written(operator, attributes)
    count = len(operator.infer([spec_of(tensor) for tensor in tensors], _read(written), count))
    if not count:
        raise ValueError(f"{schema.title}: the count of its outputs is not known here; pass outputs=N")
    outputs = _WithoutGradient.apply(_Node(schema.title, written, count), *tensors)
    return outputs if schema.returns_sequence else outputs[0]


class _Node(NamedTuple):
    title: str
    attributes: str
    output_count: int


def _written(operator: AnyOperator, attributes: dict[str, Any]) -> str:
    """As a model holds them, so that eager mode has the same float32 numbers."""
    given = {name: _without_torch(value) for name, value in attributes.items() if value is not None}
    operator.schema.complete_attributes(given)
    named = {name: found for found in operator.schema.attributes for name in (found.name, found.stored_as)}
    stored = (
        operator_attribute(named[name], value) if name in named else other_attribute(name, value)
        for name, value in given.items()
    )
    holder = onnx.NodeProto(attribute=map(ir.serde.serialize_attribute, stored))
    return base64.b64encode(holder.SerializeToString()).decode()


def _without_torch(value: Any) -> Any:
    """An attribute is fixed in the model, so a size that becomes one is no longer dynamic."""
    if isinstance(value, torch.Tensor):
        raise TypeError("an attribute cannot be a torch tensor; give a number, a list or a numpy array")
    if isinstance(value, list | tuple):
        return [_without_torch(item) for item in value]
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return int(value) if isinstance(value, torch.SymInt) else float(value)
    return value


@functools.lru_cache(maxsize=256)
def _read(written: str) -> dict[str, Any]:
    holder = onnx.NodeProto.FromString(base64.b64decode(written))
    return {found.name: plain(onnx.helper.get_attribute_value(found)) for found in holder.attribute}


def spec_of(tensor: torch.Tensor | None) -> TensorSpec | None:
    """A dynamic size is named by its formula."""
    if tensor is None:
        return None
    return TensorSpec(numpy_dtype(tensor.dtype), [size if type(size) is int else str(size) for size in tensor.shape])


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(node: _Node, *tensors: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        return tuple(torch.ops.ort_lite.call(list(tensors), *node))

    @staticmethod
    def setup_context(context: Any, inputs: Sequence[Any], outputs: Any) -> None:
        context.title = inputs[0].title

    @staticmethod
    def backward(context: Any, *gradients: Any) -> NoReturn:
        raise NotImplementedError(
            f"{context.title} has no gradient: ort_lite.pytorch.call is for inference; detach() its inputs"
        )

    jvp = backward


def _run_body(operator: AnyOperator, arrays: Sequence[Any], written: str, count: int) -> list[Any]:
    specs = [None if x is None else TensorSpec(x.dtype, x.shape) for x in operator.schema.padded(arrays)]
    attributes = operator.schema.complete_attributes(_read(written))
    if "output_count" in attributes and operator.schema.outputs_vary:
        attributes["output_count"] = count
    node = NumpyNode(operator, dtypes_of(specs), attributes, count)
    node.output_dtypes = [spec.dtype for spec in operator.infer(specs, _read(written), count)]
    return node(*operator.schema.padded(arrays))


def _eager(inputs: Sequence[torch.Tensor | None], title: str, attributes: str, count: int) -> list[torch.Tensor]:
    operator = _called[title]
    arrays = [None if tensor is None else np.array(as_array(tensor), order="C") for tensor in inputs]
    for array in arrays:
        if array is not None:
            array.flags.writeable = operator._copy_inputs  # as in a session
    device = next((tensor.device for tensor in inputs if tensor is not None), None)
    results = _run_body(operator, arrays, attributes, count)
    return [as_tensor(np.array(result, order="C")).to(device) for result in results]


def _fake(inputs: Sequence[torch.Tensor | None], title: str, attributes: str, count: int) -> list[torch.Tensor]:
    """A size that the operator cannot give in advance is read from its output when the model runs."""
    operator, present = _called[title], [tensor for tensor in inputs if tensor is not None]
    outputs = operator.infer([spec_of(tensor) for tensor in inputs], _read(attributes), count)
    shapes = [spec.dims for spec in outputs]
    if None in shapes:
        ranks = _ranks(operator, inputs, attributes, count)
        shapes = [(None,) * rank if dims is None else dims for dims, rank in zip(shapes, ranks, strict=True)]
    named = {str(size): size for tensor in present for size in tensor.shape}

    def size_for(dimension: int | str | None) -> Any:
        if isinstance(dimension, int):
            return dimension
        return named[dimension] if dimension in named else torch.library.get_ctx().new_dynamic_size()

    device = present[0].device if present else None
    return [
        torch.empty([size_for(dimension) for dimension in dims or ()], dtype=torch_dtype(spec.dtype), device=device)
        for spec, dims in zip(outputs, shapes, strict=True)
    ]


def _ranks(operator: AnyOperator, inputs: Sequence[torch.Tensor | None], attributes: str, count: int) -> list[int]:
    """torch needs each output's rank, and gives us no data. So without a shape rule the body runs on zeros."""

    def example(size: Any) -> int:
        hint = size if type(size) is int else size.node.hint
        return 2 if hint is None else int(hint)

    zeros = [x if x is None else np.zeros([*map(example, x.shape)], numpy_dtype(x.dtype)) for x in inputs]
    try:
        with np.errstate(all="ignore"):
            return [result.ndim for result in _run_body(operator, zeros, attributes, count)]
    except Exception as error:  # the body is the user's code
        raise ValueError(
            f"the ranks of the outputs of {operator.schema.title} are not known, so attach a shape rule; "
            f"on zeros its body raised {describe_exception(error)}"
        ) from None


def _as_node(inputs: Sequence[ir.Value | None], title: str, attributes: str, count: int) -> list[ir.Value]:
    operator, recorder = _called[title], _exporter_hooks.Recorder()
    given = dict(_read(attributes))
    if operator.schema.outputs[-1].variadic:
        given.setdefault("outputs", count)
    returned = recorder.call(operator, *inputs, **given)
    outputs = recorder.finish(returned if operator.schema.returns_sequence else [returned])
    is_compiled = operator.is_compiled([None if x is None else recorder.spec(x).dtype for x in inputs])
    if not (is_compiled or operator.schema.takes_any_attribute):  # a numpy body may be random
        _optimizer.keep_apart(recorder._nodes[-1], next(_call_numbers))
    return outputs


_SCHEMA = "(Tensor?[] inputs, str title, str attributes, int count) -> Tensor[]"
torch.library.custom_op("ort_lite::call", _eager, mutates_args=(), schema=_SCHEMA).register_fake(_fake)
_exporter_hooks.always_translate(torch.ops.ort_lite.call.default, _as_node)
