"""Where a node's inputs must share a type and do not, casts them to the widest. Its results are then as wide.

As in torch, bool takes a number's type, and an integer takes a float's.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from ort_lite._base.element_types import DType, name_of
from ort_lite.graphs._definitions import versions
from ort_lite.graphs._definitions.calls import Call, Unrepairable, dtype_of
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import nodes_of, set_element_type, standard, subgraphs_of
from ort_lite.graphs._repair.casts import FLOATS, holds
from ort_lite.graphs._repair.changes import Changes

_LOOPS = ("Loop", "Scan")
_LAST_OPSET_WITH_ONE_TYPE = 11  # for all the inputs of Pow and of BatchNormalization


def promote_types(document: Document, changes: Changes) -> None:
    before = {node: [*map(dtype_of, node.inputs)] for node in nodes_of(document.model)}
    promoter = _Promoter(document)
    while promoter.promote_once():
        document.infer_again()  # for what a node's type variables do not tell, such as the results of an If
    promoter.finish(changes)
    affected = changes.retyped
    for node, dtypes in before.items():
        integers = (value for value in node.inputs if value and dtype_of(value) == np.int64)
        if dtypes != [*map(dtype_of, node.inputs)] or any(value.producer() in affected for value in integers):
            affected.add(node)


def has_mixed_inputs(call: Call) -> bool:
    """After ``promote_types``, such a call has no type to compute in, and so no meaning."""
    groups = ({dtype_of(call.inputs[position]) for position in group} - {None} for group in _groups(call))
    return any(len(dtypes) > 1 for dtypes in groups)


def _groups(call: Call) -> Iterable[list[int]]:
    """The positions of the inputs that must share a type."""
    if "Quantize" in call.op_type:
        return []
    groups: dict[str, list[int]] = {}
    for position, variable in enumerate(_as_later_versions_allow(call).type_variables()[0]):
        if call.inputs[position] is not None:
            groups.setdefault(variable, []).append(position)
    return groups.values()


def _as_later_versions_allow(call: Call) -> Call:
    """Another opset serves these with no change of type. For an integer base, it would cut a power's fraction off."""
    if call.domain or call.op_type not in ("Pow", "BatchNormalization") or not call.inputs:
        return call
    newest, dtypes = call.at(onnx.defs.onnx_opset_version()), [*map(dtype_of, call.inputs)]
    typed = [(dtype, formal) for dtype, formal in zip(dtypes, newest.schema.inputs, strict=False) if dtype is not None]
    if any(runtime.as_in_schemas(dtype) not in formal.types for dtype, formal in typed):
        return call.at(min(call.opset, _LAST_OPSET_WITH_ONE_TYPE))
    return newest if dtypes[0] in FLOATS else call


def _widest(values: Iterable[ir.Value]) -> DType | None:
    """None unless they are of several types, and one type will do for all."""
    dtypes = {dtype for dtype in map(dtype_of, values) if dtype is not None}
    floats = {dtype for dtype in dtypes if dtype in FLOATS}
    if len(dtypes) < 2 or any(dtype.kind not in "biu" for dtype in dtypes - floats):
        return None
    choices = FLOATS if floats else [np.result_type(*dtypes)]
    return next((wide for wide in choices if all(holds(wide, dtype) for dtype in floats or dtypes)), None)


def _loops_in(graph: ir.Graph) -> Iterator[ir.Node]:
    """In order, but each after those inside it."""
    for node in list(graph):
        for subgraph in subgraphs_of(node):
            yield from _loops_in(subgraph)
        if standard(node, *_LOOPS):
            yield node


