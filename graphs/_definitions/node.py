"""A node with its version and its attributes, and ``onnx.reference``'s result for it."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx.reference import ReferenceEvaluator

from ort_lite.graphs._definitions.calls import Call
from ort_lite.graphs._definitions.upgrades import MEMORY_HINT
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.values import plain


class Node:
    """``schema`` is None for an operator that onnx does not have."""

    def __init__(self, proto: onnx.NodeProto, opsets: Mapping[str, int]) -> None:
        self.proto, self.domain, self.op_type = proto, proto.domain, proto.op_type
        self.opsets, self.output_count = dict(opsets), len(proto.output)
        self.schema = runtime.standard_schema(proto.domain, proto.op_type, opsets)
        self.given = {found.name: found for found in proto.attribute if found.name != MEMORY_HINT}
        self._references: dict[tuple[Any, ...], ReferenceEvaluator] = {}

    @property
    def version(self) -> int:
        """The opset in which its operator last changed."""
        return self.schema.since_version

    @functools.cached_property
    def call(self) -> Call:
        """On values of which nothing is known."""
        inputs = [ir.Value(name=name) if name else None for name in self.proto.input]
        attributes = {found.name: ir.serde.deserialize_attribute(found) for found in self.proto.attribute}
        return Call(self.domain, self.op_type, self.opsets.get(self.domain, 1), inputs, attributes, self.output_count)

    @functools.cached_property
    def attributes(self) -> dict[str, Any]:
        """With the defaults of its own version, where ``onnx.reference`` takes those of the newest."""
        formals = self.schema.attributes if self.schema else {}
        all_of_them = {name: found.default_value for name, found in formals.items()} | self.given
        return {
            name: plain(onnx.helper.get_attribute_value(found)) for name, found in all_of_them.items() if found.type
        }

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    @functools.cached_property
    def random(self) -> np.random.RandomState:
        """One stream for all runs, as in the runtime."""
        return np.random.RandomState(int(self["seed"]) % 2**32 if "seed" in self.given else None)

    def as_another(self, op_type: str, opset: int, **attributes: Any) -> "Node":
        """A standard node with as many outputs, and these attributes alone."""
        return Node(onnx.helper.make_node(op_type, [], ["y"] * self.output_count, **attributes), {"": opset})

    def on_reference(self, *inputs: NDArray[Any] | None) -> list[NDArray[Any]]:
        dtypes = tuple(None if x is None else x.dtype for x in inputs)
        if dtypes not in self._references:
            self._references[dtypes] = self._reference(dtypes)
        feeds = {f"input {position}": x for position, x in enumerate(inputs) if x is not None}
        return [np.asarray(result) for result in self._references[dtypes].run(None, feeds)]

    def _reference(self, dtypes: tuple[Any, ...]) -> ReferenceEvaluator:
        graph = onnx.GraphProto()
        node = graph.node.add(domain=self.domain, op_type=self.op_type, attribute=self.given.values())
        for position, dtype in enumerate(dtypes):
            node.input.append("" if dtype is None else f"input {position}")
            if dtype is not None:
                code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
                graph.input.append(onnx.helper.make_tensor_value_info(node.input[-1], code, None))
        for position in range(self.output_count):
            node.output.append(graph.output.add(name=f"output {position}").name)
        return ReferenceEvaluator(graph, opsets=self.opsets)
