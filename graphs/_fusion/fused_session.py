"""What a session asks for: to fuse the graph that the runtime optimized, or to compile the regions that a model has.

A fused graph is cached without its weights, since finding regions takes longer than opening a model.
"""

import functools
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray
from onnx import helper

from ort_lite import TensorSpec
from ort_lite._base import cache
from ort_lite._base.domains import REGION_DOMAIN
from ort_lite._base.opsets import canonical_domain
from ort_lite._base.source import REGION_BODY, Source, graphs_in, tensors_in
from ort_lite._compiler.machine.fingerprint import fingerprint, toolchain_is_as_imported
from ort_lite._compiler.vectors.target import session_target
from ort_lite._host import options
from ort_lite._host.region_code import DamagedRegion, Fusion, RegionCode, RegionReport, Unfit, compile_all
from ort_lite.graphs._fusion import function_format, planner, replacement
from ort_lite.graphs._fusion.legality import classify_nodes
from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.names import Names
from ort_lite.graphs._model.runtime import one_node_model
from ort_lite.graphs._model.values import SUPPLIED, label_of, nodes_of

_PLACE_KEYS = ("location", "offset", "length")
_LARGEST_CACHED = 1 << 24  # bytes


@dataclass(frozen=True)
class Supplied:
    """Initializers that a session's options supply. The runtime applies both kinds by name, whenever it opens a model.

    ``add_initializer`` shares a value, which replaces the model's after the optimizer has run. So no kernel may hold
    the model's. ``add_external_initializers`` injects one before it runs. So the optimized graph has that value
    already, perhaps transposed or merged into another, and must not get it again.
    """

    given: onnxruntime.SessionOptions | None = None
    injected: Sequence[onnx.TensorProto] = ()  # each has only a name, a type and a shape

    @staticmethod
    def to(model: onnx.ModelProto, given: onnxruntime.SessionOptions) -> "Supplied":
        names = options.injected_among(given, (tensor.name for tensor in model.graph.initializer))
        return Supplied(given, [_placeholder(found) for found in model.graph.initializer if found.name in names])

    def shared_in(self, model: onnx.ModelProto) -> frozenset[str]:
        tensors = (tensor for graph in graphs_in(model) for tensor in getattr(graph, "initializer", ()))
        return options.shared_among(self.given, (tensor.name for tensor in tensors))

    def rename_injected(self, document: Document, shared: frozenset[str]) -> None:
        """One whose name has another use keeps it, and so gets its value again."""
        for tensor in self.injected:
            value = document.model.graph.initializers.get(tensor.name)
            if value is not None and not (value.is_graph_input() or value.is_graph_output() or tensor.name in shared):
                value.name = document.names.fresh(f"{tensor.name}/optimized")

    def add_placeholders(self, graph: onnx.GraphProto, names: Names) -> None:
        """The runtime wants an external initializer for each injected value, and first drops those that no node reads.

        So they are read in a branch that is never taken.
        """
        if not self.injected:
            return
        injected = {tensor.name for tensor in self.injected}
        for position in reversed(range(len(graph.initializer))):
            if graph.initializer[position].name in injected:
                del graph.initializer[position]
        graph.initializer.extend(self.injected)
        never = helper.make_tensor(names.fresh("supplied/never"), onnx.TensorProto.BOOL, [], [False])
        graph.initializer.append(never)

        def branch(read: Iterable[str]) -> onnx.GraphProto:
            nodes = [helper.make_node("Size", [name], [names.fresh(f"{name}/size")]) for name in read]
            result = helper.make_tensor_value_info(nodes[0].output[0], onnx.TensorProto.INT64, [])
            return helper.make_graph(nodes, "supplied", [], [result])

        name = names.fresh("supplied/If")
        branches = {"then_branch": branch(sorted(injected)), "else_branch": branch([never.name])}
        graph.node.append(helper.make_node("If", [never.name], [name], name, **branches))


def _placeholder(tensor: onnx.TensorProto) -> onnx.TensorProto:
    made = onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    made.data_location = made.EXTERNAL
    made.external_data.add(key="location", value="supplied")
    return made


def faulty_model(domain: str, op_type: str, imports: Iterable[onnx.OperatorSetIdProto]) -> bytes:
    """The runtime objects to its one node in words from the node's schema.

    No operator takes the input's type, so it does so before inference, which some runtimes abort for want of an output.
    """
    nested = helper.make_sequence_type_proto(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, []))
    node, inputs = helper.make_node(op_type, ["x"], [], domain=domain), [("x", helper.make_sequence_type_proto(nested))]
    return one_node_model(node, inputs, {found.domain: found.version for found in imports}).SerializeToString()