class _Promoter:
    """A value may widen after it has been cast, as in a loop. So each round decides anew, from the uncast values."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._casts: dict[ir.Value, ir.Value] = {}  # from the result of each Cast that was added to its input
        self._notes: dict[tuple[ir.Node, int], tuple[str, runtime.Verdict]] = {}
        self._has_changed = False

    def promote_once(self) -> bool:
        """Loops come last, since a carried value never narrows again, and a mixed node shows a stale declared type."""
        widened: set[ir.Value] = set()
        self._has_changed = False
        for node in nodes_of(self._document.model):
            if (
                node in self._document.catalog
                or standard(node, *_LOOPS)
                or not self._casts.keys().isdisjoint(node.outputs)
            ):
                continue
            if standard(node, "If"):
                self._promote_branches(node)
            elif self._promote_inputs(node) or widened.intersection(node.inputs):
                widened.update(self._widen_results(node))
        for loop in _loops_in(self._document.model.graph):
            if not self._has_changed:
                self._promote_carried(loop)
        return self._has_changed

    def finish(self, changes: Changes) -> None:
        for (node, _), (note, verdict) in self._notes.items():
            changes.of_node(node, note, verdict, [])
            changes.retyped.add(node)
        for value in self._casts:
            if not (value.uses() or value.is_graph_output()) and (cast := value.producer()) and cast.graph is not None:
                cast.graph.remove(cast, safe=True)

    def _call_of(self, node: ir.Node, inputs: Sequence[ir.Value | None]) -> Call:
        call = Call.of(node, self._document.model.opset_imports.get(node.domain, 1), inputs)
        with contextlib.suppress(Unrepairable):
            return versions.at_fitting_opset(call)
        return call

    def _uncast(self, value: ir.Value) -> ir.Value:
        return self._casts.get(value, value)

    def _promote_inputs(self, node: ir.Node) -> bool:
        given = node.inputs
        if len({*map(dtype_of, given)} - {None}) < 2 and self._casts.keys().isdisjoint(given):
            return False
        call = self._call_of(node, [value and self._uncast(value) for value in given])
        for group in _groups(call):
            wide = self._choose(node, group[0], "inputs", [call.inputs[position] for position in group])
            for position in group:
                self._cast_input(node, position, wide)
        return [*given] != [*node.inputs]

    def _widen_results(self, node: ir.Node) -> list[ir.Value]:
        widened = []
        dtypes = _as_later_versions_allow(self._call_of(node, node.inputs)).dtypes_from_inputs()
        for value, dtype in zip(node.outputs, dtypes, strict=False):
            if dtype is not None and dtype_of(value) is not None and dtype != dtype_of(value):
                set_element_type(value, dtype)
                widened.append(value)
                if not value.is_graph_output():
                    value.type = value.shape = None
        return widened

    def _promote_branches(self, node: ir.Node) -> None:
        branches = list(subgraphs_of(node))
        for position, results in enumerate(zip(*(branch.outputs for branch in branches), strict=False)):
            wide = self._choose(node, position, "branches", [*map(self._uncast, results)])
            for branch in branches:
                self._cast_output(branch, position, wide)

    def _promote_carried(self, node: ir.Node) -> None:
        """A carried value has one type before the first turn, in the body, and after each turn."""
        body = next(subgraphs_of(node), None)
        if body is None or len(body.inputs) != len(node.inputs):
            return
        is_loop = node.op_type == "Loop"
        carried = len(node.inputs) - (0 if is_loop else node.attributes.get_int("num_scan_inputs", 0))
        for position in range(2 if is_loop else 0, len(node.inputs)):
            first, inner, result = node.inputs[position], body.inputs[position], position - is_loop
            if first is None:
                continue
            is_inferred = _widest([first, inner]) is None  # onnx gives up on a body that gets another type
            following = body.outputs[result : result + 1] if position < carried and is_inferred else []
            wide = self._choose(node, position, "carried values", [*map(self._uncast, (first, inner, *following))])
            if wide is not None and wide != dtype_of(inner):
                inner.dtype = ir.DataType.from_numpy(wide)
                set_element_type(inner, wide)
                self._has_changed = True
            self._cast_input(node, position, wide)
            if following:
                self._cast_output(body, result, wide)

    def _choose(self, node: ir.Node, position: int, parts: str, values: list[ir.Value]) -> DType | None:
        if (wide := _widest(values)) is not None:
            names = dict.fromkeys(name_of(dtype) for dtype in map(dtype_of, values) if dtype is not None)
            verdict = runtime.Verdict("invalid", f"its {parts} mix {' and '.join(names)}")
            self._notes[node, position] = f"with its {parts} cast to {name_of(wide)}", verdict
        return wide

    def _cast_input(self, node: ir.Node, position: int, wide: DType | None) -> None:
        value = node.inputs[position]
        assert value is not None
        result, casts = self._in_type(value, wide)
        node.prepend(casts)
        node.replace_input_with(position, result)

    def _cast_output(self, graph: ir.Graph, position: int, wide: DType | None) -> None:
        result, casts = self._in_type(graph.outputs[position], wide)
        graph.extend(casts)
        if result is not graph.outputs[position]:
            graph.outputs[position] = result

    def _in_type(self, value: ir.Value, wide: DType | None) -> tuple[ir.Value, list[ir.Node]]:
        """The value to use in its place, and the new Cast if that needs one. None stands for its own type."""
        source = self._uncast(value)
        if wide is None or dtype_of(source) in (None, wide):
            self._has_changed |= source is not value
            return source, []
        if dtype_of(value) == wide:
            return value, []
        cast = self._document.cast_of(source, wide)
        self._casts[cast.outputs[0]], self._has_changed = source, True
        return cast.outputs[0], [cast]
