"""Looks operators up by a node's name and types, and asks them for its outputs."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import ort_lite
from ort_lite import TensorSpec
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.values import AnyOperator, key_of


class Catalog:
    """The registered operators, as they were when this was made."""

    def __init__(self) -> None:
        self.by_name: dict[tuple[str, str], list[AnyOperator]] = {}
        self._inferred: dict[Any, list[TensorSpec]] = {}
        for operator in ort_lite.operators():
            self.by_name.setdefault((operator.schema.domain, operator.schema.op_type), []).append(operator)

    def __contains__(self, node: Any) -> bool:
        return (node.domain, node.op_type) in self.by_name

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

    def suggestion(self, domain: str, op_type: str) -> str:
        """Near matches among all operators, as a suffix for a message."""
        titles: dict[str, list[str]] = {}
        for known_domain, name in sorted({*self.by_name, *runtime.known_operators()} - {(domain, op_type)}):
            titles.setdefault(name.lower(), []).append(f"{known_domain}::{name}" if known_domain else name)
        names = difflib.get_close_matches(op_type.lower(), titles, 2, 0.75)
        close = [title for name in names for title in titles[name]]
        return f"; did you mean {' or '.join(close[:3])}?" if close else ""
