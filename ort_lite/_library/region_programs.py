"""The programs of a model's fused regions. A region that gets none is left for the runtime to inline."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ort_lite._base.source import graphs_in
from ort_lite._compiler.program.program import Program
from ort_lite._compiler.tracing.assumptions import SizeNeeded
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite._custom_ops.shapes import DeclaredShape
from ort_lite._host.region_code import RegionCode, Unfit
from ort_lite.graphs._fusion.fused_session import codes_of
from ort_lite.graphs._model import reader
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import nodes_of, spec_of


def programs_of_regions(model: Any, document: Document) -> Iterator[tuple[AnyOperator, Program]]:
    """``document`` is the model with its functions inlined, whose inferred shapes can be relied on."""
    proto = reader.read(model).proto
    codes, declined = codes_of(proto)
    shapes = _shapes_by_name(document) if codes else {}
    nodes = [node for graph in graphs_in(proto) for node in graph.node]
    for name, code in codes.items():
        calls = [node.input for node in nodes if (node.domain, node.op_type) == name]
        seen = [[dims for value in values for dims in shapes.get(value, [None])] for values in zip(*calls, strict=True)]
        try:
            programs = _programs(code, seen)
        except Exception as error:
            declined.append((name[1], str(Unfit.because_of(error))))
        else:
            yield from ((code.operator, program) for program in programs)
    for op_type, reason in declined:
        warnings.warn(f"the library leaves the region {op_type} to the runtime: {reason}", stacklevel=4)


def _shapes_by_name(document: Document) -> dict[str | None, list[DeclaredShape | None]]:
    """Two subgraphs may use one name."""
    given = [value for graph in document.model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
    shapes = defaultdict(list)
    for value in (*given, *(value for node in nodes_of(document.model) for value in node.outputs)):
        spec = spec_of(value)
        shapes[value.name].append(spec.dims if spec else None)
    return shapes


def _programs(code: RegionCode, seen: Sequence[Sequence[DeclaredShape | None]]) -> list[Program]:
    """The one for the expected shapes, and then general ones for every size that the model leaves open."""

    def sure_sizes(position: int, expected: DeclaredShape | None) -> list[int | None]:
        rank = len(expected or ())
        if any(dims is not None and len(dims) != rank for dims in seen[position]):
            raise Unfit("its inputs have other ranks than it was made for")
        axes = zip(*(dims or [None] * rank for dims in seen[position]), strict=True)
        return [sizes[0] if isinstance(sizes[0], int) and len(set(sizes)) == 1 else None for sizes in axes]

    sure = code.node.with_dims(sure_sizes)
    try:
        return sure.programs("general") if sure.has_fixed_shapes else [code.program, *sure.programs("general")]
    except SizeNeeded as need:
        raise Unfit(f"it {need}, which the model leaves open") from None
