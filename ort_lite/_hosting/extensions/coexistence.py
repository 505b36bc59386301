"""Lets the bridge and onnxruntime-extensions' library serve one model.

Two libraries cannot share a domain, and that one claims its own and that of each of its Python
declarations. So the nodes that the bridge serves there move to an alias, in memory.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import onnxruntime

from ort_lite._base.source import Source, graphs_in
from ort_lite._defining.declarations import CONTRIB_DOMAIN, foreign_operators
from ort_lite._defining.operator import AnyOperator

LIBRARY_DOMAINS = frozenset({CONTRIB_DOMAIN, "com.microsoft.extensions"})

_registered: weakref.WeakSet[Any] = weakref.WeakSet()


def move_contested_nodes(source: Source, operators: Sequence[AnyOperator]) -> tuple[Source, Callable[[str], str]]:
    """Returns the model to open, and the domain under which to register each domain's operators."""
    if source.is_in_runtime_format():  # which cannot be rewritten
        return source, str
    contested = LIBRARY_DOMAINS | {operator.schema.domain for operator in foreign_operators()}

    def rename(domain: str) -> str:
        return f"ort_lite.moved.{domain}" if domain in contested else domain

    schemas = (operator.schema for operator in operators)
    moving = {(schema.domain, schema.op_type) for schema in schemas if schema.domain in contested}
    if not moving or not source.mentions({op_type for _, op_type in moving}):
        return source, rename
    model = source.parse()
    nodes = [node for graph in graphs_in(model) for node in graph.node if (node.domain, node.op_type) in moving]
    for alias in {rename(node.domain) for node in nodes}:
        for importer in (model, *model.functions):
            importer.opset_import.add(domain=alias, version=1)
    for node in nodes:
        node.domain = rename(node.domain)
    return source.replaced_by(model) if nodes else source, rename


def register_extensions(options: onnxruntime.SessionOptions) -> None:
    import onnxruntime_extensions

    if options not in _registered:
        options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
        _registered.add(options)
