"""Repairs all of a model's standard nodes. A model has one opset, so the best for all of them is chosen."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from ort_lite._base.opsets import NEWEST_OPSET, OLDEST_OPSET, OLDEST_WRITTEN_OPSET
from ort_lite.graphs._builder.standard_forms import Body
from ort_lite.graphs._definitions import versions
from ort_lite.graphs._definitions.calls import Call, Tier, Unrepairable
from ort_lite.graphs._definitions.upgrades import next_upgrade
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import (
    INFERRED,
    constant_of,
    declare,
    has_subgraph,
    set_type,
    spec_from,
    type_of,
)
from ort_lite.graphs._repair import casts, integers
from ort_lite.graphs._repair.changes import Changes, Stranded
from ort_lite.graphs._repair.declarations import forget_inner_shapes
from ort_lite.graphs._repair.node_repair import NodeRepair
from ort_lite.graphs._repair.verdicts import NodeVersions, verdict_on_control_flow


class _Replacement(NamedTuple):
    body: Body | None  # None if the node stays as it is
    tier: Tier
    note: str


@dataclass
class OpsetPlan:
    """What becomes of each node if the model takes this opset."""

    opset: int
    repairs: dict[ir.Node, _Replacement] = field(default_factory=dict)
    inexpressible: dict[ir.Node, str] = field(default_factory=dict)  # at this opset, each with the reason
    types: dict[ir.Value, onnx.TypeProto] = field(default_factory=dict)  # that inference gives only at this opset

    def tier_of(self, node: ir.Node) -> Tier:
        return self.repairs[node].tier if node in self.repairs else Tier.NONE

    def at(self, tier: Tier) -> set[ir.Node]:
        nodes = {node for node, repair in self.repairs.items() if repair.tier == tier}
        return nodes | self.inexpressible.keys() if tier == Tier.NONE else nodes


class Planner:
    """``with_own_kernels`` is for a session, which can also serve a node that the model's opset cannot express.

    ``rewritten`` has the nodes that an earlier step made, or gave other types. A repair answers for their kernels too.
    """

    def __init__(self, document: Document, with_own_kernels: bool, rewritten: Collection[ir.Node] = ()) -> None:
        self._document, self._with_own_kernels = document, with_own_kernels
        self._versions = NodeVersions(document)
        unreliable = (node for node, call in self._versions.calls.items() if integers.is_unreliable(call))
        self._to_repair = {*self._versions.refused, *(node for node in unreliable if node in rewritten)}
        self._obstacles: dict[ir.Node, str] = {}  # to the other opsets that were tried

    def best_plan(self) -> OpsetPlan:
        own = self._document.opset
        first = self.plan_at(runtime.usable_opset("", own))
        plans = [first, *map(self.plan_at, self._other_opsets(first))]
        self._obstacles = {
            node: reason
            for plan in plans
            for node, reason in plan.inexpressible.items()
            if node not in first.inexpressible
        }
        plans = [plan for plan in plans if plan.at(Tier.NONE) <= first.at(Tier.NONE) and self.is_possible(plan)]

        def cost(plan: OpsetPlan) -> tuple[int, ...]:
            counts = (len(plan.at(tier)) for tier in (Tier.NONE, Tier.BODY, Tier.CASTS))
            return *counts, len(plan.inexpressible), abs(plan.opset - first.opset)

        return min(plans, key=cost) if plans else self.plan_at(own)

    def is_possible(self, plan: OpsetPlan) -> bool:
        """In a file, a node that stays as it is must keep its meaning."""
        return self._with_own_kernels or plan.opset == self._document.opset or not plan.inexpressible

    def _other_opsets(self, first: OpsetPlan) -> list[int]:
        """Those at which a node that has no kernel now does better."""
        wanting = first.at(Tier.CASTS) | first.at(Tier.BODY) | first.at(Tier.NONE)
        kinds = {self._kind_of(node): node for node in self._versions.calls if node in wanting and not node.domain}
        useful = set()
        for node in kinds.values():
            nearest: dict[Tier, int] = {}
            for opset in _opsets_to_try(node.op_type, first.opset):
                nearest.setdefault(self.plan_at(opset, [node]).tier_of(node), opset)
            useful |= {opset for tier, opset in nearest.items() if tier < first.tier_of(node)}
        if wanting and first.opset < OLDEST_OPSET:  # where types are too little known to judge one node
            useful.add(OLDEST_OPSET)
        return sorted(useful)

    def _kind_of(self, node: ir.Node) -> object:
        call, types = self._versions.calls[node], [type_of(value) for value in node.inputs]
        return self._document.prober.key(call.to_proto(), types), call.opset

    def plan_at(self, opset: int, nodes: Iterable[ir.Node] | None = None) -> OpsetPlan:
        plan, prober = OpsetPlan(opset, inexpressible=dict(self._versions.unclear)), self._document.prober.at(opset)
        for node in self._versions.calls if nodes is None else nodes:
            if not self._is_affected(node, opset):
                continue
            writer = NodeRepair(prober, self._with_own_kernels, keeps_kernel=node not in self._to_repair)
            try:
                plan.repairs[node] = self._repair(node, plan, writer)
            except Unrepairable as reason:
                plan.inexpressible[node] = str(reason)
        return plan

    def _is_affected(self, node: ir.Node, opset: int) -> bool:
        own = self._document.opset
        if node in self._to_repair:
            return True
        if node.domain or node.op_type == "Constant" or opset == own:
            return False
        is_unknown = own > onnx.defs.onnx_opset_version()  # so no change can be ruled out
        is_changed = versions.changes_between(node.op_type, own, opset) or runtime.is_deprecated(node.op_type, opset)
        return bool(is_changed or is_unknown or own < OLDEST_OPSET)

    def _repair(self, node: ir.Node, plan: OpsetPlan, writer: NodeRepair) -> _Replacement:
        call = self._versions.calls[node]
        if not node.domain and has_subgraph(node):
            if next_upgrade(call, plan.opset):
                raise Unrepairable(f"it has no equal at opset {plan.opset}")
            verdict = verdict_on_control_flow(node, versions.restamped(call, plan.opset))
            return _Replacement(None, Tier.NONE if verdict.reason else Tier.KERNEL, f"at opset {plan.opset}")
        parameters = [_parameter(value, plan) for value in node.inputs]
        results = writer.write(
            call.at(call.opset, [value and own for value, own in zip(node.inputs, parameters, strict=True)])
        )
        for position, value in enumerate(results):
            if value.producer() is None or value in results[:position]:
                results[position] = writer.add(Call("", "Identity", plan.opset, [value], {}))[0]
        if self._document.opset < OLDEST_OPSET:
            plan.types.update(
                (old, found) for old, new in zip(node.outputs, results, strict=False) if (found := type_of(new))
            )
        note = ", ".join(writer.notes) or _form_of(node, writer)
        if _is_the_same(node, writer.nodes):
            return _Replacement(None, writer.tier, note)
        _declare_results_of_own_kernels(writer.nodes)
        types = {value: type_of(value) for made in writer.nodes for value in made.outputs}
        return _Replacement(Body(ir.Graph(parameters, results, nodes=writer.nodes), types, []), writer.tier, note)

    def carry_out(self, plan: OpsetPlan, changes: Changes) -> None:
        document = self._document
        changes.obstacles.update(self._obstacles)
        for value, found in plan.types.items():
            set_type(value, found)
        for node, repair in plan.repairs.items():
            verdict = self._versions.refused.get(node) if repair.tier != Tier.NONE else None
            made = [] if repair.body is None else repair.body.replace(node, document)
            if made or verdict:
                changes.of_node(node, repair.note, verdict, made)
        for node, reason in plan.inexpressible.items():
            opset = self._versions.calls[node].opset if node in self._versions.calls else None
            changes.stranded[node] = Stranded(
                opset, reason, self._versions.refused.get(node) or runtime.Verdict("opset", reason)
            )
        document.remove_replaced()
        if any(made.op_type == "Shape" for made in changes.origins):
            forget_inner_shapes(document)  # the runtime would fold the new node to a declared shape, stale or not
        if plan.opset != document.opset:
            changes.of_opset(document.opset, plan.opset)
            document.set_opset("", plan.opset)
            document.model.functions.clear()  # they are written for the old opset


def _opsets_to_try(op_type: str, own: int) -> list[int]:
    """Nearest first: one for each version of the operator, and those from which a later step can do more."""
    changes = versions.changes_between(op_type, 0, NEWEST_OPSET)
    possible = range(max(own + 1, OLDEST_OPSET), runtime.usable_opset("", NEWEST_OPSET) + 1)
    newer = {*changes, OLDEST_OPSET, OLDEST_WRITTEN_OPSET, casts.FIRST_OPSET_WITH_BFLOAT16} & {*possible}
    older = {version - 1 for version in changes if versions.OLDEST_TARGET < version <= own}
    return sorted(newer | older, key=lambda opset: (abs(opset - own), opset))


def _parameter(value: ir.Value | None, plan: OpsetPlan) -> ir.Value:
    """A copy of the value, so that a plan leaves the model as it is."""
    copy = ir.Value()
    if value is not None:
        copy.meta[INFERRED] = plan.types.get(value) or type_of(value)
        copy.const_value = None if (array := constant_of(value)) is None else ir.tensor(array)
    return copy


def _is_the_same(node: ir.Node, made: list[ir.Node]) -> bool:
    if [found.op_identifier() for found in made] != [node.op_identifier()]:
        return False
    attributes: list[Any] = [
        {name: ir.serde.serialize_attribute(found) for name, found in side.attributes.items()} for side in (node, *made)
    ]
    return attributes[0] == attributes[1] and [*map(bool, node.inputs)] == [*map(bool, made[0].inputs)]


def _form_of(node: ir.Node, writer: NodeRepair) -> str:
    op_types = dict.fromkeys(made.op_type for made in writer.nodes if made.op_type != "Constant")
    form = "" if [*op_types] == [node.op_type] else f"as {', '.join(op_types)} "
    return f"{form}at opset {writer.opset}"


def _declare_results_of_own_kernels(nodes: Iterable[ir.Node]) -> None:
    """For the runtime, which cannot infer them."""
    for node in (node for node in nodes if (node.domain, node.op_type) not in runtime.known_operators()):
        for value in node.outputs:
            if spec := spec_from(type_of(value)):
                declare(value, spec)
