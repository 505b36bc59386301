"""``replace=``: one of our operators in the place of one of torch's."""

import operator as python_operator
from collections.abc import Callable, Mapping
from typing import Any

import onnx_ir as ir
import torch

from ort_lite import Builder, Operator
from ort_lite._base.element_types import name_of
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite.pytorch._exporter_hooks import Recorder
from ort_lite.pytorch._permitted import Overload, item_type
from ort_lite.pytorch._tensors import as_list, numpy_dtype

Replacement = AnyOperator | Callable[..., Any]


def overloads_of(key: Any) -> list[Overload]:
    """``key`` is an overload, all those of one name, a ``custom_op``, or the Python function of such a name."""
    key = getattr(key, "_opoverload", key)
    if isinstance(key, torch._ops.OpOverload):
        return [key]
    if not isinstance(key, torch._ops.OpOverloadPacket):
        package = str(getattr(key, "__module__", None) or getattr(key, "__objclass__", key).__module__).split(".")[0]
        namespace = {"torch": "aten", "torchvision": "torchvision"}.get(package)
        found = namespace and getattr(getattr(torch.ops, namespace), getattr(key, "__name__", ""), None)
        if not found:
            raise TypeError(f"replace has {key!r}, which is no operator of torch's; name one from torch.ops")
        key = found
    return [getattr(key, name) for name in key.overloads() if not getattr(key, name)._schema.is_mutable]


def replace(node: torch.fx.Node, arguments: Mapping[str, Any], replacement: Replacement) -> tuple[list[ir.Value], str]:
    """Returns the outputs, and the titles of the operators that now give them. Adds nothing if it raises."""
    recorder = Recorder()
    if isinstance(replacement, Operator):
        returned = _call_by_name(recorder, replacement, node, arguments)
    else:
        returned = replacement(recorder, *arguments.values())
    outputs = as_list(returned)
    _check_outputs(recorder, outputs, node)
    # The exporter renames what a translation returns, so that must be new.
    outputs = [value if value.producer() in recorder._nodes else recorder.call("Identity", value) for value in outputs]
    titles = [f"{made.domain}::{made.op_type}" for made in recorder._nodes if made.domain]
    return recorder.finish(outputs), ", ".join(titles or [made.op_type for made in recorder._nodes])


def _call_by_name(graph: Builder, operator: AnyOperator, node: torch.fx.Node, arguments: Mapping[str, Any]) -> Any:
    """torch's tensors are the inputs, in order. Its other arguments are the attributes of the same names."""
    inputs, attributes = [], {}
    named = {name for found in operator.schema.attributes for name in (found.name, found.stored_as)}
    for parameter in node.target._schema.arguments:
        value = arguments[parameter.name]
        if item_type(parameter.real_type) == "Tensor":
            inputs += value if isinstance(value, list) else [value]
        elif any(isinstance(item, ir.Value) for item in (value if isinstance(value, list) else [value])):
            raise TypeError(f"its argument '{parameter.name}' changes from run to run, so it cannot be an attribute")
        elif parameter.name in named:
            attributes[parameter.name] = value
        elif not parameter.has_default_value() or value != parameter.default_value:
            raise TypeError(
                f"its argument '{parameter.name}' is {value!r}, and {operator.schema.title} has no such attribute"
            )
    while inputs and inputs[-1] is None:
        inputs.pop()
    if operator.schema.outputs[-1].variadic:
        attributes.setdefault("outputs", len(fake_outputs(node)))
    return graph.call(operator, *inputs, **{name: value for name, value in attributes.items() if value is not None})


def fake_outputs(node: torch.fx.Node) -> list[Any]:
    return as_list(node.meta["val"])


def _check_outputs(graph: Builder, outputs: list[ir.Value], node: torch.fx.Node) -> None:
    """Those that the module does not use may be missing at the end."""
    expected = fake_outputs(node)
    used = [user.args[1] for user in node.users if user.target is python_operator.getitem and user.users]
    is_several = isinstance(node.meta["val"], list | tuple)
    if not max(used if is_several else [], default=0) < len(outputs) <= len(expected):
        raise ValueError(f"it has {len(expected)} outputs, and the replacement {len(outputs)}")
    for position, (value, fake) in enumerate(zip(outputs, expected, strict=False)):
        spec, dtype = graph.spec(value), numpy_dtype(fake.dtype)
        if spec.dtype != dtype:
            raise TypeError(f"its output {position} is {name_of(dtype)}, and the replacement's {name_of(spec.dtype)}")
        sizes = zip(spec.dims or (), fake.shape, strict=False)
        differs = any(type(ours) is type(theirs) is int and ours != theirs for ours, theirs in sizes)
        if spec.dims is not None and (differs or len(spec.dims) != fake.ndim):
            raise ValueError(
                f"its output {position} has the shape {list(fake.shape)}, and the replacement's {list(spec.dims)}"
            )
