"""Compiles the regions that a model already has: the functions of a fused file, or those that its nodes hold."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

from ort_lite import TensorSpec
from ort_lite._base.domains import REGION_DOMAIN
from ort_lite._base.opsets import canonical_domain
from ort_lite._base.source import REGION_BODY, Source, graphs_in
from ort_lite._compiler.vectors.target import Target
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite._host import options
from ort_lite._host.regions import DamagedRegion, Fusion
from ort_lite.graphs._fusion import function_format
from ort_lite.graphs._fusion.region_code import RegionCode, Signature, Unfit, compile_all

Name = tuple[str, str]  # a domain and an operator


def adopt_saved(source: Source, target: Target | None, checked: bool) -> tuple[Fusion, list[AnyOperator]]:
    """For a model that a session saved, or that was repaired. It has no functions, so nothing else can run its regions.

    One that cannot have its kernels now, as where a rank is unknown, becomes an ordinary compiled operator. Without a
    target they all do.
    """
    try:
        functions = list(function_format.saved_functions(source))
        if len({(function.domain, function.name) for function in functions}) < len(functions):
            raise ValueError("two different ones have the same name")
        if not all(function.domain.startswith(REGION_DOMAIN) for function in functions):
            raise ValueError("one is in another domain than its own")
        codes = [*map(_code_of_saved, functions)]
    except Exception as error:
        raise DamagedRegion(f"the model holds a fused region that cannot be used: {error}") from error
    ranked = (
        code for code in codes if all(spec.dims != function_format.UNKNOWN_RANK for spec in code.signature.inputs)
    )
    regions = compile_all(ranked, target, checked).regions if target else {}
    operators = [code.operator for code in codes if code not in regions]
    for operator in operators:  # the model declares their shapes
        operator.shape(lambda *inputs: None)
    return Fusion(tuple(regions.values())), operators


def _code_of_saved(function: onnx.FunctionProto) -> RegionCode:
    may_be_a_repair = sum(node.op_type != "Constant" for node in function.node) == 1
    return RegionCode(function, function_format.signature_of(function), checks_values=True, is_a_repair=may_be_a_repair)


def adopt_functions(
    source: Source, target: Target, checked: bool, given: onnxruntime.SessionOptions | None
) -> tuple[Source, Fusion]:
    """For a model from ``optimize``. A function that does not compile is left for the runtime to inline."""
    model = source.parse()
    codes, declined = codes_of(model, options.shared_among(given, initializers_in(model)))
    regions, failures = compile_all(codes.values(), target, checked)
    declined += [(name[1], failures[code]) for name, code in codes.items() if code in failures]
    nodes = (node for graph in graphs_in(model) for node in graph.node)
    calls = [(node, code) for node in nodes if (code := codes.get((node.domain, node.op_type))) in regions]
    reports = {node.name: function_format.report_in(node.doc_string) for node, _ in calls}
    if given and given.optimized_model_filepath and calls and not source.mentions([REGION_BODY]):
        for node, code in calls:
            body = function_format.body_attribute(code.function, code.signature)
            node.attribute.append(ir.serde.serialize_attribute(body))
        source = source.replaced_by(model)
    return source, Fusion(tuple(regions.values()), reports, tuple(declined))


def initializers_in(model: onnx.ModelProto) -> list[str]:
    return [tensor.name for graph in graphs_in(model) for tensor in getattr(graph, "initializer", ())]


def codes_of(
    model: onnx.ModelProto, replaced: frozenset[str] | None = None
) -> tuple[dict[Name, RegionCode], list[tuple[str, str]]]:
    """The code of each region that the model calls, and why the others have none.

    ``replaced`` names the initializers that options supply. With None, each kernel checks those that it holds.
    """
    constants = _constants_by_name(model, replaced or frozenset())
    calls: dict[Name, list[onnx.NodeProto]] = {}
    for node in (node for graph in graphs_in(model) for node in graph.node if node.domain.startswith(REGION_DOMAIN)):
        calls.setdefault((node.domain, node.op_type), []).append(node)
    codes, declined = {}, []
    for name, nodes in calls.items():
        functions = [function for function in model.functions if (function.domain, function.name) == name]
        try:
            if functions:
                _require_plain_calls(functions, nodes)
                _use_opsets(functions[0], model.opset_import)
                signature = _with_true_values(function_format.signature_of(functions[0]), nodes, constants)
                codes[name] = RegionCode(functions[0], signature, checks_values=replaced is None)
        except Exception as error:  # the function is data from outside
            declined.append((name[1], str(Unfit.because_of(error))))
    return codes, declined


def _constants_by_name(model: onnx.ModelProto, replaced: frozenset[str]) -> dict[str, list[onnx.TensorProto]]:
    """The initializers whose values are sure. Two subgraphs may use one name."""
    found: dict[str, list[onnx.TensorProto]] = {}
    others = set(replaced)
    for graph in graphs_in(model):
        for tensor in getattr(graph, "initializer", ()):
            found.setdefault(tensor.name, []).append(tensor)
        others.update(given if isinstance(given, str) else given.name for given in graph.input)
        others.update(name for node in graph.node for name in node.output)
    return {name: tensors for name, tensors in found.items() if name not in others}


def _with_true_values(
    signature: Signature, calls: Sequence[onnx.NodeProto], constants: Mapping[str, Sequence[onnx.TensorProto]]
) -> Signature:
    """An input for which a call has another value than the signature's becomes a plain one."""

    def holds(name: str, value: NDArray[Any]) -> bool:
        return name in constants and all(
            tensor.data_location != tensor.EXTERNAL
            and tuple(tensor.dims) == value.shape
            and onnx.numpy_helper.to_array(tensor).tobytes() == value.tobytes()
            for tensor in constants[name]
        )

    inputs = list(signature.inputs)
    for position, spec in enumerate(inputs):
        if spec.value is not None and not all(holds(call.input[position], spec.value) for call in calls):
            inputs[position] = TensorSpec(spec.dtype, spec.dims)
    return signature._replace(inputs=inputs)


def _require_plain_calls(functions: Sequence[onnx.FunctionProto], calls: Sequence[onnx.NodeProto]) -> None:
    function = functions[0]
    if len(functions) > 1 or function.attribute or function.attribute_proto:
        raise Unfit("it has overloads or attributes")
    for call in calls:
        counts = [sum(map(bool, names)) for names in (call.input, call.output)]
        if counts != [len(function.input), len(function.output)] or counts != [len(call.input), len(call.output)]:
            raise Unfit("a call leaves out an input or an output")


def _use_opsets(function: onnx.FunctionProto, imports: Iterable[onnx.OperatorSetIdProto]) -> None:
    """As in the runtime, the model's own opsets count inside its functions."""
    versions = {canonical_domain(found.domain): found.version for found in imports}
    for found in function.opset_import:
        found.version = versions.get(canonical_domain(found.domain), found.version)
