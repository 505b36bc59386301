"""Repairs all of a model's standard nodes. A model has one opset, so the best for all of them is chosen."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from ort_lite.graphs._building.bodies import Body
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.document import Document
from ort_lite.graphs._model.values import (
    INFERRED,
    constant_of,
    declare,
    label_of,
    nodes_of,
    set_type,
    spec_from,
    subgraphs_of,
    type_of,
)
from ort_lite.graphs._repairing import compiled, downgrades, versions
from ort_lite.graphs._repairing.calls import Call, Step, Unrepairable
from ort_lite.graphs._repairing.changes import Changes, Stranded
from ort_lite.graphs._repairing.nodes import NodeRepair, verdict_on

_FIRST_WITH_BFLOAT16 = 13


class _Repair(NamedTuple):
    body: Body | None  # None if the node stays as it is
    step: Step
    note: str


@dataclass
class Plan:
    opset: int
    repairs: dict[ir.Node, _Repair] = field(default_factory=dict)
    inexpressible: dict[ir.Node, str] = field(default_factory=dict)  # at this opset, each with the reason
    types: dict[ir.Value, onnx.TypeProto] = field(default_factory=dict)  # that inference gives only at this opset

    def at(self, step: Step) -> set[ir.Node]:
        nodes = {node for node, repair in self.repairs.items() if repair.step == step}
        return nodes | self.inexpressible.keys() if step == Step.NONE else nodes


class Planner:
    """``with_own_kernels`` is for a session, which can also serve a node that the model's opset cannot express."""

    def __init__(self, document: Document, with_own_kernels: bool) -> None:
        self._document, self._with_own_kernels = document, with_own_kernels
        nodes = [node for node in nodes_of(document.model) if node not in document.catalog]
        verdicts = {node: verdict_on(node, document.prober) for node in nodes}
        self._nodes = [node for node in nodes if verdicts[node].reason != "unknown operator"]
        self._refused = {node: verdicts[node] for node in self._nodes if verdicts[node].reason}
        self._calls: dict[ir.Node, Call] = {}
        self._misfits: dict[ir.Node, str] = {}
        self._obstacles: dict[ir.Node, str] = {}  # to any opset that was tried
        for node in self._nodes:
            self._read(node)
        self._doubt_the_opset()

    def _read(self, node: ir.Node) -> None:
        call = Call.of(node, self._document.prober.opsets.get(node.domain, 1))
        try:
            if not node.domain and call.opset > max(
                onnx.defs.onnx_opset_version(), runtime.usable_opset("", call.opset)
            ):
                raise Unrepairable(f"opset {call.opset} is newer than the runtime and onnx; upgrade one of them")
            self._calls[node] = versions.as_meant(call) if node in self._refused else call
        except Unrepairable as reason:
            self._misfits[node] = str(reason)

    def _doubt_the_opset(self) -> None:
        """A node in another opset's form may show that the whole model is. An operator that is too new does not."""
        own = self._document.opset
        standard = {node: call for node, call in self._calls.items() if not call.domain}
        others = {node: call.opset for node, call in standard.items() if call.opset != own and call.at(own).schema}
        for opset in set(others.values()):
            ambiguous = (
                node for node, call in self._calls.items() if call.opset == own and versions.is_ambiguous(call, opset)
            )
            if doubted := next(ambiguous, None):
                reason = (
                    f"the model's opset may be wrong, and {doubted.op_type} {label_of(doubted)!r} computes "
                    f"something else at opset {opset}; set the opset that the model was made for"
                )
                for node in (node for node in others if others[node] == opset):
                    self._misfits[node] = reason
                    del self._calls[node]

    def best_plan(self) -> Plan:
        own = self._document.opset
        first = self.plan_at(runtime.usable_opset("", own))
        plans = [first, *map(self.plan_at, self._other_opsets(first))]
        self._obstacles = {node: reason for plan in plans for node, reason in plan.inexpressible.items()}
        plans = [plan for plan in plans if plan.at(Step.NONE) <= first.at(Step.NONE) and self.is_possible(plan)]

        def cost(plan: Plan) -> tuple[int, ...]:
            counts = (len(plan.at(step)) for step in (Step.NONE, Step.BODY, Step.CASTS))
            return *counts, len(plan.inexpressible), abs(plan.opset - first.opset)

        return min(plans, key=cost) if plans else self.plan_at(own)

    def is_possible(self, plan: Plan) -> bool:
        """In a file, a node that stays as it is must keep its meaning."""
        return self._with_own_kernels or plan.opset == self._document.opset or not plan.inexpressible

    def _other_opsets(self, first: Plan) -> list[int]:
        """Those at which a node that has no kernel now may do better."""
        wanting = first.at(Step.CASTS) | first.at(Step.BODY) | first.at(Step.NONE)
        kinds = {self._kind_of(node): node for node in wanting if node in self._calls and not node.domain}
        newest, useful = runtime.usable_opset("", versions.NEWEST_OPSET), set()
        for node in kinds.values():
            now = first.repairs[node].step if node in first.repairs else Step.NONE
            changes = versions.changes_between(node.op_type, 0, versions.NEWEST_OPSET)
            newer = {*changes, versions.OLDEST_OPSET, compiled.OLDEST_OPSET, _FIRST_WITH_BFLOAT16}
            older = {version - 1 for version in changes if version > downgrades.OLDEST_TARGET}
            opsets = [opset for opset in newer if max(first.opset + 1, versions.OLDEST_OPSET) <= opset <= newest]
            opsets += [opset for opset in older if opset < first.opset]
            steps = {opset: self.plan_at(opset, [node]) for opset in sorted(opsets, key=lambda x: abs(x - first.opset))}
            for step in (step for step in Step if step < now):
                useful.update([opset for opset, plan in steps.items() if _step_of(node, plan) == step][:1])
        if wanting and first.opset < versions.OLDEST_OPSET:  # where types are too little known to judge one node
            useful.add(versions.OLDEST_OPSET)
        return sorted(useful)

    def _kind_of(self, node: ir.Node) -> object:
        types = [type_of(value) for value in node.inputs]
        return self._document.prober.key(self._calls[node].to_proto(), types), self._calls[node].opset

    def plan_at(self, opset: int, nodes: Iterable[ir.Node] | None = None) -> Plan:
        plan, prober = Plan(opset), self._document.prober.at(opset)
        for node in self._nodes if nodes is None else nodes:
            if node in self._misfits or not self._is_affected(node, opset):
                continue
            try:
                plan.repairs[node] = self._repair(node, plan, NodeRepair(prober, self._with_own_kernels))
            except Unrepairable as reason:
                plan.inexpressible[node] = str(reason)
        plan.inexpressible |= self._misfits
        return plan

    def _is_affected(self, node: ir.Node, opset: int) -> bool:
        own = self._document.opset
        if node in self._refused:
            return True
        if node.domain or node.op_type == "Constant" or opset == own:
            return False
        is_unknown = own > onnx.defs.onnx_opset_version()  # so no change can be ruled out
        is_changed = versions.changes_between(node.op_type, own, opset) or runtime.is_deprecated(node.op_type, opset)
        return bool(is_changed or is_unknown or own < versions.OLDEST_OPSET)

    def _repair(self, node: ir.Node, plan: Plan, writer: NodeRepair) -> _Repair:
        call = self._calls[node]
        if not node.domain and any(True for _ in subgraphs_of(node)):
            if versions.next_upgrade(call, plan.opset):
                raise Unrepairable(f"it has no equal at opset {plan.opset}")
            versions.restamped(call, plan.opset)
            return _Repair(None, Step.NONE if node in self._refused else Step.KERNEL, "")
        parameters = [_parameter(value, plan) for value in node.inputs]
        results = writer.write(
            call.at(call.opset, [value and own for value, own in zip(node.inputs, parameters, strict=True)])
        )
        for position, value in enumerate(results):
            if value.producer() is None or value in results[:position]:
                results[position] = writer.add(Call("", "Identity", plan.opset, [value], {}))[0]
        if self._document.opset < versions.OLDEST_OPSET:
            plan.types.update(
                (old, found) for old, new in zip(node.outputs, results, strict=False) if (found := type_of(new))
            )
        note = ", ".join(writer.notes) or _form_of(node, writer)
        if _is_the_same(node, writer.nodes):
            return _Repair(None, writer.step, note)
        types = {value: type_of(value) for made in writer.nodes for value in made.outputs}
        return _Repair(Body(ir.Graph(parameters, results, nodes=writer.nodes), types, []), writer.step, note)

    def carry_out(self, plan: Plan, changes: Changes) -> None:
        document = self._document
        changes.obstacles.update(self._obstacles)
        for value, found in plan.types.items():
            set_type(value, found)
        for node, repair in plan.repairs.items():
            verdict = self._refused.get(node) if repair.step != Step.NONE else None
            made = [] if repair.body is None else _replace(document, node, repair.body)
            if made or verdict:
                changes.of_node(node, repair.note, verdict, made)
        for node, reason in plan.inexpressible.items():
            opset = self._calls[node].opset if node in self._calls else None
            changes.stranded[node] = Stranded(
                opset, reason, self._refused.get(node) or runtime.Verdict("opset", reason)
            )
        document.remove_replaced()
        if plan.opset != document.opset:
            changes.of_opset(document.opset, plan.opset)
            document.set_opset("", plan.opset)
            document.model.functions.clear()  # they are written for the old opset


