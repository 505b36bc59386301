"""Standard nodes as operators whose body is ``onnx.reference``."""

import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op, op_conv_transpose

from ort_lite import Operator, erf
from ort_lite._base.schema import Attribute, Schema, Slot
from ort_lite.graphs._model import runtime


class Erf(OpRun):
    """onnx's own is only as accurate as float32."""

    def _run(self, x: Any) -> tuple[Any]:
        return (erf(x.astype(np.float64)).astype(x.dtype),)


class ConvTranspose(op_conv_transpose.ConvTranspose):
    """onnx's own mistakes the channels of groups."""

    def _run(self, x: Any, weights: Any, bias: Any = None, *, group: int = 1, **attributes: Any) -> tuple[Any]:  # type: ignore[override]
        one_group: Any = super()._run
        parts = zip(
            np.split(x, group, 1),
            np.split(weights, group),
            [None] * group if bias is None else np.split(bias, group),
            strict=True,
        )
        return (np.concatenate([one_group(*part, group=1, **attributes)[0] for part in parts], 1),)


def implements(node: ir.Node, opsets: Mapping[str, int]) -> bool:
    return _implements(node.domain, node.op_type, opsets.get(node.domain, 1))


@functools.cache
def _implements(domain: str, op_type: str, opset: int) -> bool:
    schema = runtime.standard_schema(domain, op_type, {domain: opset})
    if schema is None or domain or schema.has_function or schema.has_context_dependent_function:
        return schema is not None
    try:
        load_op(domain, op_type, opset)
    except (NotImplementedError, RuntimeError, ValueError):
        return False
    return True


class Reference:
    """One operator for all of a model's nodes that share an ``op_type`` and types."""

    def __init__(
        self, node: ir.Node, domain: str, dtypes: Sequence[Any], input_count: int, opsets: Mapping[str, int]
    ) -> None:
        self.original_domain = node.domain
        self._opsets, self._dtypes, self._input_count = opsets, dtypes, input_count
        self._runners: list[Callable[[], Any]] = []
        self._lock = threading.Lock()  # an evaluator keeps state between its calls
        self._codes = [onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in dtypes]
        slots = tuple(Slot(str(position), (code,)) for position, code in enumerate(self._codes))
        schema = Schema(
            domain,
            node.op_type,
            slots[:input_count],
            slots[input_count:],
            (Attribute("position", int),),
            True,
        )
        self.operator: Operator[..., Any] = Operator(self._body, schema, copy_inputs=True)

    def add(self, node: ir.Node) -> int:
        self._runners.append(functools.cache(functools.partial(self._runner, ir.serde.serialize_node(node))))
        return len(self._runners) - 1

    def _body(self, *arrays: Any, position: int) -> list[Any]:
        with self._lock, np.errstate(all="ignore"):
            results = self._runners[position]()(*arrays)
        outputs = zip(results, self._dtypes[self._input_count :], strict=True)
        return [np.asarray(result).astype(dtype, copy=False) for result, dtype in outputs]

    def _runner(self, node: onnx.NodeProto) -> Callable[..., Any]:
        axis = None
        if node.op_type in ("Softmax", "LogSoftmax", "Hardmax") and self._opsets[""] < 13:
            # These flattened their input to two axes then, which onnx.reference forgets.
            axis = next((found.i for found in node.attribute if found.name == "axis"), 1)
            node.ClearField("attribute")
            node.attribute.append(onnx.helper.make_attribute("axis", 1))
        for position, name in enumerate(node.input):
            node.input[position] = name and f"input {position}"
        names = [name for name in (*node.input, *node.output) if name]
        declared = [
            onnx.helper.make_tensor_value_info(name, code, None) for name, code in zip(names, self._codes, strict=True)
        ]
        graph = onnx.helper.make_graph([node], "fallback", declared[: self._input_count], declared[self._input_count :])
        imports = [onnx.helper.make_opsetid(*pair) for pair in self._opsets.items()]
        evaluator = ReferenceEvaluator(
            onnx.helper.make_model(graph, opset_imports=imports), new_ops=[ConvTranspose, Erf]
        )

        def run(*arrays: Any) -> Any:
            return evaluator.run(None, dict(zip(names, arrays, strict=False)))

        def run_flattened(x: Any) -> Any:
            return [run(x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))[0].reshape(x.shape)]

        return run if axis is None else run_flattened
