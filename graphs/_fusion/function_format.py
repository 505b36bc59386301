"""A region is a function of standard nodes. Its doc string has the types, and the shapes to expect."""

import base64
import functools
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx

from ort_lite import TensorSpec
from ort_lite._base.domains import REGION_DOMAIN
from ort_lite._base.element_types import DType, code_of, from_code
from ort_lite._base.source import REGION_BODY, Source
from ort_lite._host.region_code import RegionCode, RegionReport, Unfit
from ort_lite.graphs._definitions import region_operator
from ort_lite.graphs._model.values import FOR_FUNCTION

BODY_ATTRIBUTE = f"{FOR_FUNCTION}body"  # the runtime drops functions from the models that it saves, but keeps this
_SAVED_BODY = re.compile(rf"{re.escape(REGION_BODY)}[A-Za-z0-9+/=]+;")


class Signature(NamedTuple):
    """The shapes are guesses. A kernel checks them, so only its speed depends on them.

    In a file, an initializer stays an input, so that options can replace it. A kernel holds its spec's ``value``.
    """

    inputs: Sequence[TensorSpec]
    output_dtypes: Sequence[DType]

    def text(self) -> str:
        inputs = [[code_of(spec.dtype), spec.dims] for spec in self.inputs]
        written: dict[str, object] = {"inputs": inputs, "outputs": [code_of(dtype) for dtype in self.output_dtypes]}
        if values := {at: spec.value.tobytes().hex() for at, spec in enumerate(self.inputs) if spec.value is not None}:
            written["values"] = values
        return json.dumps(written)

    @staticmethod
    def of(function: onnx.FunctionProto) -> "Signature":
        written = json.loads(function.doc_string)
        inputs = [TensorSpec(from_code(code), tuple(dims)) for code, dims in written["inputs"]]
        for position, digits in written.get("values", {}).items():
            spec = inputs[int(position)]
            value = np.frombuffer(bytes.fromhex(digits), spec.dtype).reshape(spec.dims)  # type: ignore[arg-type]
            inputs[int(position)] = TensorSpec(spec.dtype, spec.dims, value)
        if (len(inputs), len(written["outputs"])) != (len(function.input), len(function.output)):
            raise ValueError("its doc string does not describe its inputs and outputs")
        return Signature(inputs, [from_code(code) for code in written["outputs"]])


def name_by_content(function: onnx.FunctionProto) -> None:
    """Each gets a domain of its own, since options that have been used cannot gain an operator in an old one."""
    digest = hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()[:16]
    function.domain, function.name = f"{REGION_DOMAIN}{digest}", f"Fused_{digest[:8]}"


def code_for(function: onnx.FunctionProto, checks_values: bool = True) -> RegionCode:
    """Raises an exception if the function is no region, or holds a node that cannot be in one.

    With ``checks_values``, a run fails if an input differs from the value that the signature gives for it.
    """
    inputs, output_dtypes = Signature.of(function)
    dtypes = [spec.dtype for spec in inputs]
    values = {name: spec.value for name, spec in zip(function.input, inputs, strict=True) if spec.value is not None}
    operator = region_operator(function, dtypes, output_dtypes, function.domain, function.name, values, checks_values)
    return RegionCode(operator, [TensorSpec(spec.dtype, spec.dims) for spec in inputs])


def body_text(function: onnx.FunctionProto) -> str:
    return f"{REGION_BODY}{base64.b64encode(function.SerializeToString(deterministic=True)).decode()};"


def function_from(text: str) -> onnx.FunctionProto:
    return onnx.FunctionProto.FromString(base64.b64decode(text.removeprefix(REGION_BODY).removesuffix(";")))


@functools.lru_cache(maxsize=1024)
def why_not_compiled(text: str) -> str:
    """Why the region with this ``body_text`` has no kernel, or an empty string."""
    try:
        code_for(function_from(text)).usual_program("usual and large")
    except Exception as error:  # the function is data from outside
        return str(Unfit.because_of(error))
    return ""


def function_of(node: onnx.NodeProto) -> onnx.FunctionProto | None:
    """The body of a region's node, in a model that a session saved through ``optimized_model_filepath``."""
    return next((function_from(found.s.decode()) for found in node.attribute if found.name == BODY_ATTRIBUTE), None)


def saved_functions(source: Source) -> Iterator[onnx.FunctionProto]:
    """All such bodies, in any format of model."""
    return map(function_from, sorted(source.find_all(_SAVED_BODY)))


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
