"""Carries each operator's standard form in the model, as a local function of the same name.

A registered kernel wins over the function, and a runtime without the library inlines it. The runtime
mishandles overloads, so one function serves all of an operator's nodes. What differs between their bodies
comes from the node: from an attribute of the operator where one holds it, or else from one added for the purpose.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_lite._base.opsets import FIRST_IR_WITH_FUNCTIONS
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite.graphs._builder.literals import operator_attribute
from ort_lite.graphs._builder.standard_forms import Bodies, Body
from ort_lite.graphs._builder.templates import Blank, Merged, merge
from ort_lite.graphs._model.catalog import Catalog
from ort_lite.graphs._model.values import FOR_FUNCTION, nodes_of, plain

_NUMBER_CONSTANTS = {ir.AttributeType.INT: "value_int", ir.AttributeType.FLOAT: "value_float"}
_FIRST_OPSET_WITH_THOSE = 12
_CAST_EXACTLY = (np.float32, np.float64, np.int32, np.int64)

Name = tuple[str, str]


def body_or_none(make: Callable[..., Body], *arguments: Any) -> Body | None:
    try:
        return make(*arguments)
    except NotImplementedError:
        return None


def can_share(first: Body | None, second: Body | None) -> bool:
    """Whether one function can serve both. None is a node with no standard form."""
    if first is None or second is None or first is second:
        return first is second
    return _shared([first, second]) is not None


def attach_functions(model: ir.Model, catalog: Catalog, bodies: Bodies, names: Collection[Name]) -> list[str]:
    """Write the functions of the named operators. Returns those whose nodes cannot share one."""
    found: dict[Name, dict[ir.Node, Body | None]] = {}
    for node in nodes_of(model):
        if (name := (node.domain, node.op_type)) in names and node in catalog:
            found.setdefault(name, {})[node] = body_or_none(bodies.of_node, node, catalog)
    conflicts = []
    for (domain, op_type), body_of in found.items():
        if not any(body_of.values()):
            continue
        _detach(model, (domain, op_type), body_of)
        distinct, merged = _merged(body_of)
        if merged is None:  # declared sizes can shape a body, so those for any size may have more in common
            body_of = {node: body_or_none(bodies.for_any_size, node, catalog) for node in body_of}
            distinct, merged = _merged(body_of)
        if merged is None:
            conflicts.append(f"{domain}::{op_type}")
        elif domain:  # a function cannot be in the default domain
            positions = {body: position for position, body in enumerate(distinct)}
            _attach(model, distinct[0].operators[0], merged, {node: positions[body] for node, body in body_of.items()})
    return conflicts


def _merged(body_of: dict[ir.Node, Body | None]) -> tuple[list[Any], Merged | None]:
    """The distinct bodies, and the one that serves for them all."""
    distinct: list[Any] = list(dict.fromkeys(body_of.values()))
    return distinct, _shared(distinct) if all(distinct) else None


def _shared(bodies: Sequence[Body]) -> Merged | None:
    """Equal bodies need no merging, and so may hold what it refuses."""
    texts = (ir.serde.serialize_graph(body.graph).SerializeToString(deterministic=True) for body in bodies)
    first = next(texts)
    return Merged(bodies[0].graph, []) if all(text == first for text in texts) else merge(bodies)


def _detach(model: ir.Model, name: Name, nodes: Collection[ir.Node]) -> None:
    for identifier in [identifier for identifier in model.functions if identifier[:2] == name]:
        del model.functions[identifier]
    for node in nodes:
        node.overload = ""
        for added in [word for word in node.attributes if word.startswith(FOR_FUNCTION)]:
            del node.attributes[added]


def _attach(model: ir.Model, operator: AnyOperator, merged: Merged, calls: dict[ir.Node, int]) -> None:
    """``calls`` has each node, with the position of its body among those that were merged."""
    schema = operator.schema
    names = [found.stored_as for found in schema.attributes]
    for blank in merged.blanks:
        wanted = {node: blank.values[position] for node, position in calls.items()}
        if not _fill_from_own_attribute(blank, wanted, operator):
            names.append(added := f"{FOR_FUNCTION}{len(names) - len(schema.attributes)}")
            blank.node.attributes.add(ir.RefAttr(blank.values[0].name, added, blank.values[0].type))
            for node, attribute in wanted.items():
                node.attributes.add(ir.Attr(added, attribute.type, attribute.value))
    declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in names]
    function = ir.Function(schema.domain, schema.op_type, graph=merged.graph, attributes=declared)
    model.functions[function.identifier()] = function
    model.ir_version = max(model.ir_version, FIRST_IR_WITH_FUNCTIONS)
    for domain, opset in function.opset_imports.items():
        function.opset_imports[domain] = model.opset_imports.setdefault(domain, opset)


def _fill_from_own_attribute(blank: Blank, wanted: dict[ir.Node, ir.Attr], operator: AnyOperator) -> bool:
    """Refer to an attribute of the operator, if one has exactly the wanted value on every node."""
    for definition in operator.schema.attributes:
        name, default = definition.stored_as, _written_default(definition)
        given: dict[ir.Node, Any] = {node: node.attributes.get(name, default) for node in wanted}
        if any(attribute is None for attribute in given.values()):
            continue
        kinds = {attribute.type for attribute in given.values()}
        if all(_is_same(given[node], wanted[node]) for node in wanted):
            blank.node.attributes.add(ir.RefAttr(blank.values[0].name, name, blank.values[0].type))
        elif len(kinds) == 1 and _takes_a_cast(blank) and all(_casts_to(given[node], wanted[node]) for node in wanted):
            _read_number(blank.node, name, kinds.pop(), blank.values[0].value.dtype)
        else:
            continue
        for node, attribute in given.items():  # functions have defaults only from IR version 9
            node.attributes.add(attribute)
        return True
    return False


def _written_default(definition: Any) -> ir.Attr | None:
    """None if there is no default, or if writing it into a node would round it."""
    if definition.default is None:
        return None
    attribute = operator_attribute(definition, definition.default)
    return attribute if np.array_equal(plain(attribute.value), definition.default) else None


def _is_same(given: ir.Attr, wanted: ir.Attr) -> bool:
    first, second = (ir.serde.serialize_attribute(ir.Attr("", found.type, found.value)) for found in (given, wanted))
    return first.SerializeToString() == second.SerializeToString()


def _takes_a_cast(blank: Blank) -> bool:
    """Whether it is a Constant of one type, which a number can become."""
    graph = blank.node.graph
    assert graph is not None
    if blank.node.op_type != "Constant" or blank.values[0].type is not ir.AttributeType.TENSOR:
        return False
    dtypes = {attribute.value.dtype.numpy() for attribute in blank.values}
    return graph.opset_imports[""] >= _FIRST_OPSET_WITH_THOSE and len(dtypes) == 1 and dtypes.pop() in _CAST_EXACTLY


def _casts_to(given: ir.Attr, wanted: ir.Attr) -> bool:
    array = wanted.value.numpy()
    if given.type not in _NUMBER_CONSTANTS or array.ndim or array.item() != given.value:
        return False
    return bool(np.signbit(array) == np.signbit(given.value))


def _read_number(constant: ir.Node, name: str, kind: ir.AttributeType, dtype: ir.DataType) -> None:
    """Make an empty Constant node give the number in an attribute, as ``dtype``."""
    constant.attributes.add(ir.RefAttr(_NUMBER_CONSTANTS[kind], name, kind))
    if dtype == (ir.DataType.INT64 if kind is ir.AttributeType.INT else ir.DataType.FLOAT):
        return
    cast = ir.Node("", "Cast", [None], [ir.AttrInt64("to", dtype)], name=f"{constant.name}_cast")
    cast.outputs[0].name = f"{cast.name}:0"
    constant.outputs[0].replace_all_uses_with(cast.outputs[0], replace_graph_outputs=True)
    cast.replace_input_with(0, constant.outputs[0])
    constant.append(cast)
