"""Compiles the regions that a model already has: the functions of a fused file, or those that its nodes hold.

Such a model has the original weights. Where a region multiplies by one, a session opens a packed copy of the model.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

from ort_lite import TensorSpec
from ort_lite._base.domains import REGION_DOMAIN
from ort_lite._base.element_types import code_of
from ort_lite._base.opsets import canonical_domain
from ort_lite._base.source import REGION_BODY, Source, graphs_in
from ort_lite._compiler.program.steps import MatMul
from ort_lite._compiler.vectors.target import Target
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite._host import failures, options
from ort_lite._host.regions import CompiledRegion, DamagedRegion, Fusion
from ort_lite.graphs._fusion import function_format, packing
from ort_lite.graphs._fusion.region_code import Compiled, RegionCode, Signature, Unfit, compile_all
from ort_lite.graphs._model.external import ExternalData
from ort_lite.graphs._model.normalization import settle_tensors

Name = tuple[str, str]  # a domain and an operator
Call = tuple[onnx.NodeProto, packing.Scope]


class Adoption(NamedTuple):
    """``new_path`` gives a place for the packed copy. Without it, the kernels pack their weights in each run."""

    target: Target
    checked: bool
    given: onnxruntime.SessionOptions | None = None
    new_path: Callable[[], Path] | None = None


def adopt_saved(source: Source, adoption: Adoption | None) -> tuple[Source, Fusion, list[AnyOperator]]:
    """For a model that a session saved, or that was repaired. It has no functions, so nothing else can run its regions.

    One that cannot have its kernels now, as where a rank is unknown, becomes an ordinary compiled operator. Without
    ``adoption`` they all do.
    """
    codes = _saved_codes(source)
    regions: dict[RegionCode, CompiledRegion] = {}
    if adoption:
        ranked = [code for code in codes if all(x.dims != function_format.UNKNOWN_RANK for x in code.signature.inputs)]
        source, (regions, _) = _compile(source, ranked, adoption)
    operators = [code.operator for code in codes if code not in regions]
    for operator in operators:  # the model declares their shapes
        operator.shape(lambda *inputs: None)
    return source, Fusion(tuple(regions.values())), operators


def adopt_again(
    source: Source, adopted: Fusion, fused: onnx.ModelProto, adoption: Adoption
) -> dict[RegionCode, CompiledRegion]:
    """The regions that ``adopt_saved`` found in ``source``, for the fused graph that has been made from it."""
    names = {region.schema.key for region in adopted.regions}
    codes = [code for code in _saved_codes(source) if code.operator.schema.key in names] if names else []
    weighted = _with_weights(fused, codes, adoption.given)
    regions = compile_all(weighted.values(), adoption.target, adoption.checked).regions
    others = (code for code in codes if weighted.get(code) not in regions)
    return regions | compile_all(others, adoption.target, adoption.checked).regions


def _saved_codes(source: Source) -> list[RegionCode]:
    try:
        functions = list(function_format.saved_functions(source))
        if len({(function.domain, function.name) for function in functions}) < len(functions):
            raise ValueError("two different ones have the same name")
        if not all(function.domain.startswith(REGION_DOMAIN) for function in functions):
            raise ValueError("one is in another domain than its own")
        return [*map(_code_of_saved, functions)]
    except Exception as error:
        raise DamagedRegion(f"the model holds a fused region that cannot be used: {error}") from error


def _code_of_saved(function: onnx.FunctionProto) -> RegionCode:
    may_be_a_repair = sum(node.op_type != "Constant" for node in function.node) == 1
    return RegionCode(function, function_format.signature_of(function), checks_values=True, is_a_repair=may_be_a_repair)


def adopt_functions(source: Source, adoption: Adoption) -> tuple[Source, Fusion]:
    """For a model from ``optimize``. A function that does not compile is left for the runtime to inline."""
    model, given = source.parse(), adoption.given
    codes, declined = codes_of(model, options.shared_among(given, initializers_in(model)))
    source, (regions, reasons) = _compile(source, codes.values(), adoption)
    declined += [(name[1], reasons[code]) for name, code in codes.items() if code in reasons]
    nodes = (node for graph in graphs_in(model) for node in graph.node)
    calls = [(node, code) for node in nodes if (code := codes.get((node.domain, node.op_type))) in regions]
    reports = {node.name: function_format.report_in(node.doc_string) for node, _ in calls}
    if given and given.optimized_model_filepath and calls and not source.mentions([REGION_BODY]):
        for node, code in calls:
            body = function_format.body_attribute(code.function, code.signature)
            node.attribute.append(ir.serde.serialize_attribute(body))
        source = source.replaced_by(model)
    return source, Fusion(tuple(regions.values()), reports, tuple(declined))


def _compile(source: Source, codes: Collection[RegionCode], adoption: Adoption) -> tuple[Source, Compiled]:
    try:
        source, packed = _packed_copy(source, codes, adoption)
    except Exception as error:  # as on a full disk. If the fault is the model's, the runtime will say so.
        failures.reraise_if_stopped(error)
        packed = {}
    compiled = compile_all((code for code in codes if code not in packed), adoption.target, adoption.checked)
    compiled.regions.update(packed)
    return source, compiled


def _packed_copy(
    source: Source, codes: Collection[RegionCode], adoption: Adoption
) -> tuple[Source, dict[RegionCode, CompiledRegion]]:
    if adoption.new_path is None or not any(map(_has_a_product, codes)):
        return source, {}
    model = source.parse()
    weighted = _with_weights(model, codes, adoption.given)
    regions = compile_all(weighted.values(), adoption.target, adoption.checked).regions
    if not regions:
        return source, {}
    path = adoption.new_path()
    external = ExternalData(
        Path(source.folder or "").absolute(), Path(source.data) if isinstance(source.data, str) else None
    )
    settle_tensors(model, external)
    packing.pack(model, regions, external, path.with_name(f"{path.name}.data"))
    path.write_bytes(model.SerializeToString())
    packed = {code: regions[other] for code, other in weighted.items() if other in regions}
    return Source(str(path), str(path.parent)), packed


def _has_a_product(code: RegionCode) -> bool:
    try:
        return any(isinstance(step, MatMul) for step in code.traced.steps)
    except Exception as error:  # compiling it will say why
        failures.reraise_if_stopped(error)
        return False


def _with_weights(
    model: onnx.ModelProto, codes: Iterable[RegionCode], given: onnxruntime.SessionOptions | None
) -> dict[RegionCode, RegionCode]:
    """For those that multiply by an input which is a weight in all their calls: the code that knows this."""
    calls, found = _calls_in(model, options.shared_among(given, initializers_in(model))), {}
    for code in filter(_has_a_product, codes):
        own, specs = calls.get(code.operator.schema.key, []), code.signature.inputs
        if own and all(len(node.input) == len(specs) for node, _ in own):
            weights = (at for at, spec in enumerate(specs) if all(_fits(x, spec) for x in _tensors_at(own, at)))
            if (other := code.with_weights(frozenset(weights))).multiplied:
                found[code] = other
    return found


def _calls_in(model: onnx.ModelProto, replaced: Collection[str]) -> dict[Name, list[Call]]:
    calls: dict[Name, list[Call]] = {}
    for node, scope in packing.nodes_with_scopes(model, replaced):
        if node.domain.startswith(REGION_DOMAIN):
            calls.setdefault((node.domain, node.op_type), []).append((node, scope))
    return calls


def _tensors_at(calls: Sequence[Call], position: int) -> list[onnx.TensorProto | None]:
    return [scope.get(node.input[position]) for node, scope in calls]


def _fits(tensor: onnx.TensorProto | None, spec: TensorSpec) -> bool:
    return tensor is not None and (tensor.data_type, tuple(tensor.dims)) == (code_of(spec.dtype), spec.dims)


def initializers_in(model: onnx.ModelProto) -> list[str]:
    return [tensor.name for graph in graphs_in(model) for tensor in getattr(graph, "initializer", ())]


def codes_of(
    model: onnx.ModelProto, replaced: frozenset[str] | None = None
) -> tuple[dict[Name, RegionCode], list[tuple[str, str]]]:
    """The code of each region that the model calls, and why the others have none.

    ``replaced`` names the initializers that options supply. With None, each kernel checks those that it holds.
    """
    codes, declined = {}, []
    for name, calls in _calls_in(model, replaced or ()).items():
        functions = [function for function in model.functions if (function.domain, function.name) == name]
        try:
            if functions:
                _require_plain_calls(functions, [node for node, _ in calls])
                _use_opsets(functions[0], model.opset_import)
                signature = _with_true_values(function_format.signature_of(functions[0]), calls)
                codes[name] = RegionCode(functions[0], signature, checks_values=replaced is None)
        except Exception as error:  # the function is data from outside
            declined.append((name[1], str(Unfit.because_of(error))))
    return codes, declined


def _with_true_values(signature: Signature, calls: Sequence[Call]) -> Signature:
    """An input for which a call has another value than the signature's becomes a plain one."""

    def holds(tensor: onnx.TensorProto | None, value: NDArray[Any]) -> bool:
        return (
            tensor is not None
            and tensor.data_location != tensor.EXTERNAL
            and tuple(tensor.dims) == value.shape
            and onnx.numpy_helper.to_array(tensor).tobytes() == value.tobytes()
        )

    inputs = list(signature.inputs)
    for position, spec in enumerate(inputs):
        if spec.value is not None and not all(holds(tensor, spec.value) for tensor in _tensors_at(calls, position)):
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
