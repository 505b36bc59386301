"""Looks operators up by a node's name and types, and asks them for its outputs."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx

import ort_lite
from ort_lite import TensorSpec
from ort_lite._base.schema import ANY_NAME
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.values import key_of
from ort_lite.ops import _foreign


class Catalog:
    """The registered operators, as they were when this was made, and other projects' once a node asks for them."""

    def __init__(self) -> None:
        self.by_name: dict[tuple[str, str], list[AnyOperator]] = {}
        self._inferred: dict[Any, list[TensorSpec]] = {}
        for operator in ort_lite.operators():
            self.by_name.setdefault(operator.schema.key, []).append(operator)
        self._defined = set(self.by_name)

    def __contains__(self, node: Any) -> bool:
        key = node.domain, node.op_type
        if key not in self._defined and (node.domain, ANY_NAME) in self._defined:
            whole_domain: Any = self.by_name[node.domain, ANY_NAME][0]
            self.by_name[key] = [whole_domain.named(node.op_type)]
            self._defined.add(key)
        if key in self._defined:
            return True
        name = _foreign.names_in(node.domain).get(node.op_type)
        if name is None or (name.only_where and not _has_text(node, *name.only_where)):
            return False
        if name.only_without is not None and not _lacks_input(node, name.only_without):
            return False
        if key not in self.by_name:
            self.by_name[key] = [_foreign.load(*key)]
        return True

    def is_registered(self, domain: str, op_type: str) -> bool:
        """Whether a session gives the runtime an operator of this name, once a node has asked for it."""
        if (domain, op_type) in self._defined:
            return True
        return (domain, op_type) in self.by_name and _foreign.names_in(domain)[op_type].only_without is None

    def is_lowered(self, domain: str, op_type: str) -> bool:
        """Whether a session puts the standard form of this operator, which the catalog has, in its place."""
        return (domain, op_type) not in self._defined and _foreign.names_in(domain)[op_type].is_lowered

    def find(self, node: Any, specs: list[TensorSpec | None]) -> AnyOperator:
        """Among several of one name, the one that takes these types."""
        candidates = self.by_name[node.domain, node.op_type]
        for operator in candidates:
            pairs = zip(specs, operator.schema.inputs, strict=False)
            if all(spec is None or slot.allows(spec.dtype) for spec, slot in pairs):
                return operator
        return candidates[0]

    def infer(
        self, operator: AnyOperator, specs: Sequence[TensorSpec | None], attributes: Mapping[str, Any], count: int
    ) -> list[TensorSpec]:
        """``operator.infer``, remembered: a large model repeats the same few nodes."""
        key = operator, key_of(specs, attributes), count
        if key not in self._inferred:
            self._inferred[key] = operator.infer(specs, attributes, count)
        return self._inferred[key]

    def suggestion(self, domain: str, op_type: str, would_load: Callable[[str, str], bool]) -> str:
        """Near matches among the operators that would load, by domain and name, as a suffix for a message."""
        foreign = ((known, name.op_type) for name in _foreign.NAMES for known in name.domains or ())
        spellings: dict[str, list[tuple[str, str]]] = {}
        for known in sorted({*self.by_name, *foreign, *runtime.known_operators()} - {(domain, op_type)}):
            spellings.setdefault(known[1].lower(), []).append(known)
        near = (
            known
            for name in difflib.get_close_matches(op_type.lower(), spellings, 2, 0.75)
            for known in spellings[name]
        )
        close = ["::".join(filter(None, known)) for known in near if would_load(*known)]
        return f"; did you mean {' or '.join(close[:3])}?" if close else ""


def _lacks_input(node: Any, position: int) -> bool:
    """A node that is yet to be built has no inputs to go by, and is taken for the ordinary kind."""
    inputs = node.input if isinstance(node, onnx.NodeProto) else getattr(node, "inputs", None)
    return inputs is not None and not any(inputs[position : position + 1])


def _has_text(node: Any, name: str, value: str) -> bool:
    """A node that is yet to be built has no attributes to go by."""
    if isinstance(node, onnx.NodeProto):
        return any((found.name, found.s) == (name, value.encode()) for found in node.attribute)
    return not hasattr(node, "attributes") or getattr(node.attributes.get(name), "value", None) == value
