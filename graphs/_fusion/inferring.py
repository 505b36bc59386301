"""The types and shapes of one node's outputs, as onnx or the runtime infers them."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper

from ort_lite import TensorSpec
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.values import key_of, spec_from, type_from

Specs = Sequence[TensorSpec | None]


class Inferrer:
    """Remembers its answers: a large model repeats the same few nodes."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self._answers: dict[Any, Specs] = {}

    def outputs(self, node: onnx.NodeProto, inputs: Specs) -> Specs:
        """``node`` names its inputs and outputs by position. None is an output of which nothing is known."""
        key = node.SerializeToString(), key_of(inputs, {})
        if key not in self._answers:
            self._answers[key] = [None] * len(node.output)
            with contextlib.suppress(Exception):  # the answer is only a hint, and the runtime reports a faulty node
                self._answers[key] = self._infer(node, inputs)
        return self._answers[key]

    def _infer(self, node: onnx.NodeProto, inputs: Specs) -> Specs:
        given = {name: spec for name, spec in zip(node.input, inputs, strict=True) if spec}
        types = {name: type_from(spec) for name, spec in given.items()}
        data = {
            name: numpy_helper.from_array(spec.value, name) for name, spec in given.items() if spec.value is not None
        }
        imports = [helper.make_opsetid(domain, self._opsets.get(domain, 1)) for domain in sorted({"", node.domain})]
        schema = runtime.standard_schema(node.domain, node.op_type, self._opsets)
        if schema and schema.has_type_and_shape_inference_function:
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=imports)
            return [spec_from(found.get(name)) for name in node.output]
        graph = helper.make_graph(
            [node],
            "trial",
            [helper.make_value_info(name, types[name]) for name in types if name not in data],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
            list(data.values()),
        )
        session = runtime.open_unoptimized(helper.make_model(graph, opset_imports=imports, ir_version=8))
        declared = {output.name: _spec_of(output) for output in session.get_outputs()}
        return [declared.get(name) for name in node.output]


def _spec_of(output: Any) -> TensorSpec:
    """The runtime shows an unknown rank as it does rank 0."""
    code = onnx.TensorProto.DataType.Value(output.type.removeprefix("tensor(").removesuffix(")").upper())
    return TensorSpec(helper.tensor_dtype_to_np_dtype(code), tuple(output.shape) or None)