def fuse(optimized: Path, data_folder: str, checked: bool, supplied: Supplied) -> tuple[Source, Fusion]:
    """The fused model takes the place of the file ``optimized``, if its weights lie beside that."""
    proto = Source(str(optimized)).parse()
    _drop_packed_weights(proto)
    _drop_unused_imports(proto)
    shared = supplied.shared_in(proto)
    fuse_anew = functools.partial(_fuse_anew, proto, data_folder, checked, supplied, shared)
    if data_folder != str(optimized.parent):
        model, fusion = fuse_anew(None)
        return Source(model, data_folder), fusion
    key = _cache_key(proto, optimized, (sorted(shared), [*map(str, supplied.injected)]))
    known = _read_cache(key)
    if known is None or compile_all(known[1].codes, checked):
        known = fuse_anew(key)
    model, fusion = known
    optimized.write_bytes(model)
    return Source(str(optimized), data_folder), fusion


def _drop_packed_weights(model: onnx.ModelProto) -> None:
    """The runtime may have saved those too, under keys that onnx warns of."""
    for tensor in tensors_in(model):
        for position in reversed(range(len(tensor.external_data))):
            if tensor.external_data[position].key not in _PLACE_KEYS:
                del tensor.external_data[position]


def _drop_unused_imports(model: onnx.ModelProto) -> None:
    """The runtime lists every domain that this process has registered so far, which would change the cache's key."""
    used = {"", "ai.onnx", *(node.domain for graph in graphs_in(model) for node in graph.node)}
    versions = {found.domain: found.version for found in model.opset_import if found.domain in used}
    model.ClearField("opset_import")
    model.opset_import.extend(helper.make_opsetid(*pair) for pair in sorted(versions.items()))


def _fuse_anew(
    optimized: onnx.ModelProto,
    data_folder: str,
    checked: bool,
    supplied: Supplied,
    shared: frozenset[str],
    key: str | None,
) -> tuple[bytes, Fusion]:
    with without_collection():
        document = Document(optimized, data_folder)
        for graph in document.model.graphs():
            for name in shared.intersection(graph.initializers):
                graph.initializers[name].meta[SUPPLIED] = True
        supplied.rename_injected(document, shared)
        may_change = any(node in document.catalog for node in nodes_of(document.model))  # with the user's operators
        plan = planner.plan(document.model, classify_nodes(document, {}), {})
        failures = compile_all([region.code for region in plan.regions], checked)
        plan.keep(lambda region: failures.get(region.code))
        declined = tuple((label_of(node), reason) for node, reason in plan.declined.items())
        bodies = {region.code: function_format.body_text(region.candidate.outline.function) for region in plan.regions}
        reports = plan.reports()
        calls = replacement.replace(document, plan)
        for region, call in zip(plan.regions, calls, strict=True):
            call.attributes.add(ir.AttrString(function_format.BODY_ATTRIBUTE, bodies[region.code]))
        proto = document.to_proto()[0]
        supplied.add_placeholders(proto.graph, document.names)
        model = proto.SerializeToString()
    fusion = Fusion(tuple(bodies), dict(zip(map(label_of, calls), reports, strict=True)), declined)
    if key and not failures and not may_change:
        _write_cache(key, model, fusion)
    return model, fusion


def adopt_saved(source: Source) -> Fusion:
    """For a model that a session saved. It has no functions, so nothing else can run its regions."""
    try:
        functions = list(function_format.saved_functions(source))
        if len({(function.domain, function.name) for function in functions}) < len(functions):
            raise ValueError("two different ones have the same name")
        if not all(function.domain.startswith(REGION_DOMAIN) for function in functions):
            raise ValueError("one is in another domain than its own")
        return Fusion(tuple(map(function_format.code_for, functions)))
    except Exception as error:
        raise DamagedRegion(f"the model holds a fused region that cannot be used: {error}") from error


