"""Standard nodes as operators whose body is ``onnx.reference``."""

import base64
import contextlib
import functools
import math
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import load_op, op_conv_transpose

from ort_lite import Operator, erf
from ort_lite._base.element_types import ALL_CODES, DType
from ort_lite._base.schema import Attribute, Schema, Slot
from ort_lite._base.source import REFERENCE_DOMAIN, Source, tensors_in
from ort_lite.graphs._model import runtime

DOMAIN = re.compile(re.escape(REFERENCE_DOMAIN) + r"(?P<name>[\w.]+)\[(?P<inputs>[\d,]*)->(?P<outputs>[\d,]+)\]")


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


def why_not(node: ir.Node, dtypes: Sequence[DType | None], opsets: Mapping[str, int]) -> str | None:
    """Why the reference will not serve a node, or None. ``dtypes`` has None for an input that is left out."""
    if not _implements(node.domain, node.op_type, opsets.get(node.domain, 1)):
        return "onnx.reference does not have it either"
    return None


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


def stand_in_for(
    node: onnx.NodeProto, input_dtypes: Sequence[Any], output_dtypes: Sequence[Any], opsets: Mapping[str, int]
) -> tuple[str, ir.Attr]:
    """The domain and the attribute of a node that runs ``node`` on the reference.

    In its own domain it would replace the standard schema. The new one names its types, and the attribute
    holds the node itself, so a model that the runtime saves has all that is needed to open it again.
    """
    inputs, outputs = (
        ",".join(str(onnx.helper.np_dtype_to_tensor_dtype(dtype)) for dtype in dtypes)
        for dtypes in (input_dtypes, output_dtypes)
    )
    name = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    holder = onnx.ModelProto(opset_import=[onnx.helper.make_opsetid(*pair) for pair in opsets.items()])
    holder.graph.node.add(  # without its own names, so that equal nodes share an evaluator
        domain=node.domain,
        op_type=node.op_type,
        attribute=node.attribute,
        input=[name and f"input {position}" for position, name in enumerate(node.input)],
        output=[name and f"output {position}" for position, name in enumerate(node.output)],
    )
    text = base64.b64encode(holder.SerializeToString()).decode()
    return f"{REFERENCE_DOMAIN}{name}[{inputs}->{outputs}]", ir.AttrString("original", text)


def named_in(source: Source) -> list["Reference"]:
    """An operator for each domain from ``stand_in_for`` that a model holds."""
    references = []
    for domain in sorted(source.find_all(DOMAIN)):
        with contextlib.suppress(ValueError):  # text that only looks like such a domain
            references.append(Reference(domain))
    return references


class Reference:
    """One operator for all of a model's nodes that share an ``op_type`` and types."""

    def __init__(self, domain: str) -> None:
        parts: Any = DOMAIN.fullmatch(domain)
        self.original_domain, _, self._op_type = parts["name"].rpartition(".")
        self._input_codes, self._output_codes = _codes(parts["inputs"]), _codes(parts["outputs"])
        self._output_dtypes = [onnx.helper.tensor_dtype_to_np_dtype(code) for code in self._output_codes]
        self._runners: dict[str, Callable[..., Any]] = {}
        self._lock = threading.Lock()  # an evaluator keeps state between its calls
        inputs, outputs = (
            tuple(Slot(str(position), (code,)) for position, code in enumerate(codes))
            for codes in (self._input_codes, self._output_codes)
        )
        schema = Schema(domain, self._op_type, inputs, outputs, (Attribute("original", str),), returns_sequence=True)
        self.operator: Operator[..., Any] = Operator(self._body, schema, copy_inputs=True)

    def _body(self, *arrays: Any, original: str) -> list[Any]:
        with self._lock, np.errstate(all="ignore"):
            if original not in self._runners:
                self._runners[original] = self._runner(onnx.ModelProto.FromString(base64.b64decode(original)))
            results = self._runners[original](*arrays)
        outputs = zip(results, self._output_dtypes, strict=True)
        return [np.asarray(result).astype(dtype, copy=False) for result, dtype in outputs]

    def _runner(self, holder: onnx.ModelProto) -> Callable[..., Any]:
        if [(node.domain, node.op_type) for node in holder.graph.node] != [(self.original_domain, self._op_type)]:
            raise ValueError(f"its attribute does not hold one {self._op_type} node")
        if any(tensor.data_location == tensor.EXTERNAL for tensor in tensors_in(holder)):
            raise ValueError("its attribute holds a node with external data")
        node, axis = holder.graph.node[0], None
        opsets = {found.domain: found.version for found in holder.opset_import}
        if node.op_type in ("Softmax", "LogSoftmax", "Hardmax") and opsets[""] < 13:
            # These flattened their input to two axes then, which onnx.reference forgets.
            axis = next((found.i for found in node.attribute if found.name == "axis"), 1)
            node.ClearField("attribute")
            node.attribute.append(onnx.helper.make_attribute("axis", 1))
        inputs, outputs = _declared(node.input, self._input_codes), _declared(node.output, self._output_codes)
        graph = onnx.helper.make_graph([node], "fallback", inputs, outputs)
        model = onnx.helper.make_model(graph, opset_imports=holder.opset_import)
        evaluator, names = ReferenceEvaluator(model, new_ops=[ConvTranspose, Erf]), [found.name for found in inputs]

        def run(*arrays: Any) -> Any:
            return evaluator.run(None, dict(zip(names, arrays, strict=True)))

        def run_flattened(x: Any) -> Any:
            return [run(x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))[0].reshape(x.shape)]

        return run if axis is None else run_flattened


def _codes(listed: str) -> list[int]:
    codes = [int(code) for code in listed.split(",")] if listed else []
    if not set(codes) <= set(ALL_CODES):
        raise ValueError(f"{listed} is not a list of types")
    return codes


def _declared(names: Iterable[str], codes: Sequence[int]) -> list[onnx.ValueInfoProto]:
    present = zip(filter(None, names), codes, strict=True)
    return [onnx.helper.make_tensor_value_info(name, code, None) for name, code in present]
