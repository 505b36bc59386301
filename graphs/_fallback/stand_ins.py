"""Standard nodes as operators whose body runs the node in numpy."""

import base64
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ort_lite import Operator
from ort_lite._base.domains import REFERENCE_DOMAIN, NodeSignature, signatures_in
from ort_lite._base.element_types import STRING, DType, from_code
from ort_lite._base.schema import Attribute, Schema, Slot
from ort_lite._base.source import Source, tensors_in
from ort_lite.graphs._definitions.evaluation import Evaluator
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._fallback.coverage import objection_to


def stand_in_for(
    node: onnx.NodeProto, input_dtypes: Sequence[Any], output_dtypes: Sequence[Any], opsets: Mapping[str, int]
) -> tuple[str, ir.Attr]:
    """The domain and the attribute of a node that runs ``node`` on the reference.

    In its own domain it would replace the standard schema. The new one names its types, and the attribute
    holds the node itself, so a model that the runtime saves has all that is needed to open it again.
    """
    inputs, outputs = (
        tuple(map(onnx.helper.np_dtype_to_tensor_dtype, dtypes)) for dtypes in (input_dtypes, output_dtypes)
    )
    domain = NodeSignature(node.domain, node.op_type, inputs, outputs).as_domain(REFERENCE_DOMAIN)
    holder = onnx.ModelProto(opset_import=[onnx.helper.make_opsetid(*pair) for pair in opsets.items()])
    holder.graph.node.add(  # without its own names, so that equal nodes share an evaluator
        domain=node.domain,
        op_type=node.op_type,
        attribute=node.attribute,
        input=[name and f"input {position}" for position, name in enumerate(node.input)],
        output=[name and f"output {position}" for position, name in enumerate(node.output)],
    )
    text = base64.b64encode(holder.SerializeToString()).decode()
    return domain, ir.AttrString("original", text)


def named_in(source: Source) -> list["Reference"]:
    """An operator for each domain from ``stand_in_for`` that a model holds."""
    return [*map(Reference, signatures_in(source, REFERENCE_DOMAIN))]


class Reference:
    """One operator for all of a model's nodes that share an ``op_type`` and types."""

    def __init__(self, signature: NodeSignature) -> None:
        self.original_domain, self._op_type, self._input_codes = signature.domain, signature.op_type, signature.inputs
        self._output_dtypes = [from_code(code) for code in signature.outputs]
        self._runners: dict[str, Callable[..., Any]] = {}
        self._lock = threading.Lock()  # an evaluator keeps state between its calls
        inputs, outputs = (
            tuple(Slot(str(position), (code,)) for position, code in enumerate(codes))
            for codes in (signature.inputs, signature.outputs)
        )
        domain = signature.as_domain(REFERENCE_DOMAIN)
        schema = Schema(domain, self._op_type, inputs, outputs, (Attribute("original", str),), returns_sequence=True)
        self.operator: Operator[..., Any] = Operator(self._body, schema, copy_inputs=True)

    def _body(self, *arrays: Any, original: str) -> list[Any]:
        with self._lock, np.errstate(all="ignore"):
            if original not in self._runners:
                self._runners[original] = self._runner(onnx.ModelProto.FromString(base64.b64decode(original)))
            return self._runners[original](*arrays)

    def _runner(self, holder: onnx.ModelProto) -> Callable[..., list[Any]]:
        if [(node.domain, node.op_type) for node in holder.graph.node] != [(self.original_domain, self._op_type)]:
            raise ValueError(f"its attribute does not hold one {self._op_type} node")
        if any(tensor.data_location == tensor.EXTERNAL for tensor in tensors_in(holder)):
            raise ValueError("its attribute holds a node with external data")
        proto = holder.graph.node[0]
        node = Node(proto, {found.domain: found.version for found in holder.opset_import})
        if reason := objection_to(node, _with_gaps(proto.input, [*map(from_code, self._input_codes)])):
            raise ValueError(reason)  # a saved model may hold any node
        evaluator = Evaluator(node)

        def run(*arrays: Any) -> list[Any]:
            results = evaluator.run(_with_gaps(proto.input, arrays))
            named = [result for result, name in zip(results, proto.output, strict=False) if name]
            return [_as_output(*pair) for pair in zip(named, self._output_dtypes, strict=True)]

        return run


def _as_output(result: Any, dtype: DType) -> Any:
    result = np.asarray(result).astype(dtype, copy=False)
    return np.where(result == 0, "", result) if dtype == STRING else result  # numpy pads strings with the number 0


def _with_gaps(names: Sequence[str], present: Sequence[Any]) -> list[Any]:
    """Puts None for each input that is left out, up to the last that is given."""
    positions = [position for position, name in enumerate(names) if name]
    given = dict(zip(positions, present, strict=True))
    return [given.get(position) for position in range(max(positions, default=-1) + 1)]