def adopt_functions(
    source: Source, model: onnx.ModelProto, checked: bool, will_be_saved: bool, supplied: Supplied
) -> tuple[Source, Fusion]:
    """For a model from ``optimize``. A function that does not compile is left for the runtime to inline."""
    codes, declined = codes_of(model, supplied)
    failures = compile_all(list(codes.values()), checked)
    declined += [(name[1], failures[code]) for name, code in codes.items() if code in failures]
    codes = {name: code for name, code in codes.items() if code not in failures}
    calls = [node for graph in graphs_in(model) for node in graph.node if (node.domain, node.op_type) in codes]
    reports = {node.name: function_format.report_in(node.doc_string) for node in calls}
    if will_be_saved and calls and not source.mentions([REGION_BODY]):
        functions = {(function.domain, function.name): function for function in model.functions}
        for node in calls:
            text = function_format.body_text(functions[node.domain, node.op_type])
            node.attribute.append(onnx.helper.make_attribute(function_format.BODY_ATTRIBUTE, text))
        source = source.replaced_by(model)
    return source, Fusion(tuple(codes.values()), reports, tuple(declined))


def codes_of(
    model: onnx.ModelProto, supplied: Supplied | None = None
) -> tuple[dict[tuple[str, str], RegionCode], list[tuple[str, str]]]:
    """The code of each region that the model calls, by domain and name, and why the others have none.

    Without ``supplied`` the options are not known yet, so each kernel checks the initializers that it holds.
    """
    constants = _constants_by_name(model, supplied)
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
                _keep_true_values(functions[0], nodes, constants)
                codes[name] = function_format.code_for(functions[0], checks_values=supplied is None)
        except Exception as error:  # the function is data from outside
            declined.append((name[1], str(Unfit.because_of(error))))
    return codes, declined


def _constants_by_name(model: onnx.ModelProto, supplied: Supplied | None) -> dict[str, list[onnx.TensorProto]]:
    """The initializers whose values are sure. Two subgraphs may use one name."""
    found: dict[str, list[onnx.TensorProto]] = {}
    others: set[str] = set()
    for graph in graphs_in(model):
        for tensor in getattr(graph, "initializer", ()):
            found.setdefault(tensor.name, []).append(tensor)
        others.update(given if isinstance(given, str) else given.name for given in graph.input)
        others.update(name for node in graph.node for name in node.output)
    others.update(supplied.shared_in(model) if supplied else ())
    return {name: tensors for name, tensors in found.items() if name not in others}


def _keep_true_values(
    function: onnx.FunctionProto, calls: Sequence[onnx.NodeProto], constants: Mapping[str, Sequence[onnx.TensorProto]]
) -> None:
    """An input for which a call has another value than the doc string's becomes a plain one."""

    def holds(name: str, value: NDArray[Any]) -> bool:
        return name in constants and all(
            tensor.data_location != tensor.EXTERNAL
            and tuple(tensor.dims) == value.shape
            and onnx.numpy_helper.to_array(tensor).tobytes() == value.tobytes()
            for tensor in constants[name]
        )

    signature = function_format.Signature.of(function)
    inputs = list(signature.inputs)
    for position, spec in enumerate(inputs):
        if spec.value is not None and not all(holds(call.input[position], spec.value) for call in calls):
            inputs[position] = TensorSpec(spec.dtype, spec.dims)
    function.doc_string = signature._replace(inputs=inputs).text()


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


def _cache_key(model: onnx.ModelProto, optimized: Path, supplied: object) -> str:
    """All the weights beside the file ``optimized`` count, since the small ones enter regions.

    ``supplied`` describes those that the options replace.
    """
    digests = [hashlib.sha256(model.SerializeToString(deterministic=True)).hexdigest()]
    for path in sorted(set(optimized.parent.iterdir()) - {optimized}):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    limits = planner.LEAST_GAIN, planner.LEAST_SHARE
    return "fused_" + fingerprint(*digests, *limits, supplied, onnxruntime.__version__, session_target())


def _write_cache(key: str, model: bytes, fusion: Fusion) -> None:
    if len(model) <= _LARGEST_CACHED and toolchain_is_as_imported():
        cache.write(key, json.dumps([fusion.reports, fusion.declined]).encode() + b"\n" + model)


def _read_cache(key: str) -> tuple[bytes, Fusion] | None:
    entry = cache.read(key)
    if entry is None:
        return None
    header, _, model = entry.partition(b"\n")
    written, declined = json.loads(header)
    reports = {name: RegionReport(tuple(replaced), _pairs(left_out)) for name, (replaced, left_out) in written.items()}
    codes = tuple(map(function_format.code_for, function_format.saved_functions(Source(model))))
    return model, Fusion(codes, reports, _pairs(declined))


def _pairs(lists: list[list[str]]) -> tuple[tuple[str, str], ...]:
    return tuple((name, reason) for name, reason in lists)
