"""Chooses the kernels of a library, and says why a node can have none."""

import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_lite import TensorSpec, graphs
from ort_lite._base.element_types import DType, code_of, name_of
from ort_lite._base.errors import describe_exception
from ort_lite._base.schema import Attribute
from ort_lite._base.typical_sizes import TypicalSizes
from ort_lite._compiler.codegen.entry_point import CompiledProgram
from ort_lite._compiler.kernels.entry import ABSENT, UNTYPED
from ort_lite._compiler.machine.backend import Job
from ort_lite._compiler.machine.fingerprint import fingerprint
from ort_lite._compiler.refusals import SizeNeeded
from ort_lite._custom_ops import registry
from ort_lite._custom_ops.compiled_node import CompiledNode
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite._custom_ops.shapes import dtypes_of
from ort_lite.graphs._fusion.region_code import Unfit
from ort_lite.graphs._fusion.stored_regions import codes_of
from ort_lite.graphs._model import reader
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import attributes_of, key_of, label_of, nodes_of, spec_of
from ort_lite.graphs._repair.diagnosis import Diagnosis, diagnose

_MOST_KERNELS = 256  # of one operator, when no model says which are needed


@dataclass(frozen=True)
class ExportedKernel:
    """``pattern`` has a type's code, ABSENT or UNTYPED for each input slot, and then for each attribute."""

    operator: AnyOperator
    job: Job
    pattern: tuple[int, ...]
    inner_model: bytes = b""  # of a region


def all_kernels() -> list[ExportedKernel]:
    kernels: list[ExportedKernel] = []
    skipped = []
    for operator in registry.operators():
        if not operator._library_kernels:
            skipped += [operator.schema.title] * (operator._compiled is not None)
            continue
        own: dict[ExportedKernel, None] = {}
        for dtypes in operator.schema.type_combinations():
            own |= dict.fromkeys(_for_any_shape(operator, dtypes))
            if len(own) > _MOST_KERNELS:
                raise ValueError(
                    f"{operator.schema.title} has over {_MOST_KERNELS} combinations of types; name a model"
                )
        kernels += own
    if skipped:
        reason = "a compiled body needs the ranks and attributes of a model's nodes, so name a model"
        warnings.warn(f"the library leaves out {', '.join(sorted(skipped))}: {reason}", stacklevel=3)
    return kernels


def kernels_of(model: Any) -> list[ExportedKernel]:
    """In the order in which the library tries them."""
    document = Document(model)
    inspection, kernels, seen = diagnose(Document(model)), dict[Any, ExportedKernel](), set[Any]()
    refusals = [refusal for node in inspection.problems + inspection.custom_nodes if (refusal := _refusal(node))]
    for node in nodes_of(document.model) if not refusals else ():
        if node not in document.catalog:
            continue
        specs = [spec_of(value) for value in node.inputs]
        operator, given = document.catalog.find(node, specs), attributes_of(node)
        specs = operator.schema.padded([spec and TensorSpec(spec.dtype, spec.dims) for spec in specs])
        if (key := (operator, key_of(specs, given), len(node.outputs))) in seen:
            continue
        seen.add(key)
        try:
            for kernel in for_node(operator, specs, given, len(node.outputs), {}):
                kernels.setdefault(_key_of(kernel), kernel)
        except Exception as error:  # the body is the user's code
            refusals.append(refusal_of(label_of(node), operator, error))
    if refusals:
        raise ValueError("; ".join(dict.fromkeys(refusals)))
    kernels |= {_key_of(kernel): kernel for kernel in _of_regions(model)}
    if not kernels:
        raise ValueError(f"the model has no custom node, so {_without_custom_nodes(model, inspection)}")
    if stale := next((node for node in inspection.problems if node.reason == "declaration"), None):
        reason = f"{stale.name}: {stale.detail}"
        warnings.warn(f"a library cannot repair a declaration ({reason}); run `ort-lite repair` first", stacklevel=3)
    return list(kernels.values())


def _of_regions(model: Any) -> Iterator[ExportedKernel]:
    """A region that gets none is left for the runtime to inline."""
    codes, declined = codes_of(reader.read(model).proto)
    for (_, op_type), code in codes.items():
        try:
            jobs = code.jobs
        except Exception as error:
            declined.append((op_type, str(Unfit.because_of(error))))
        else:
            pattern = tuple(slot.codes[0] for slot in code.operator.schema.inputs)
            yield from (ExportedKernel(code.operator, job, pattern, code.inner_model) for job in jobs)
    for op_type, reason in declined:
        warnings.warn(f"the library leaves the region {op_type} to the runtime: {reason}", stacklevel=5)


