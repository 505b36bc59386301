"""Asks the installed runtime what it can run, by opening models of one node."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import onnx
import onnxruntime
from onnxruntime.capi import _pybind_state as internals

from ort_lite._base.optional import EXTENSIONS_REMEDY, has_extensions

EXTENSION_DOMAINS = ("ai.onnx.contrib", "com.microsoft.extensions")
_OPEN_ENDED = 2**31 - 1  # a kernel registered with no last version serves its first alone
Reason = Literal["unknown operator", "type", "opset", "invalid"]


@dataclass(frozen=True)
class Verdict:
    reason: Reason | None = None  # None if it runs
    detail: str = ""
    output_types: tuple[str, ...] = ()


def open_unoptimized(model: onnx.ModelProto, with_extensions: bool = False) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if with_extensions:
        import onnxruntime_extensions

        options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0)


def _accepts(domain: str, opset: int, ir_version: int) -> bool:
    declared = [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1]) for name in "xy"]
    graph = onnx.helper.make_graph([onnx.helper.make_node("Neg", ["x"], ["y"])], "trial", declared[:1], declared[1:])
    opsets = [onnx.helper.make_opsetid(*pair) for pair in {"": 13, domain: opset}.items()]
    try:
        open_unoptimized(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=ir_version))
    except Exception:
        return False
    return True


@functools.cache
def usable_opset(domain: str, wanted: int) -> int:
    """The newest opset up to ``wanted`` that the runtime opens."""
    if domain not in ("", "ai.onnx.ml"):
        return wanted
    return next((opset for opset in range(min(wanted, 64), 0, -1) if _accepts(domain, opset, 8)), wanted)


@functools.cache
def usable_ir_version(wanted: int) -> int:
    return next((version for version in range(min(wanted, 64), 8, -1) if _accepts("", 13, version)), min(wanted, 8))


@functools.cache
def known_operators() -> Mapping[tuple[str, str], int]:
    """For the domain and name of each of the runtime's operators, the first opset that has it."""
    newest_first = sorted(internals.get_all_operator_schema(), key=lambda schema: -schema.since_version)
    return {(schema.domain, schema.name): schema.since_version for schema in newest_first}


def has_schema(domain: str, op_type: str, opsets: Mapping[str, int]) -> bool:
    first = known_operators().get((domain, op_type))
    return first is not None and first <= opsets.get(domain, 1)


def standard_schema(domain: str, op_type: str, opsets: Mapping[str, int]) -> Any:
    try:
        return onnx.defs.get_schema(op_type, opsets.get(domain, 1), domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


@functools.cache
def _has_kernel(domain: str, op_type: str, version: int) -> bool:
    for kernel in internals.get_all_opkernel_def():
        if (kernel.domain, kernel.op_name, kernel.provider) == (domain, op_type, "CPUExecutionProvider"):
            first, last = kernel.version_range
            if first <= version <= (first if last == _OPEN_ENDED else last):
                return True
    return False


class Prober:
    """Remembers its verdicts, so that a model costs one trial for each kind of node in it."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = dict(opsets)
        self._verdicts: dict[object, Verdict] = {}

    def key(self, node: onnx.NodeProto, types: Sequence[onnx.TypeProto | None]) -> object:
        """Equal for nodes that get the same verdict: shapes and most attributes do not choose a kernel."""
        choose_types = [found for found in node.attribute if found.name in ("to", "dtype", "output_dtype", "value")]
        chosen_types = tuple((found.i, found.t.data_type) for found in choose_types)
        modes = tuple(found.s for found in node.attribute if found.type == found.STRING)
        input_types = tuple(found and (found.tensor_type.elem_type or found.SerializeToString()) for found in types)
        return node.domain, node.op_type, input_types, tuple(map(bool, node.output)), chosen_types, modes

    def probe(self, node: onnx.NodeProto, types: Sequence[onnx.TypeProto | None]) -> Verdict:
        """``types`` has None for an absent input, and for one whose type is not known."""
        key = self.key(node, types)
        if key not in self._verdicts:
            self._verdicts[key] = self._judge(node, types)
        return self._verdicts[key]

    def _judge(self, node: onnx.NodeProto, types: Sequence[onnx.TypeProto | None]) -> Verdict:
        schema = standard_schema(node.domain, node.op_type, self._opsets)
        opset = self._opsets.get(node.domain, 1)
        is_known = (node.domain, node.op_type) in known_operators()
        if schema and (not is_known or schema.since_version > usable_opset(node.domain, opset)):
            return Verdict("opset", f"its version {schema.since_version} is newer than the runtime")
        if not is_known and node.domain not in EXTENSION_DOMAINS:
            return Verdict("unknown operator", "neither the runtime nor ort-lite has it")
        if node.domain in EXTENSION_DOMAINS and not has_extensions():
            detail = f"ort-lite does not have it; if it is one of onnxruntime-extensions', {EXTENSIONS_REMEDY}"
            return Verdict("unknown operator", detail)
        has_subgraph = any(found.type in (found.GRAPH, found.GRAPHS) for found in node.attribute)
        is_typed = all(found is not None for name, found in zip(node.input, types, strict=True) if name)
        if has_subgraph or (is_known and not is_typed):
            return Verdict()
        try:
            session = open_unoptimized(self._one_node_model(node, types), node.domain in EXTENSION_DOMAINS)
        except internals.NotImplemented:
            if schema and not _has_kernel(node.domain, node.op_type, schema.since_version) and not schema.has_function:
                return Verdict("opset", f"the runtime has no kernel for it at opset {opset}")
            return Verdict("type", "the runtime has no kernel for these types")
        except Exception as error:
            return _explain(str(error), is_typed)
        return Verdict(output_types=tuple(output.type for output in session.get_outputs()))

    def _one_node_model(self, node: onnx.NodeProto, types: Sequence[onnx.TypeProto | None]) -> onnx.ModelProto:
        model = onnx.ModelProto(ir_version=usable_ir_version(onnx.IR_VERSION))
        for domain, opset in {"": 13, node.domain: 1, **self._opsets}.items():
            if domain in ("", node.domain):
                model.opset_import.add(domain=domain, version=usable_opset(domain, opset))
        trial = model.graph.node.add(domain=node.domain, op_type=node.op_type, attribute=node.attribute)
        trial.input.extend(name and f"in{position}" for position, name in enumerate(node.input))
        trial.output.extend(name and f"out{position}" for position, name in enumerate(node.output))
        for name, found in zip(trial.input, types, strict=True):
            if name:
                declared = model.graph.input.add(name=name, type=found or onnx.helper.make_tensor_type_proto(1, None))
                if declared.type.HasField("tensor_type"):
                    declared.type.tensor_type.ClearField("shape")
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in trial.output if name)
        return model


def _explain(message: str, is_typed: bool) -> Verdict:
    if "is not a registered function/op" in message or "No Op registered" in message:
        return Verdict("unknown operator", "neither the runtime nor ort-lite has it at this opset")
    if is_typed and "Type Error" in message:
        return Verdict("invalid", "the operator does not take these types")
    return Verdict()  # a lone node with no shapes can fail for reasons that the whole model does not have
