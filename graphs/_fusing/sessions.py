"""What a session asks for: to fuse the graph that the runtime optimized, or to compile the regions that a model has."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from ort_lite._base.source import REGION_BODY, REGION_DOMAIN, Source, graphs_in
from ort_lite._hosting.region_code import DamagedRegion, Fusion, RegionCode, Unfit, compile_all
from ort_lite.graphs._fusing import planning, regions, remembering, replacing
from ort_lite.graphs._fusing.survey import survey
from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.values import label_of, nodes_of


def fuse(optimized: Path, data_folder: str, checked: bool) -> tuple[Source, Fusion]:
    """The fused model takes the place of the file ``optimized``, if its weights lie beside that."""
    if data_folder != str(optimized.parent):
        model, fusion = _fuse_anew(optimized, data_folder, checked, None)
        return Source(model, data_folder), fusion
    key = remembering.key_for(optimized.parent)
    known = remembering.recall(key)
    if known is None or compile_all(known[1].codes, checked):
        known = _fuse_anew(optimized, data_folder, checked, key)
    model, fusion = known
    optimized.write_bytes(model)
    return Source(str(optimized), data_folder), fusion


def _fuse_anew(optimized: Path, data_folder: str, checked: bool, key: str | None) -> tuple[bytes, Fusion]:
    with without_collection():
        document = Document(optimized, data_folder)
        may_change = any(node in document.catalog for node in nodes_of(document.model))  # with the user's operators
        plan = planning.plan(document.model, survey(document, {}), {})
        failures = compile_all([region.code for region in plan.regions], checked)
        plan.keep(lambda region: failures.get(region.code))
        declined = tuple((label_of(node), reason) for node, reason in plan.declined.items())
        bodies = {region.code: regions.body_text(region.candidate.outline.function) for region in plan.regions}
        reports = plan.reports()
        calls = replacing.replace(document, plan)
        for region, call in zip(plan.regions, calls, strict=True):
            call.attributes.add(ir.AttrString(regions.BODY_ATTRIBUTE, bodies[region.code]))
        model = document.to_proto()[0].SerializeToString()
    fusion = Fusion(tuple(bodies), dict(zip(map(label_of, calls), reports, strict=True)), declined)
    if key and not failures and not may_change:
        remembering.remember(key, model, fusion)
    return model, fusion


def adopt_saved(source: Source) -> Fusion:
    """For a model that a session saved. It has no functions, so nothing else can run its regions."""
    try:
        functions = list(regions.saved_functions(source))
        if len({(function.domain, function.name) for function in functions}) < len(functions):
            raise ValueError("two different ones have the same name")
        if not all(function.domain.startswith(REGION_DOMAIN) for function in functions):
            raise ValueError("one is in another domain than its own")
        return Fusion(tuple(map(regions.code_for, functions)))
    except Exception as error:
        raise DamagedRegion(f"the model holds a fused region that cannot be used: {error}") from error


def adopt_functions(source: Source, checked: bool, will_be_saved: bool) -> tuple[Source, Fusion]:
    """For a model from ``optimize``. A function that does not compile is left for the runtime to inline."""
    model = source.parse()
    codes, declined = codes_of(model)
    failures = compile_all(list(codes.values()), checked)
    declined += [(name[1], failures[code]) for name, code in codes.items() if code in failures]
    codes = {name: code for name, code in codes.items() if code not in failures}
    calls = [node for graph in graphs_in(model) for node in graph.node if (node.domain, node.op_type) in codes]
    reports = {node.name: regions.report_in(node.doc_string) for node in calls}
    if will_be_saved and calls and not source.mentions([REGION_BODY]):
        functions = {(function.domain, function.name): function for function in model.functions}
        for node in calls:
            text = regions.body_text(functions[node.domain, node.op_type])
            node.attribute.append(onnx.helper.make_attribute(regions.BODY_ATTRIBUTE, text))
        source = source.replaced_by(model)
    return source, Fusion(tuple(codes.values()), reports, tuple(declined))


def codes_of(model: onnx.ModelProto) -> tuple[dict[tuple[str, str], RegionCode], list[tuple[str, str]]]:
    """The code of each region that the model calls, by domain and name, and why the others have none."""
    calls: dict[tuple[str, str], list[onnx.NodeProto]] = {}
    for node in (node for graph in graphs_in(model) for node in graph.node if node.domain.startswith(REGION_DOMAIN)):
        calls.setdefault((node.domain, node.op_type), []).append(node)
    codes, declined = {}, []
    for name, nodes in calls.items():
        functions = [function for function in model.functions if (function.domain, function.name) == name]
        try:
            if functions:
                _require_plain_calls(functions, nodes)
                _use_opsets(functions[0], model.opset_import)
                codes[name] = regions.code_for(functions[0])
        except Exception as error:  # the function is data from outside
            declined.append((name[1], str(Unfit.because_of(error))))
    return codes, declined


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
    versions = {found.domain.removeprefix("ai.onnx"): found.version for found in imports}
    for found in function.opset_import:
        found.version = versions.get(found.domain.removeprefix("ai.onnx"), found.version)