def refusal_of(name: str, operator: AnyOperator, error: Exception) -> str:
    """For an error from ``for_node``."""
    if isinstance(error, NotImplementedError):
        return f"{operator.schema.title} {error}"
    return f"node {name!r} ({operator.schema.title}): {describe_exception(error)}"


def _key_of(kernel: ExportedKernel) -> Any:
    return (kernel.operator, fingerprint(*kernel.job.identity)) if isinstance(kernel.job, CompiledProgram) else kernel


def _refusal(node: Any) -> str | None:
    title = f"{node.domain}::{node.op_type}"
    if node.reason == "unknown operator":
        return f"{title} is unknown: load its definition with --ops"
    return None if node.path or node.reason in ("type", "opset") else f"node {node.name!r} ({title}): {node.detail}"


def _without_custom_nodes(model: Any, inspection: Diagnosis) -> str:
    if inspection.problems:
        return "no library can help it; `ort-lite inspect` lists what the runtime cannot run, and `repair` may fix it"
    if graphs.optimize(model).changed:
        return "it needs no library as it is; `ort-lite optimize` would move nodes into the domain, to export then"
    return "it needs no library: ONNX Runtime runs it as it is"


def for_node(
    operator: AnyOperator, specs: list[TensorSpec | None], given: Mapping[str, Any], count: int, dims: TypicalSizes
) -> Iterator[ExportedKernel]:
    attributes = operator.schema.complete_attributes(given)
    if not operator.is_compiled(dtypes_of(specs)):
        types = ", ".join(name_of(spec.dtype) if spec else "absent" for spec in specs)
        raise NotImplementedError(
            f"has only a numpy body for ({types}): {operator._how_to_compile(specs, attributes, count)}"
        )
    # The runtime may hand a float16 node float32, to match its neighbours.
    widened = [spec and TensorSpec(np.float32 if spec.dtype == np.float16 else spec.dtype, spec.dims) for spec in specs]
    for typed in (specs, widened):
        dtypes = dtypes_of(typed)
        if not _fits(operator, dtypes):
            continue
        yield from (found := list(_for_any_shape(operator, dtypes)))
        if not found and operator._compiled and operator._compiled.serves(dtypes):
            node = CompiledNode(operator._compiled, typed, attributes, count)
            yield from _for_declared_shapes(operator, node, given, dims)


def _fits(operator: AnyOperator, dtypes: Sequence[DType | None]) -> bool:
    try:
        operator.schema.output_dtypes(dtypes)
    except TypeError:
        return False
    return True


def _for_any_shape(operator: AnyOperator, dtypes: Sequence[DType | None]) -> Iterator[ExportedKernel]:
    """Attributes are read from the node, so those that may be absent need a build each way."""
    attributes, dtypes = operator.schema.attributes, operator.schema.padded(dtypes)
    may_be_absent = [(True, None) if not found.required and found.default is None else (True,) for found in attributes]
    if (fitting := next((kernel for kernel in operator._library_kernels if kernel.serves(dtypes)), None)) is None:
        return
    for presence in itertools.product(*may_be_absent):
        given = {found.name: present for found, present in zip(attributes, presence, strict=True)}
        job = fitting.specialize(dtypes, given)
        yield ExportedKernel(operator, job, job.pattern)


def _for_declared_shapes(
    operator: AnyOperator, node: CompiledNode, given: Mapping[str, Any], dims: TypicalSizes
) -> Iterator[ExportedKernel]:
    schema = operator.schema
    try:
        programs = node.kernel_programs(dims)
    except SizeNeeded as need:
        raise NotImplementedError(f"{need}, which the model leaves open; declare that in the model's inputs") from None
    stored = tuple(
        _as_stored(found, node.attributes[found.name], found.stored_as in given) for found in schema.attributes
    )
    types = [ABSENT if spec is None else code_of(spec.dtype) for spec in node.specs[: schema.fixed_input_count]]
    types += [UNTYPED] * (len(schema.inputs) - schema.fixed_input_count)
    pattern = (*types, *(ABSENT if value is None else UNTYPED for value in stored))
    for program in programs:
        yield ExportedKernel(operator, CompiledProgram(schema.title, program, stored), pattern)


def _as_stored(attribute: Attribute, value: Any, is_given: bool) -> Any:
    """As the bridge holds it. It has no default for a list of strings."""
    if value is None or (attribute.kind is str and attribute.is_list and not is_given):
        return None
    if attribute.kind is str:
        texts = tuple(text.encode(errors="surrogateescape") for text in (value if attribute.is_list else [value]))
        return texts if attribute.is_list else texts[0]
    array = np.asarray(value, {bool: np.int64, int: np.int64, float: np.float64}.get(attribute.kind))
    if array.dtype.kind in "OU":
        raise NotImplementedError(
            f"has a tensor of strings as its attribute {attribute.name!r}, which no library reads"
        )
    return array
