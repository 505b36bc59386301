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
        node = onnx.NodeProto(domain=self.domain, op_type=self.op_type, attribute=self.given.values())
        node.input.extend("" if dtype is None else f"input {position}" for position, dtype in enumerate(dtypes))
        node.output.extend(f"output {position}" for position in range(self.output_count))
        inputs = [
            (name, onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(dtype), None))
            for name, dtype in zip(node.input, dtypes, strict=True)
            if name
        ]
        return ReferenceEvaluator(runtime.one_node_model(node, inputs, self.opsets).graph, opsets=self.opsets)
