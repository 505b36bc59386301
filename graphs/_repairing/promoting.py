"""Where a node's inputs must share a type and do not, casts them to the widest. Its results are then as wide."""

import numpy as np
import onnx
import onnx_ir as ir

from ort_lite._base.element_types import DType, name_of
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import nodes_of, set_element_type, standard, subgraphs_of
from ort_lite.graphs._repairing.calls import Call, dtype_of
from ort_lite.graphs._repairing.casts import FLOATS, holds
from ort_lite.graphs._repairing.changes import Changes

_MAY_MIX_LATER = ("Pow", "BatchNormalization")  # so another opset serves them with no change of type


def promote(document: Document, changes: Changes) -> None:
    while _promote_once(document, changes):
        document.infer_again()  # for what a node's type variables do not tell, such as the results of an If


def _promote_once(document: Document, changes: Changes) -> bool:
    widened: set[ir.Value] = set()
    has_changed = False
    for node in nodes_of(document.model):
        if node in document.catalog:
            continue
        if standard(node, "If"):
            has_changed |= _promote_branches(node, document, changes)
            continue
        if standard(node, "Loop", "Scan"):
            has_changed |= _promote_carried(node, document, changes)
            continue
        is_promoted = _promote_inputs(node, document, changes)
        if is_promoted or widened.intersection(node.inputs):
            dtypes = _call_of(node, document).dtypes_from_inputs()
            for value, dtype in zip(node.outputs, dtypes, strict=False):
                if dtype is not None and dtype_of(value) is not None and dtype != dtype_of(value):
                    set_element_type(value, dtype)
                    widened.add(value)
                    if not value.is_graph_output():
                        value.type = value.shape = None
        has_changed |= is_promoted
    return has_changed


def _call_of(node: ir.Node, document: Document) -> Call:
    opset = onnx.defs.onnx_opset_version() if standard(node, *_MAY_MIX_LATER) else None
    return Call.of(node, opset or document.model.opset_imports.get(node.domain, 1))


def _widest(values: list[ir.Value]) -> DType | None:
    """None unless they are of several floating types, or of several integer types that one can hold."""
    dtypes = {dtype for dtype in map(dtype_of, values) if dtype is not None}
    if len(dtypes) < 2:
        return None
    if all(dtype in FLOATS for dtype in dtypes):
        choices = list(FLOATS)
    elif all(dtype.kind in "iu" for dtype in dtypes):
        choices = [np.result_type(*dtypes)]
    else:
        return None
    return next((wide for wide in choices if all(holds(wide, dtype) for dtype in dtypes)), None)


def _promote_inputs(node: ir.Node, document: Document, changes: Changes) -> bool:
    if len({dtype_of(value) for value in node.inputs} - {None}) < 2 or "Quantize" in node.op_type:
        return False
    groups: dict[str, dict[int, ir.Value]] = {}
    for position, variable in enumerate(_call_of(node, document).type_variables()[0]):
        if value := node.inputs[position]:
            groups.setdefault(variable, {})[position] = value
    has_changed = False
    for group in groups.values():
        if (wide := _widest([*group.values()])) is not None:
            _record(node, "inputs", [*group.values()], wide, changes)
            for position, value in group.items():
                if dtype_of(value) not in (None, wide):
                    node.prepend(cast := document.cast_of(value, wide))
                    node.replace_input_with(position, cast.outputs[0])
            has_changed = True
    return has_changed


def _promote_branches(node: ir.Node, document: Document, changes: Changes) -> bool:
    branches, has_changed = list(subgraphs_of(node)), False
    for position, results in enumerate(zip(*(branch.outputs for branch in branches), strict=False)):
        if (wide := _widest(list(results))) is not None:
            _record(node, "branches", list(results), wide, changes)
            for branch, value in zip(branches, results, strict=True):
                if dtype_of(value) != wide:
                    branch.append(cast := document.cast_of(value, wide))
                    branch.outputs[position] = cast.outputs[0]
            has_changed = True
    return has_changed


def _promote_carried(node: ir.Node, document: Document, changes: Changes) -> bool:
    """A carried value has one type before the first turn, in the body, and after each turn."""
    body, has_changed = next(subgraphs_of(node), None), False
    if body is None or len(body.inputs) != len(node.inputs):
        return False
    is_loop = node.op_type == "Loop"
    carried = len(node.inputs) - (0 if is_loop else node.attributes.get_int("num_scan_inputs", 0))
    for position in range(2 if is_loop else 0, len(node.inputs)):
        first, inner, result = node.inputs[position], body.inputs[position], position - is_loop
        following = body.outputs[result : result + 1] if position < carried else []
        if first is None or (wide := _widest([first, inner, *following])) is None:
            continue
        _record(node, "carried values", [first, inner, *following], wide, changes)
        inner.dtype = ir.DataType.from_numpy(wide)
        set_element_type(inner, wide)
        if dtype_of(first) != wide:
            node.prepend(cast := document.cast_of(first, wide))
            node.replace_input_with(position, cast.outputs[0])
        if following and dtype_of(following[0]) != wide:
            body.append(cast := document.cast_of(following[0], wide))
            body.outputs[result] = cast.outputs[0]
        has_changed = True
    return has_changed


def _record(node: ir.Node, parts: str, values: list[ir.Value], wide: DType, changes: Changes) -> None:
    names = dict.fromkeys(name_of(dtype) for dtype in map(dtype_of, values) if dtype is not None)
    verdict = runtime.Verdict("invalid", f"its {parts} mix {' and '.join(names)}")
    changes.of_node(node, f"with its {parts} cast to {name_of(wide)}", verdict, [])
