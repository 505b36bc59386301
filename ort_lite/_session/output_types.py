"""The step of opening that gives fixed slots to the nodes of operators whose outputs differ from node to node."""

import contextlib
import dataclasses
from collections.abc import Iterator

from ort_lite._base.domains import TYPED_DOMAIN, signatures_in
from ort_lite._base.errors import LoadError
from ort_lite._base.schema import ANY_NAME
from ort_lite._base.source import Source
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite._custom_ops.output_types import NEEDS_A_SESSION, PerNodeOperator
from ort_lite._session.draft import Draft, ShownAs
from ort_lite._session.outline import Outline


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
        draft, source=source, operators=(*draft.operators, *added), shown_as={**draft.shown_as, **added}
    )


def refuse_for_other_sessions(outline: Outline, defined: list[AnyOperator]) -> None:
    """``register`` cannot change the model. Without one, the refusal comes when the runtime meets the node."""
    for domain, op_type in outline.nodes:
        if any(isinstance(operator, PerNodeOperator) and operator.serves(domain, op_type) for operator in defined):
            raise LoadError(f"{domain}::{op_type}: {NEEDS_A_SESSION}")


def _may_occur(operator: PerNodeOperator, source: Source) -> bool:
    words = {operator.schema.domain, operator.schema.op_type} - {"", ANY_NAME}
    return all(source.mentions([word]) for word in words)


def _with_fixed_slots(source: Source, operators: list[PerNodeOperator]) -> Iterator[tuple[AnyOperator, ShownAs]]:
    """A model that the runtime saved imports every domain that its process had, so some may fit no operator."""
    named_first = sorted(operators, key=lambda operator: operator.schema.op_type == ANY_NAME)
    for signature in signatures_in(source, TYPED_DOMAIN):
        if serving := [operator for operator in named_first if operator.serves(signature.domain, signature.op_type)]:
            with contextlib.suppress(TypeError, ValueError):
                yield serving[0].with_fixed_slots(signature), ShownAs(signature.domain, "numpy")
