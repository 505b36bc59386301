"""Moves standard nodes into the domain: all of them, or those that gain from it."""

import functools
import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ort_lite import InferenceSession, ops
from ort_lite._base.opsets import OLDEST_WRITTEN_OPSET
from ort_lite._base.signals import scratch_folder
from ort_lite._base.source import Source
from ort_lite._base.typical_sizes import TypicalSizes, checked_dims
from ort_lite._host.options import WEIGHTS_KEY, trial_options
from ort_lite.graphs._builder.portable import attach_functions, body_or_none, can_share
from ort_lite.graphs._builder.standard_forms import Bodies, Body
from ort_lite.graphs._fusion import fused_file
from ort_lite.graphs._model.document import Document, without_collection
from ort_lite.graphs._model.reader import ModelLike
from ort_lite.graphs._model.runtime_optimizer import Counterpart, counterparts_of
from ort_lite.graphs._model.shapes import names_of_sizes
from ort_lite.graphs._model.values import assumed_size, label_of, nodes_of, spec_of, standard
from ort_lite.graphs._rewrites import rules
from ort_lite.graphs._rewrites.rewrite import Decision, Rewrite
from ort_lite.graphs._rewrites.rules.match import Match, NoMatch
from ort_lite.graphs._rewrites.safety import Safety

_SMALLEST_GAIN = 1024  # elements; below this the cost of the call is all there is
_WHERE_FASTER = rules.ONE_FOR_ONE | {"Gather": rules.gather.where_faster, "Pow": rules.power.where_faster}


def move_to_domain(model: ModelLike) -> Rewrite:
    """Replace Gather, Pow and LogSoftmax nodes with ours, one for one, wherever that is safe, faster or not."""
    with without_collection():
        rewrite = _begin(model)
        document = rewrite._document
        nodes = [node for node in nodes_of(document.model) if standard(node, "Gather", "Pow", "LogSoftmax")]

        def find(node: ir.Node) -> Match:
            return rules.ONE_FOR_ONE[node.op_type](node, document.opset)

        return _apply(rewrite, _collect(rewrite, nodes, find, Safety(document)), Bodies(document.opset))


def optimize(model: ModelLike, *, fuse: bool = False, dims: Mapping[str, int] | None = None) -> Rewrite:
    """Move nodes into the domain where that is faster. The result still runs where ort-lite is absent.

    With ``fuse``, regions of standard nodes first become local functions, which sessions and libraries compile.
    ``dims`` gives typical values of the inputs' named sizes, for which the regions are chosen. Other sizes still run.
    """
    with without_collection():
        rewrite = _begin(model)
        document = rewrite._document
        typical = checked_dims(dims, names_of_sizes(document.model))
        counterparts = functools.cache(lambda: _ask_the_runtime(document))  # at first use, before the model changes
        if fuse:
            _fuse(rewrite, counterparts(), typical)
        nodes, bodies = list(nodes_of(document.model)), Bodies(document.opset)
        safety = Safety(document)
        unbinds = {match.nodes[0]: match for match in rules.unbind.from_picks(nodes)}
        unbound = {node for match in unbinds.values() for node in match.nodes}

        def find(node: ir.Node) -> Match | None:
            if node.op_type == "Split":
                match = rules.unbind.from_split(node)
            elif node in unbound:
                match = unbinds.get(node)  # the first of its nodes stands for the group
            else:
                _refuse_if_folded(node, safety.folded)  # first, since it is the better reason
                match = _WHERE_FASTER[node.op_type](node, document.opset)
            if match:
                _refuse_if_folded(node, safety.folded)
                _refuse_unless_faster(match, counterparts)
            return match

        candidates = [node for node in nodes if node in unbinds or standard(node, "Split", *_WHERE_FASTER)]
        matches = _keep_portable(rewrite, _collect(rewrite, candidates, find, safety), bodies)
        _apply(rewrite, matches, bodies)
        if fuse:  # of two decisions on a node, the later one stands
            moved = {label_of(node) for match in matches for node in match.nodes}
            rewrite.left = list({found.name: found for found in rewrite.left if found.name not in moved}.values())
        return rewrite


def _ask_the_runtime(document: Document) -> dict[ir.Node, Counterpart]:
    """What its optimizer does with the nodes. Empty for a model that does not open."""
    options = trial_options()
    options.add_session_config_entry(WEIGHTS_KEY, "weights")
    with scratch_folder() as folder:
        options.optimized_model_filepath = str(folder / "optimized.onnx")
        Rewrite(document).save(folder / "given.onnx")
        try:
            with warnings.catch_warnings(action="ignore"):
                session = InferenceSession(folder / "given.onnx", options, kernels="numpy")
        except Exception:  # whoever opens the model will be told why
            return {}
        optimized = Source(options.optimized_model_filepath).parse()
    repaired = {record.name for record in session.custom_nodes() if record.path == "repaired"}
    return counterparts_of(document.model, optimized.graph, repaired)


