"""Repairs one node for one opset, in the first way that keeps its meaning."""

import contextlib
from collections.abc import Iterator
from functools import partial

from ort_lite._base.element_types import name_of
from ort_lite.graphs._definitions import versions
from ort_lite.graphs._definitions.calls import Call, Tier, Unrepairable, Values, Writer
from ort_lite.graphs._definitions.upgrades import next_upgrade
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.values import type_of
from ort_lite.graphs._repair import casts, compiled, equivalents, functions, integers
from ort_lite.graphs._repair.casts import Way
from ort_lite.graphs._repair.type_promotion import has_mixed_inputs


class NodeRepair(Writer):
    """``write`` raises ``Unrepairable`` if the opset cannot express the call.

    A call that it can express and nothing can run is written as it is, with ``Tier.NONE``.
    ``keeps_kernel`` is for a node that only follows its model to another opset, and runs as it did before.
    """

    def __init__(self, prober: runtime.Prober, with_own_kernels: bool, keeps_kernel: bool) -> None:
        super().__init__(prober.opsets[""])
        self._prober, self._with_own_kernels = prober, with_own_kernels
        self._keeps_kernel = keeps_kernel
        self.notes: dict[str, None] = {}  # what was done, in order

    def write(self, call: Call) -> Values:
        if upgrade := next_upgrade(call, self.opset):
            try:
                return upgrade(self, call)
            except (TypeError, ValueError) as error:  # onnx has no schema to check a retired operator by
                raise Unrepairable(f"its inputs or attributes are not valid: {error}") from error
        for tier, note, write in self._ways(call):
            with self.attempt(), self._in_tier(tier, note):
                return write(self, call)
        results = self.add(versions.restamped(call, self.opset))
        self.tier = Tier.NONE
        return results

    def _ways(self, call: Call) -> Iterator[tuple[Tier, str, Way]]:
        """In the order in which they are tried. Each raises ``Unrepairable`` if it does not serve the call."""
        if equivalent := equivalents.for_call(call):
            yield Tier.BODY, "as equivalent nodes", equivalent
            return
        if not self._keeps_kernel and (precision := equivalents.narrow_precision(call)) is not None:
            rounded = partial(equivalents.with_rounded_quotient, precision=precision)
            yield Tier.CASTS, f"with its quotient rounded to {name_of(precision)}", rounded
            return
        yield Tier.KERNEL, "", self._on_kernel
        if has_mixed_inputs(call):
            return
        if exact := integers.exact_body(call):
            yield Tier.CASTS, "as nodes that are exact on large integers", exact
        if self._with_own_kernels and compiled.is_faster_than_casts(call):
            yield Tier.CASTS, "on a compiled kernel", compiled.as_region
        for widening in casts.widenings(call):
            wider = " and ".join(dict.fromkeys(map(name_of, widening.values())))
            note = f"in {wider} between casts" if wider else "with int64 indices"
            yield Tier.CASTS, note, casts.around(self._on_kernel, widening)
        halves = casts.for_halves(call)
        if self._with_own_kernels:  # one compiled kernel is faster than a function's many nodes
            yield Tier.BODY, "on a built-in operator's kernel", casts.around(compiled.as_built_in, halves)
            yield Tier.BODY, "on a compiled kernel", casts.around(compiled.as_region, halves)
        yield Tier.BODY, "as its function body", casts.around(functions.expand, halves)

    def _on_kernel(self, graph: Writer, call: Call) -> Values:
        call = versions.restamped(call, self.opset)
        if not self._keeps_kernel and integers.is_unreliable(call):
            raise Unrepairable("its kernel is wrong on large integers in some runtimes")
        verdict = self._prober.probe(call.to_proto(), [type_of(value) for value in call.inputs])
        if verdict.reason:
            raise Unrepairable(verdict.detail)
        return graph.add(equivalents.with_safe_inputs(graph, call))

    @contextlib.contextmanager
    def _in_tier(self, tier: Tier, note: str) -> Iterator[None]:
        """Everything that is written meanwhile must run."""
        before, notes = self.tier, dict(self.notes)
        self.tier = tier
        try:
            yield
        finally:
            self.notes = notes
        if self.tier == Tier.NONE:
            raise Unrepairable("a part of it cannot run")
        self.tier = max(self.tier, before)
        if note:
            self.notes[note] = None
