"""The step of opening that gives fixed slots to the nodes of operators whose outputs differ from node to node."""

import contextlib
import dataclasses
from collections.abc import Iterator

from ort_lite._base.errors import LoadError
from ort_lite._base.node_signature import ANY_NAME, PATTERN, NodeSignature
from ort_lite._base.source import Source, graphs_in
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite._custom_ops.output_types import NEEDS_A_SESSION, PerNodeOperator
from ort_lite._session.draft import Draft, StandIn


def fix_slots(draft: Draft) -> Draft:
    operators = [operator for operator in draft.operators if isinstance(operator, PerNodeOperator)]
    if not any(_may_occur(operator, draft.source) for operator in operators):
        return draft
    source = draft.source
    if not source.is_in_runtime_format():
        from ort_lite.graphs._rewrites.typed_domains import move_to_signatures

        source = move_to_signatures(source)
    added = dict(_with_fixed_slots(source, operators))
    return dataclasses.replace(
        draft, source=source, operators=(*draft.operators, *added), stand_ins={**draft.stand_ins, **added}
    )


def refuse_for_other_sessions(source: Source, defined: list[AnyOperator]) -> None:
    """``register`` cannot change the model. Without one, the refusal comes when the runtime meets the node."""
    operators = [found for found in defined if isinstance(found, PerNodeOperator) and _may_occur(found, source)]
    for graph in graphs_in(source.parse()) if operators else ():
        for node in graph.node:
            if any(operator.serves(node.domain, node.op_type) for operator in operators):
                raise LoadError(f"{node.domain}::{node.op_type}: {NEEDS_A_SESSION}")


def _may_occur(operator: PerNodeOperator, source: Source) -> bool:
    words = {operator.schema.domain, operator.schema.op_type} - {"", ANY_NAME}
    return all(source.mentions([word]) for word in words)


def _with_fixed_slots(source: Source, operators: list[PerNodeOperator]) -> Iterator[tuple[AnyOperator, StandIn]]:
    """A model that the runtime saved imports every domain that its process had, so some may fit no operator."""
    named_first = sorted(operators, key=lambda operator: operator.schema.op_type == ANY_NAME)
    for domain in sorted(source.find_all(PATTERN)):
        with contextlib.suppress(TypeError, ValueError):
            signature = NodeSignature.from_domain(domain)
            serving = [operator for operator in named_first if operator.serves(signature.domain, signature.op_type)]
            if serving:
                yield serving[0].with_fixed_slots(signature), StandIn(signature.domain, "numpy")