def _fuse(rewrite: Rewrite, counterparts: dict[ir.Node, Counterpart], dims: TypicalSizes) -> None:
    document = rewrite._document
    unranked = Safety(document).unranked_before_scans()
    barred = dict.fromkeys(unranked, "the rank of its result is not known, and the runtime needs it for a Scan")
    outcome = fused_file.fuse(document, counterparts, barred, dims)
    for call, nodes, report in outcome.fused:
        op_types = "+".join(dict.fromkeys(node.op_type for node in nodes))
        rewrite.changed.append(Decision(label_of(call), op_types, f"the region {call.op_type}", *report))
    rewrite.left += [Decision(label_of(node), node.op_type, reason) for node, reason in outcome.left.items()]
    if outcome.fused:
        rewrite._note("a compiled region may round differently from its nodes")


def _begin(model: ModelLike) -> Rewrite:
    document = Document(model)
    if 0 < document.opset < OLDEST_WRITTEN_OPSET:
        raise ValueError(f"the model has opset {document.opset}; export it again at {OLDEST_WRITTEN_OPSET} or later")
    return Rewrite(document)


def _collect(
    rewrite: Rewrite, nodes: list[ir.Node], find: Callable[[ir.Node], Match | None], safety: Safety
) -> list[Match]:
    matches: list[Match] = []
    for node in nodes:
        try:
            if match := find(node):
                safety.check(match)
                matches.append(match)
        except NoMatch as reason:
            rewrite.left.append(Decision(label_of(node), node.op_type, str(reason)))
    return matches


def _refuse_if_folded(node: ir.Node, folded: set[ir.Value]) -> None:
    if node.outputs[0] in folded:
        raise NoMatch("it computes on constants or shapes, which the runtime folds")


def _refuse_unless_faster(match: Match, counterparts: Callable[[], dict[ir.Node, Counterpart]]) -> None:
    specs = match.specs
    if specs[0].dtype.kind == "O":
        raise NoMatch("no compiled kernel serves strings")
    if specs[0].dtype == np.float16:
        raise NoMatch("the runtime computes float16 together with its neighbours, in float32")
    result = spec_of(match.outputs[0])
    is_known = result is not None and result.dims is not None and all(isinstance(size, int) for size in result.dims)
    if is_known and _assumed_cost(match) < _SMALLEST_GAIN:
        raise NoMatch("it is too small to gain")
    # What the runtime makes of an unbind is a Split, which Unstack beats too.
    if match.operator is not ops.unstack and (counterpart := counterparts().get(match.nodes[0])):
        raise NoMatch(counterpart.description)


def _assumed_cost(match: Match) -> float:
    return assumed_size(spec_of(match.outputs[0])) * len(match.outputs)


@dataclass(eq=False)
class _Family:
    """Nodes of one operator that can share a function."""

    body: Body | None
    cost: float = 0.0


def _keep_portable(rewrite: Rewrite, matches: list[Match], bodies: Bodies) -> list[Match]:
    """One name has one function, so of the matches that need different ones, the costliest win."""
    document = rewrite._document
    families: defaultdict[tuple[str, str], list[_Family]] = defaultdict(list)

    @functools.cache
    def family_of(name: tuple[str, str], body: Body | None) -> _Family:
        for family in families[name]:
            if can_share(family.body, body):
                return family
        families[name].append(_Family(body))
        return families[name][-1]

    names = {match.name for match in matches}
    for node in nodes_of(document.model):
        if (name := (node.domain, node.op_type)) in names:  # those already in the model must stay
            family_of(name, body_or_none(bodies.of_node, node, document.catalog)).cost = math.inf
    joined = []
    for match in matches:
        body = body_or_none(bodies.make, match.operator, match.specs, match.attributes, len(match.outputs))
        joined.append(family_of(match.name, body))
        joined[-1].cost += _assumed_cost(match)
    winners = {max(rivals, key=lambda family: family.cost) for rivals in families.values()}
    kept = []
    for match, family in zip(matches, joined, strict=True):
        if family in winners:
            kept.append(match)
        else:
            reason = "a costlier node needs another standard form, and a model carries only one"
            rewrite.left.append(Decision(label_of(match.nodes[0]), match.nodes[0].op_type, reason))
    return kept


def _apply(rewrite: Rewrite, matches: list[Match], bodies: Bodies) -> Rewrite:
    document, successors = rewrite._document, dict[ir.Value, ir.Value]()
    for match in matches:
        replaced = "+".join(dict.fromkeys(node.op_type for node in match.nodes))
        rewrite.changed.append(Decision(label_of(match.nodes[0]), replaced, match.operator.schema.title))
        match.apply(document, successors)
        rewrite._note_difference(match.operator)
    document.remove_replaced()
    for title in attach_functions(document.model, document.catalog, bodies, {match.name for match in matches}):
        rewrite._note(f"the model needs the library: the nodes of {title} cannot share one standard form")
    return rewrite
