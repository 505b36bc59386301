"""Finds sets of nodes that can each become one node without making a cycle."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ort_lite.graphs._fusion.outliner import Facts, OutlinedFunction, outline
from ort_lite.graphs._model.values import standard, subgraphs_of

_MOST_WORK = 64  # nodes in a region, besides the free ones; a larger one is slow to compile and seldom repeats


@dataclass(frozen=True)
class Candidate:
    work: list[ir.Node]  # the nodes that it replaces
    outline: OutlinedFunction


def groups(facts: Facts, nodes: Sequence[ir.Node], fusing: Collection[ir.Node]) -> list[list[ir.Node]]:
    """``nodes`` are of one graph, in order. Those that are in ``fusing`` are shared out.

    A node's stage counts the nodes that stay outside on the longest way to it. So no way between two nodes
    of one stage leads through such a node, and neighbours of one stage can always join.
    """
    stages: dict[ir.Node, int] = {}
    for node in nodes:
        before = [stages[found] + (found not in fusing) for found in _predecessors(node) if found in stages]
        stages[node] = max(before, default=0)
    joined = _joined_to_their_readers(_connected([node for node in nodes if node in fusing], stages))
    return [part for group in joined for part in _within_limit(facts, sorted(group, key=facts.positions.__getitem__))]


def _predecessors(node: ir.Node) -> Iterator[ir.Node]:
    yield from node.predecessors()
    for subgraph in subgraphs_of(node):
        for inner in subgraph:
            yield from _predecessors(inner)


def _connected(nodes: Sequence[ir.Node], stages: dict[ir.Node, int]) -> list[list[ir.Node]]:
    unseen, found = set(nodes), []
    for first in nodes:
        if first not in unseen:
            continue
        unseen.remove(first)
        group = [first]
        for node in group:  # grows
            for neighbour in (*node.predecessors(), *node.successors()):
                if neighbour in unseen and stages[neighbour] == stages[node]:
                    unseen.remove(neighbour)
                    group.append(neighbour)
        found.append(group)
    return sorted(found, key=lambda group: stages[group[0]])


def _joined_to_their_readers(found: list[list[ir.Node]]) -> list[list[ir.Node]]:
    """A group that only one other reads can wait for it, as the branches before a Concat can."""
    group_of = {node: position for position, group in enumerate(found) for node in group}
    for position in reversed(range(len(found))):
        group = found[position]
        readers = {group_of.get(reader) for node in group for reader in node.successors()} - {position}
        is_output = any(value.is_graph_output() for node in group for value in node.outputs)
        if len(readers) == 1 and not is_output and (reader := readers.pop()) is not None:
            group_of.update(dict.fromkeys(group, reader))
            found[reader], found[position] = found[reader] + group, []
    return [group for group in found if group]


def _within_limit(facts: Facts, group: list[ir.Node]) -> Iterator[list[ir.Node]]:
    """A run of consecutive nodes makes no cycle either."""
    runs, work = defaultdict[int, list[ir.Node]](list), 0
    for node in group:
        runs[work // _MOST_WORK].append(node)
        work += not facts.is_free(node)
    for run in runs.values():
        for part in _connected(run, dict.fromkeys(run, 0)):
            yield sorted(part, key=facts.positions.__getitem__)


def candidate_for(facts: Facts, group: Sequence[ir.Node]) -> Candidate | None:
    """None if it does no work whose result is used."""
    work = [node for node in group if not facts.is_free(node)]
    inside = set(work)
    for node in group:
        if not inside.isdisjoint(node.predecessors()):
            inside.add(node)
    derived = inside.difference(work)
    needed = _needed_outside(group, derived, inside)
    shapes = [
        node
        for node in group
        if node in derived and standard(node, "Shape") and node.outputs[0] in needed and node.inputs[0] not in needed
    ]
    outputs = [value for node in (*work, *shapes) for value in node.outputs if value in needed]
    if not work or not outputs:
        return None
    return Candidate([*work, *shapes], outline(facts, {*work, *shapes}, outputs, derived))


def _needed_outside(group: Sequence[ir.Node], derived: set[ir.Node], inside: set[ir.Node]) -> set[ir.Value]:
    """A free node whose result is needed stays outside, and so needs its own inputs. A Shape node moves in."""
    needed: set[ir.Value] = set()
    for node in reversed(group):
        for value in node.outputs:
            if value.is_graph_output() or any(use.node not in inside for use in value.uses()):
                needed.add(value)
        if node in derived and not standard(node, "Shape") and not needed.isdisjoint(node.outputs):
            needed.update(value for value in node.inputs if value is not None)
    return needed
