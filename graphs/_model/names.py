"""Names that nothing else in a model has, and renaming that respects the scopes of subgraphs."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, MutableMapping

import onnx

from ort_lite._base.source import subgraphs_in

Scope = MutableMapping[str, str]  # from the old name of each visible value to its new one


class Names:
    def __init__(self, taken: Iterable[str | None]) -> None:
        self._taken = set(taken)
        self._last_suffix = Counter[str]()

    def fresh(self, wanted: str) -> str:
        """``wanted`` if it is free, and otherwise ``wanted`` with a number."""
        name = wanted
        while name in self._taken:
            self._last_suffix[wanted] += 1
            name = f"{wanted}_{self._last_suffix[wanted]}"
        self._taken.add(name)
        return name


class Renamer:
    """Gives values names that occur nowhere in a graph or its subgraphs."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._names = Names(value_names(graph))

    def bind(self, names: Iterable[str], scope: Scope) -> None:
        scope.update({name: self._names.fresh(name) for name in dict.fromkeys(names) if name})

    def rename(self, node: onnx.NodeProto, scope: Scope) -> None:
        """Rename its inputs and outputs as ``scope`` says, and all that its subgraphs bind afresh."""
        node.input[:] = [scope.get(name, name) for name in node.input]
        node.output[:] = [scope.get(name, name) for name in node.output]
        for subgraph in subgraphs_in(node):
            self.rename_subgraph(subgraph, scope)

    def rename_subgraph(self, graph: onnx.GraphProto, outer: Scope) -> None:
        scope = ChainMap({}, outer)
        self.bind(_bound_names(graph), scope)
        for node in graph.node:
            self.rename(node, scope)
        sparse = [tensor.values for tensor in graph.sparse_initializer]
        of_values = [declared for declared in graph.value_info if scope.get(declared.name)]
        graph.ClearField("value_info")  # one of no value here could come to describe another
        graph.value_info.extend(of_values)
        for part in (graph.input, graph.output, graph.value_info, graph.initializer, sparse):
            for named in part:
                named.name = scope.get(named.name, named.name)


def _bound_names(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (found.name for found in (*graph.input, *graph.initializer))
    yield from (tensor.values.name for tensor in graph.sparse_initializer)
    yield from (name for node in graph.node for name in node.output)


def value_names(graph: onnx.GraphProto) -> Iterator[str]:
    yield from _bound_names(graph)
    yield from (declared.name for declared in (*graph.output, *graph.value_info))
    for node in graph.node:
        yield from node.input
        for subgraph in subgraphs_in(node):
            yield from value_names(subgraph)
