"""Adds other projects' operators to a session whose model the runtime has refused for want of one."""

import dataclasses
from collections.abc import Iterable

import onnxruntime

from ort_lite._base import runtime_errors
from ort_lite._base.domains import alias_for, aliased_by, moved
from ort_lite._base.source import Source
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite._host.bridge import library
from ort_lite._session.draft import Draft
from ort_lite._session.outline import Outline


def extended(error: Exception, draft: Draft, options: onnxruntime.SessionOptions | None) -> Draft | None:
    """The draft with the model's operators of the domain that the error is about, or None if that adds nothing."""
    if (registered_as := _domain_lacking_one(error)) is None:
        return None
    original = aliased_by(registered_as)  # in a model that the runtime saved
    domain = registered_as if original is None else original
    if not (added := _mentioned(draft.source, domain, draft.operators)):
        return None
    draft = _lowered(draft, added)
    aliases = dict(draft.aliases)
    if original is not None:
        aliases[domain] = registered_as
    elif options and library.has_any(options, [domain, moved(domain)]):
        # Options cannot add to a domain that they have, so the nodes move to one that is named for its operators.
        aliases[domain] = alias_for(domain, (operator.schema.op_type for operator in (*draft.operators, *added)))
    return dataclasses.replace(draft, operators=(*draft.operators, *added), aliases=aliases)


def _lowered(draft: Draft, operators: list[AnyOperator]) -> Draft:
    """Nodes that are fastest as their standard forms become those. Any that cannot will run its body."""
    from ort_lite.ops import _foreign

    schemas = (operator.schema for operator in operators)
    names = [schema.key for schema in schemas if _foreign.names_in(schema.domain)[schema.op_type].is_lowered]
    if not names or draft.source.is_in_runtime_format():
        return draft
    from ort_lite.graphs._repair.recovery import lowered

    source, records = lowered(draft.source, names)
    return dataclasses.replace(draft, source=source, repaired=(*draft.repaired, *records))


def _domain_lacking_one(error: Exception) -> str | None:
    from ort_lite.ops import _foreign

    if missing := runtime_errors.unregistered_operator(error):
        domain, op_type = missing
        return domain if op_type in _foreign.names_in(domain) or aliased_by(domain) is not None else None
    if any(runtime_errors.lacks_a_kernel_for(error, op_type) for op_type in _foreign.names_in(_foreign.MICROSOFT)):
        return _foreign.MICROSOFT
    # The default domain has other errors, since the runtime checks it against schemas, and has one for a name here.
    return "" if any(runtime_errors.may_be_about(error, op_type) for op_type in _foreign.names_in("")) else None


def _mentioned(source: Source, domain: str, defined: Iterable[AnyOperator]) -> list[AnyOperator]:
    """The model is searched and not parsed, which would import onnx."""
    from ort_lite.ops import _foreign

    taken = {operator.schema.op_type for operator in defined if operator.schema.domain == domain}
    found = [
        _foreign.load(domain, op_type)
        for op_type, name in _foreign.names_in(domain).items()
        if op_type not in taken
        and name.only_without is None  # registering it would take the runtime's own nodes too
        and source.mentions([op_type])
        and (name.only_where is None or source.mentions([name.only_where[1]]))
    ]
    library.unlisted.update(found)
    return found


def needed_by(source: Source, outline: Outline, defined: list[AnyOperator]) -> list[AnyOperator]:
    """For options that serve a model which other code opens."""
    used = outline.nodes.keys() - outline.functions
    found = (operator for domain in {domain for domain, _ in used} for operator in _mentioned(source, domain, defined))
    return [operator for operator in found if operator.schema.key in used]
