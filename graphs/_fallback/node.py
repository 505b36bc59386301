"""A standard node with its version and its attributes, and ``onnx.reference``'s result for it."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from ort_lite.graphs._model import runtime

Array = NDArray[Any]

UNUSED = ("consumed_inputs",)  # a hint about memory, before opset 6


class Node:
    def __init__(self, proto: onnx.NodeProto, opsets: Mapping[str, int]) -> None:
        self.domain, self.op_type, self.output_count = proto.domain, proto.op_type, len(proto.output)
        self.schema = runtime.standard_schema(proto.domain, proto.op_type, opsets)
        self._opsets = dict(opsets)
        self.given = {found.name: found for found in proto.attribute if found.name not in UNUSED}
        self._evaluators: dict[tuple[Any, ...], ReferenceEvaluator] = {}

    @property
    def version(self) -> int:
        """The opset in which its operator last changed."""
        return self.schema.since_version

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        """With the defaults of its own version, where ``onnx.reference`` takes those of the newest."""
        defaults = {name: found.default_value for name, found in self.schema.attributes.items()}
        return {name: _value_of(found) for name, found in (defaults | self.given).items() if found.type}

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    @functools.cached_property
    def random(self) -> np.random.RandomState:
        """One stream for all runs, as in the runtime."""
        return np.random.RandomState(int(self["seed"]) % 2**32 if "seed" in self.given else None)

    def as_newer(self, opset: int, op_type: str | None = None, **attributes: Any) -> "Node":
        """A node of that opset with these attributes alone."""
        proto = onnx.helper.make_node(op_type or self.op_type, [], ["y"] * self.output_count, **attributes)
        return Node(proto, {"": opset})

    def on_reference(self, *inputs: Array | None) -> list[Array]:
        dtypes = tuple(None if x is None else x.dtype for x in inputs)
        if dtypes not in self._evaluators:
            self._evaluators[dtypes] = self._evaluator(dtypes)
        feeds = {f"input {position}": x for position, x in enumerate(inputs) if x is not None}
        return [np.asarray(result) for result in self._evaluators[dtypes].run(None, feeds)]

    def _evaluator(self, dtypes: tuple[Any, ...]) -> ReferenceEvaluator:
        graph = onnx.GraphProto()
        node = graph.node.add(domain=self.domain, op_type=self.op_type, attribute=self.given.values())
        for position, dtype in enumerate(dtypes):
            node.input.append("" if dtype is None else f"input {position}")
            if dtype is not None:
                code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
                graph.input.append(onnx.helper.make_tensor_value_info(node.input[-1], code, None))
        for position in range(self.output_count):
            node.output.append(graph.output.add(name=f"output {position}").name)
        return ReferenceEvaluator(graph, opsets=self._opsets)


def _value_of(attribute: onnx.AttributeProto) -> Any:
    if attribute.type == attribute.STRING:
        return attribute.s.decode(errors="replace")
    if attribute.type == attribute.STRINGS:
        return [text.decode(errors="replace") for text in attribute.strings]
    if attribute.type == attribute.TENSOR:
        return onnx.numpy_helper.to_array(attribute.t)
    return onnx.helper.get_attribute_value(attribute)
