"""The operators that new sessions get."""

import functools
import importlib.metadata
import threading
import warnings

from ort_lite._custom_ops import declarations
from ort_lite._custom_ops.operator import AnyOperator

Registry = dict[tuple[str, str], tuple[AnyOperator, ...]]

_UNLISTED_DOMAIN = "ort_lite.foreign"  # of other projects' operators, which a session adds if its model needs them

_lock = threading.RLock()
_registry: Registry = {}


def add(operator: AnyOperator) -> None:
    if operator.schema.domain != _UNLISTED_DOMAIN:
        with _lock:
            _add_to(_registry, operator)


def _add_to(registry: Registry, operator: AnyOperator) -> None:
    key = operator.schema.key
    siblings = [other for other in registry.get(key, ()) if declarations.are_overloads(operator, other)]
    registry[key] = (*siblings, operator)


@functools.cache
def _load_entry_points() -> None:
    for entry_point in importlib.metadata.entry_points(group="ort_lite.ops"):
        try:
            entry_point.load()
        except Exception as error:  # one broken package must not take the others' operators with it
            warnings.warn(f"the operators in {entry_point.value} did not load: {error!r}", stacklevel=2)


def operators() -> list[AnyOperator]:
    """Every operator that a session opened now would have.

    Those are the ones made with ``onnx_op``, ours or onnxruntime-extensions', and those of installed
    packages that name a module in the entry-point group ``ort_lite.ops``.
    """
    _load_entry_points()
    merged: Registry = {}
    for operator in declarations.extensions_operators():
        _add_to(merged, operator)
    with _lock:
        merged.update(_registry)
    return [operator for group in merged.values() for operator in group]
