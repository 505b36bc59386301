"""Lets the bridge and onnxruntime-extensions' library serve one model.

Two libraries cannot share a domain, and that one claims its own and that of each of its Python
declarations. So the nodes that the bridge serves there move to an alias, in memory.
"""

import dataclasses

from ort_lite._base.dependencies import EXTENSION_DOMAINS, extensions_library
from ort_lite._base.domains import moved
from ort_lite._base.source import Source, graphs_in
from ort_lite._custom_ops.declarations import extensions_operators
from ort_lite._session.draft import Draft


def add_library(draft: Draft) -> Draft:
    return dataclasses.replace(draft, libraries=(*draft.libraries, extensions_library()))


def _contested_domains() -> frozenset[str]:
    return EXTENSION_DOMAINS | {operator.schema.domain for operator in extensions_operators()}


def keep_domains(draft: Draft) -> Draft:
    """For a model that cannot be rewritten, and was not saved with the aliases."""
    return dataclasses.replace(draft, aliases={domain: domain for domain in _contested_domains()})


def move_contested_nodes(draft: Draft) -> Draft:
    aliases = {domain: moved(domain) for domain in _contested_domains()} | dict(draft.aliases)
    moving = {operator.schema.key for operator in draft.operators if operator.schema.domain in aliases}
    source = draft.source
    if moving and not source.is_in_runtime_format() and source.mentions({op_type for _, op_type in moving}):
        source = _with_nodes_moved(source, moving, aliases)
    return dataclasses.replace(draft, source=source, aliases=aliases)


def _with_nodes_moved(source: Source, moving: set[tuple[str, str]], aliases: dict[str, str]) -> Source:
    model = source.parse()
    nodes = [node for graph in graphs_in(model) for node in graph.node if (node.domain, node.op_type) in moving]
    for alias in {aliases[node.domain] for node in nodes}:
        for importer in (model, *model.functions):
            importer.opset_import.add(domain=alias, version=1)
    for node in nodes:
        node.domain = aliases[node.domain]
    return source.replaced_by(model) if nodes else source
