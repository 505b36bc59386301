"""Chooses the regions of a model."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from ort_lite._compiler.scheduling.schedule import Schedule, schedule
from ort_lite._compiler.vectors.target import session_target
from ort_lite._host.regions import RegionReport
from ort_lite.graphs._fusion import costs, partition
from ort_lite.graphs._fusion.outliner import Facts, OutlinedFunction, Role
from ort_lite.graphs._fusion.partition import Candidate
from ort_lite.graphs._fusion.region_code import RegionCode, Unfit
from ort_lite.graphs._model.values import label_of, standard

LEAST_GAIN = 5000.0  # nanoseconds a run, over all regions that share a kernel; less is not worth compiling
LEAST_SHARE = 0.1  # of the nodes' time, since both estimates are rough
# Past the first few seconds of compiling, each further one must bring a share of the whole gain.
_FREE_SECONDS, _LEAST_SHARE_OF_GAINS = 8, 0.01
# A group is tried whole, then without its matrix products, and then without the nodes likeliest to be slow.
_RISKY = frozenset({"Gather", "GatherElements", "GatherND", "Resize", "CumSum", "Pad", "Tile"})


@dataclass(frozen=True)
class Region:
    candidate: Candidate
    code: RegionCode
    gain: float
    seconds: float  # to compile its kernel

    @property
    def name(self) -> str:
        return label_of(self.candidate.work[0])


@dataclass
class FusionPlan:
    facts: Facts
    regions: list[Region] = field(default_factory=list)
    declined: dict[ir.Node, str] = field(default_factory=dict)  # nodes that could be in a region, but are not
    weighed: list[Region] = field(default_factory=list)  # each that got an estimate, whatever came of it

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
    declined = {node: why for node, why in planner.declined.items() if node not in chosen}
    result = FusionPlan(facts, regions, declined, planner.weighed)
    worthwhile = set(_worth_compiling(regions))
    result.keep(lambda region: None if region.code in worthwhile else "its region is too small to gain")
    return result


def _worth_compiling(regions: Sequence[Region]) -> Iterator[RegionCode]:
    gains, seconds = defaultdict[RegionCode, float](float), {region.code: region.seconds for region in regions}
    for region in regions:
        gains[region.code] += region.gain
    least_for_a_second, spent = _LEAST_SHARE_OF_GAINS * sum(gains.values()), 0.0
    for code in sorted(gains, key=lambda code: -gains[code] / seconds[code]):
        if gains[code] >= LEAST_GAIN and (spent < _FREE_SECONDS or gains[code] >= least_for_a_second * seconds[code]):
            spent += seconds[code]
            yield code


class _Planner:
    def __init__(self, facts: Facts, runtime_costs: Mapping[ir.Node, float]) -> None:
        self.declined: dict[ir.Node, str] = {}
        self.weighed: list[Region] = []
        self._facts, self._runtime_costs = facts, runtime_costs
        self._kernels: dict[str, tuple[RegionCode, Schedule] | str] = {}

    def regions_of(self, nodes: Sequence[ir.Node]) -> Iterator[Region]:
        for group in partition.groups(self._facts, nodes, self._facts.roles):
            yield from self._best_of(group)

    def _best_of(self, group: Sequence[ir.Node]) -> list[Region]:
        if whole := self._if_profitable(group):
            return [whole]
        doubtful = [node for node in group if self._facts.roles[node] is Role.PRODUCT]
        if not doubtful:
            doubtful = [node for node in group if node.op_type in _RISKY and not self._facts.is_free(node)]
            doubtful += [node for node in group if node in self._facts.unusual]
        if not doubtful:
            return []
        parts = partition.groups(self._facts, group, set(group).difference(doubtful))
        for node in doubtful:
            self.declined.setdefault(node, "its neighbours gain more without it")
        return [region for part in parts for region in self._best_of(part)]

    def _if_profitable(self, group: Sequence[ir.Node]) -> Region | None:
        """The group as a region, unless it would not gain."""
        candidate = partition.candidate_for(self._facts, group)
        if candidate is None:
            return None
        before = self._in_the_runtime(candidate)
        verdict = self._weigh(candidate, before) if before > LEAST_GAIN / 2 else "its region is too small to gain"
        if isinstance(verdict, Region):
            self.weighed.append(verdict)
            if verdict.gain > LEAST_SHARE * max(before, 1):
                return verdict
            verdict = "its region would be no faster than the runtime's nodes"
        self.declined.update(dict.fromkeys(candidate.work, verdict))
        return None

    def _in_the_runtime(self, candidate: Candidate) -> float:
        facts, total = self._facts, 0.0
        for node in candidate.work:
            total += self._runtime_costs.get(node, costs.in_the_runtime(facts, node))
            for source in node.predecessors():
                if facts.roles.get(source) is Role.REORDER:  # its readers share its cost
                    total += costs.in_the_runtime(facts, source) / len(source.successors())
        return total

    def _weigh(self, candidate: Candidate, before: float) -> Region | str:
        """The candidate with its code and its gain, or why it has none."""
        kernel = self._kernel(candidate.outline)
        if isinstance(kernel, str):
            return kernel
        code, scheduled = kernel
        shapes = [self._facts.usual_shape(spec.shape) for spec in candidate.outline.specs]
        if not costs.takes(code.program, shapes):
            return "its region's kernel would decline the usual sizes"
        return Region(candidate, code, before - costs.compiled(scheduled, shapes), costs.seconds_to_compile(scheduled))

    def _kernel(self, outline: OutlinedFunction) -> tuple[RegionCode, Schedule] | str:
        """Regions of different sizes share one, if those sizes are open."""
        key = outline.function.domain
        if key not in self._kernels:
            try:
                code = RegionCode(outline.function, outline.signature)
                if not code.program.is_straight:
                    raise Unfit("it has a loop, a branch, a scatter, a routine or a size from the data")
                self._kernels[key] = code, schedule(code.program, session_target())
            except Exception as error:  # whatever went wrong, the runtime still has the nodes
                self._kernels[key] = f"in its region, {Unfit.because_of(error)}"
        return self._kernels[key]
