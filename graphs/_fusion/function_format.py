"""How a region is stored: as a function of standard nodes, whose doc string has its signature.

A fused file has it among its functions. The runtime drops those from a model that it saves, so there, and after a
repair, the region's node holds the function in an attribute.
"""

import json
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from ort_lite import TensorSpec
from ort_lite._base.element_types import code_of, from_code
from ort_lite._base.source import Source, decoded_region, encoded_region
from ort_lite._host.regions import RegionReport
from ort_lite.graphs._fusion.region_code import Signature
from ort_lite.graphs._model.values import FOR_FUNCTION

BODY_ATTRIBUTE = f"{FOR_FUNCTION}body"
UNKNOWN_RANK = (None,)  # in a stored signature, where it may also be one open size


def stored(function: onnx.FunctionProto, signature: Signature) -> onnx.FunctionProto:
    inputs, output_dtypes = signature.inputs, signature.output_dtypes
    written: dict[str, object] = {
        "inputs": [[code_of(spec.dtype), spec.dims] for spec in inputs],
        "outputs": [code_of(dtype) for dtype in output_dtypes],
    }
    if values := {at: spec.value.tobytes().hex() for at, spec in enumerate(inputs) if spec.value is not None}:
        written["values"] = values
    if signature.typical_shapes:
        written["typical"] = [[*map(int, shape)] for shape in signature.typical_shapes]
    copy = onnx.FunctionProto()
    copy.CopyFrom(function)
    copy.doc_string = json.dumps(written)
    return copy


def signature_of(function: onnx.FunctionProto) -> Signature:
    written = json.loads(function.doc_string)
    inputs = [TensorSpec(from_code(code), tuple(dims)) for code, dims in written["inputs"]]
    for position, digits in written.get("values", {}).items():
        spec = inputs[int(position)]
        value = np.frombuffer(bytes.fromhex(digits), spec.dtype).reshape(spec.dims)  # type: ignore[arg-type]
        inputs[int(position)] = TensorSpec(spec.dtype, spec.dims, value)
    if (len(inputs), len(written["outputs"])) != (len(function.input), len(function.output)):
        raise ValueError("its doc string does not describe its inputs and outputs")
    typical = [[max(int(size), 1) for size in shape] for shape in written.get("typical", ())]
    return Signature(inputs, [from_code(code) for code in written["outputs"]], typical_shapes=typical)


def body_attribute(function: onnx.FunctionProto, signature: Signature) -> ir.Attr:
    serialized = stored(function, signature).SerializeToString(deterministic=True)
    return ir.AttrString(BODY_ATTRIBUTE, encoded_region(serialized))


def function_of(node: onnx.NodeProto) -> onnx.FunctionProto | None:
    """The one that the node holds in its attribute."""
    held = (decoded_region(found.s.decode()) for found in node.attribute if found.name == BODY_ATTRIBUTE)
    return next(map(onnx.FunctionProto.FromString, held), None)


def saved_functions(source: Source) -> Iterator[onnx.FunctionProto]:
    return map(onnx.FunctionProto.FromString, source.saved_regions())


def report_text(report: RegionReport) -> str:
    """For the doc string of a region's node, in a file."""
    return json.dumps(report._asdict())


def report_in(text: str) -> RegionReport:
    try:
        written = json.loads(text)
        left_out = tuple((str(name), str(reason)) for name, reason in written["left_out"])
        return RegionReport(tuple(map(str, written["replaced"])), left_out)
    except (ValueError, TypeError, KeyError):  # another tool has changed it
        return RegionReport()
