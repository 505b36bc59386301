"""Registers the bridge, with a set of operators, into a SessionOptions."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import onnxruntime

from ort_lite import _bridge
from ort_lite._custom_ops import registry
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite._host.bridge.encoding import describe
from ort_lite._host.host import Served

_descriptions: weakref.WeakKeyDictionary[Served, dict[str, bytes]] = weakref.WeakKeyDictionary()
_registered: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()
# The runtime keeps raw pointers to these, so they stay. A new body with the same signature adds nothing.
_native_operators: dict[bytes, int] = {}
_native_domains: dict[tuple[bytes, ...], list[int]] = {}
_lock = threading.RLock()
staged: list[list[int]] = []
unlisted: set[AnyOperator] = set()  # operators that options may hold although the registry lacks them


def description_of(operator: Served, domain: str) -> bytes:
    known = _descriptions.setdefault(operator, {})
    if domain not in known:
        known[domain] = describe(operator.schema, domain)
    return known[domain]


def operator_described_by(description: bytes) -> AnyOperator:
    """For a session that other code opens. An unlisted operator counts unless the user has defined its name since."""
    defined = registry.operators()
    for operator in defined:
        if description_of(operator, operator.schema.domain) == description:
            return operator
    titles = {operator.schema.title for operator in defined}
    for operator in unlisted.copy():
        if operator.schema.title not in titles and description in list(_descriptions.get(operator, {}).values()):
            return operator
    raise TypeError("the operator got another signature after these SessionOptions were used; make new ones")


def register(
    options: onnxruntime.SessionOptions, operators: Iterable[Served], aliases: Mapping[str, str]
) -> dict[bytes, Served]:
    """Add the domains that the options lack: the runtime refuses a domain twice, and removes none.

    A domain in ``aliases`` is registered under that other name.
    Returns the operators by their descriptions, which is how the bridge's callbacks name them.
    """
    domains: defaultdict[str, dict[bytes, Served]] = defaultdict(dict)
    with _lock:
        for operator in operators:
            domain = aliases.get(operator.schema.domain, operator.schema.domain)
            domains[domain][description_of(operator, domain)] = operator
        present = _registered.setdefault(options, set())
        staged[:] = [_native_domain(tuple(domains[domain])) for domain in domains if domain not in present]
        if staged:
            options.register_custom_ops_library(_bridge.__file__)
        staged.clear()
        present.update(domains)
    return {description: operator for domain in domains.values() for description, operator in domain.items()}


def has_any(options: onnxruntime.SessionOptions, domains: Iterable[str]) -> bool:
    return not _registered.get(options, set()).isdisjoint(domains)


def _native_domain(descriptions: tuple[bytes, ...]) -> list[int]:
    for description in descriptions:
        if description not in _native_operators:
            _native_operators[description] = _bridge.define(description, description)
    return _native_domains.setdefault(descriptions, [0, *map(_native_operators.__getitem__, descriptions)])
