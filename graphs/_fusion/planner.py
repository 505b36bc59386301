"""Chooses the regions of a model."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from ort_lite._host.regions import RegionReport
from ort_lite.graphs._fusion import costs, partition
from ort_lite.graphs._fusion.outliner import Facts, Role
from ort_lite.graphs._fusion.partition import Candidate
from ort_lite.graphs._fusion.region_code import RegionCode, Unfit
from ort_lite.graphs._model.values import label_of, standard

LEAST_GAIN = 5000.0  # nanoseconds a run, over all regions that share a kernel; less is not worth compiling
LEAST_SHARE = 0.1  # of the nodes' time, since both estimates are rough
# Compiling takes time, so each kernel past the best few must bring a share of the whole gain.
_USUAL_KERNELS, _LEAST_SHARE_OF_GAINS = 24, 0.005
# A group is tried whole, and then without the nodes that are likeliest to have made it slow.
_RISKY = frozenset({"Gather", "GatherElements", "GatherND", "Resize", "CumSum", "Pad", "Tile"})


@dataclass(frozen=True)
class Region:
    candidate: Candidate
    code: RegionCode
    gain: float

    @property
    def name(self) -> str:
        return label_of(self.candidate.work[0])


@dataclass
class FusionPlan:
    facts: Facts
    regions: list[Region] = field(default_factory=list)
    declined: dict[ir.Node, str] = field(default_factory=dict)  # nodes that could be in a region, but are not

    def keep(self, objection: Callable[[Region], str | None]) -> None:
        kept = []
        for region in self.regions:
            if reason := objection(region):
                self.declined.update(dict.fromkeys(region.candidate.work, reason))
            else:
                kept.append(region)
        self.regions = kept

    def reports(self) -> list[RegionReport]:
        reasons = self.facts.reasons | self.declined
        return [
            RegionReport(
                tuple(map(label_of, region.candidate.work)),
                tuple((label_of(node), reasons[node]) for node in self._neighbours(region) if node in reasons),
            )
            for region in self.regions
        ]

    def left(self) -> dict[ir.Node, str]:
        """The nodes that were declined, and the regions' other neighbours, in order and with the reasons."""
        reasons = self.facts.reasons | self.declined
        nodes = {*self.declined, *(node for region in self.regions for node in self._neighbours(region))}
        return {node: reasons[node] for node in sorted(nodes, key=self.facts.positions.__getitem__) if node in reasons}

    def _neighbours(self, region: Region) -> list[ir.Node]:
        """Past any views."""
        found: set[ir.Node] = set()
        for step in (ir.Node.predecessors, ir.Node.successors):
            pending, seen = list(region.candidate.work), set[ir.Node]()
            while pending:
                reached = set(step(pending.pop())) - seen
                seen |= reached
                pending += [node for node in reached if self.facts.roles.get(node) in (Role.VIEW, Role.REORDER)]
            found |= seen
        return sorted((node for node in found if not standard(node, "Constant")), key=self.facts.positions.__getitem__)


def plan(model: ir.Model, facts: Facts, runtime_costs: Mapping[ir.Node, float]) -> FusionPlan:
    """``runtime_costs`` corrects the estimates, for nodes that the runtime would merge."""
    planner = _Planner(facts, runtime_costs)
    regions = [region for graph in model.graphs() for region in planner.regions_of(list(graph))]
    chosen = {node for region in regions for node in region.candidate.work}
    result = FusionPlan(facts, regions, {node: why for node, why in planner.declined.items() if node not in chosen})
    gains = Counter[RegionCode]()
    for region in regions:
        gains[region.code] += int(region.gain)
    least_for_more = _LEAST_SHARE_OF_GAINS * gains.total()
    worthwhile = {
        code
        for rank, (code, gain) in enumerate(gains.most_common())
        if gain >= LEAST_GAIN and (rank < _USUAL_KERNELS or gain >= least_for_more)
    }
    result.keep(lambda region: None if region.code in worthwhile else "its region is too small to gain")
    return result


class _Planner:
    def __init__(self, facts: Facts, runtime_costs: Mapping[ir.Node, float]) -> None:
        self.declined: dict[ir.Node, str] = {}
        self._facts, self._runtime_costs = facts, runtime_costs
        self._verdicts: dict[str, tuple[RegionCode, float] | str] = {}

    def regions_of(self, nodes: Sequence[ir.Node]) -> Iterator[Region]:
        for group in partition.groups(self._facts, nodes, self._facts.roles):
            yield from self._best_of(group)

    def _best_of(self, group: Sequence[ir.Node]) -> list[Region]:
        whole = self._if_profitable(group)
        doubtful = [node for node in group if self._facts.roles[node] is Role.PRODUCT]
        if not doubtful and not whole:
            doubtful = [node for node in group if node.op_type in _RISKY and not self._facts.is_free(node)]
            doubtful += [node for node in group if node in self._facts.unusual]
        if not doubtful:
            return whole
        parts = partition.groups(self._facts, group, set(group).difference(doubtful))
        apart = [region for part in parts for region in self._best_of(part)]
        for node in doubtful:
            self.declined.setdefault(node, "its neighbours gain more without it")
        return max(whole, apart, key=lambda regions: (bool(regions), sum(region.gain for region in regions)))

    def _if_profitable(self, group: Sequence[ir.Node]) -> list[Region]:
        """The group as a region, unless it would not gain."""
        candidate = partition.candidate_for(self._facts, group)
        if candidate is None:
            return []
        before = self._in_the_runtime(candidate)
        verdict = self._verdict(candidate) if before > LEAST_GAIN / 2 else "its region is too small to gain"
        if not isinstance(verdict, str):
            code, after = verdict
            if before - after > LEAST_SHARE * max(before, 1):
                return [Region(candidate, code, before - after)]
            verdict = "its region would be no faster than the runtime's nodes"
        self.declined.update(dict.fromkeys(candidate.work, verdict))
        return []

    def _in_the_runtime(self, candidate: Candidate) -> float:
        facts, total = self._facts, 0.0
        for node in candidate.work:
            total += self._runtime_costs.get(node, costs.in_the_runtime(facts, node))
            for source in node.predecessors():
                if facts.roles.get(source) is Role.REORDER:  # its readers share its cost
                    total += costs.in_the_runtime(facts, source) / len(source.successors())
        return total

    def _verdict(self, candidate: Candidate) -> tuple[RegionCode, float] | str:
        """Its code and its cost, or why it has none."""
        function, specs = candidate.outline.function, candidate.outline.specs
        if function.domain not in self._verdicts:
            try:
                code = RegionCode(function, candidate.outline.signature)
                cost = costs.compiled(code.program, [self._facts.usual_shape(spec.shape) for spec in specs])
                self._verdicts[function.domain] = code, cost
            except Exception as error:  # whatever went wrong, the runtime still has the nodes
                self._verdicts[function.domain] = f"in its region, {Unfit.because_of(error)}"
        return self._verdicts[function.domain]