def _step_of(node: ir.Node, plan: Plan) -> Step:
    return plan.repairs[node].step if node in plan.repairs else Step.NONE


def _parameter(value: ir.Value | None, plan: Plan) -> ir.Value:
    """A twin of the value, so that a plan leaves the model as it is."""
    twin = ir.Value()
    if value is not None:
        twin.meta[INFERRED] = plan.types.get(value) or type_of(value)
        twin.const_value = None if (array := constant_of(value)) is None else ir.tensor(array)
    return twin


def _is_the_same(node: ir.Node, made: list[ir.Node]) -> bool:
    if [found.op_identifier() for found in made] != [node.op_identifier()]:
        return False
    attributes: list[Any] = [
        {name: ir.serde.serialize_attribute(found) for name, found in side.attributes.items()} for side in (node, *made)
    ]
    return attributes[0] == attributes[1] and [*map(bool, node.inputs)] == [*map(bool, made[0].inputs)]


def _form_of(node: ir.Node, writer: NodeRepair) -> str:
    op_types = dict.fromkeys(made.op_type for made in writer.nodes if made.op_type != "Constant")
    return f"{'' if [*op_types] == [node.op_type] else 'as ' + ', '.join(op_types) + ' '}at opset {writer.opset}"


def _replace(document: Document, node: ir.Node, body: Body) -> list[ir.Node]:
    made, results = body.instantiate(node.inputs)
    for value in _outputs_of_own_kernels(made):
        if spec := spec_from(type_of(value)):  # for the runtime, which cannot infer it
            declare(value, spec)
    named = [(old, new) for old, new in zip(node.outputs, results, strict=False) if old.name]
    document.replace([node], made, [old for old, _ in named], [new for _, new in named])
    return made


def _outputs_of_own_kernels(nodes: Iterable[ir.Node]) -> Iterator[ir.Value]:
    for node in nodes:
        if (node.domain, node.op_type) not in runtime.known_operators():
            yield from node.outputs
