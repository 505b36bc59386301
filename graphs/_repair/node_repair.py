"""Repairs one node for one opset, in the first way that keeps its meaning."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from ort_lite._base.element_types import name_of
from ort_lite.graphs._definitions.calls import Call, Tier, Unrepairable, Values, Writer
from ort_lite.graphs._definitions.upgrades import next_upgrade
from ort_lite.graphs._model import runtime
from ort_lite.graphs._model.values import type_of
from ort_lite.graphs._repair import casts, compiled, equivalents, functions, integers, versions
from ort_lite.graphs._repair.type_promotion import has_mixed_inputs

Way = Callable[[Writer, Call], Values]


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
        if equivalent := equivalents.for_call(call):
            with self.attempt(), self._in_tier(Tier.BODY, "as equivalent nodes"):
                return equivalent(self, call)
            return self._unserved(call)
        if not self._keeps_kernel and (precision := equivalents.narrow_precision(call)) is not None:
            with self.attempt(), self._in_tier(Tier.CASTS, f"with its quotient rounded to {name_of(precision)}"):
                return equivalents.with_rounded_quotient(self, call, precision)
            return self._unserved(call)
        with self.attempt():
            return self._on_kernel(call)
        if has_mixed_inputs(call):
            return self._unserved(call)
        if exact := integers.exact_body(call):
            with self.attempt(), self._in_tier(Tier.CASTS, "as nodes that are exact on large integers"):
                return exact(self, call)
        if self._with_own_kernels and compiled.is_faster_than_casts(call):
            with self.attempt(), self._in_tier(Tier.CASTS, "on a compiled kernel"):
                return compiled.as_region(self, call)
        for widening in casts.widenings(call):
            wider = " and ".join(dict.fromkeys(map(name_of, widening.values())))
            with (
                self.attempt(),
                self._in_tier(Tier.CASTS, f"in {wider} between casts" if wider else "with int64 indices"),
            ):
                return casts.around(self, call, widening, self._on_kernel)
        for way, note in self._bodies():
            with self.attempt(), self._in_tier(Tier.BODY, note):
                return casts.around(self, call, casts.for_halves(call), functools.partial(way, self))
        return self._unserved(call)

    def _unserved(self, call: Call) -> Values:
        results = self.add(versions.restamped(call, self.opset))
        self.tier = Tier.NONE
        return results

    def _on_kernel(self, call: Call) -> Values:
        call = versions.restamped(call, self.opset)
        if not self._keeps_kernel and integers.is_unreliable(call):
            raise Unrepairable("its kernel is wrong on large integers in some runtimes")
        verdict = self._prober.probe(call.to_proto(), [type_of(value) for value in call.inputs])
        if verdict.reason:
            raise Unrepairable(verdict.detail)
        return self.add(equivalents.with_safe_inputs(self, call))

    def _bodies(self) -> Iterator[tuple[Way, str]]:
        """One compiled kernel is faster than a function's many nodes, but only a session has it."""
        if self._with_own_kernels:
            yield compiled.as_built_in, "on a built-in operator's kernel"
            yield compiled.as_region, "on a compiled kernel"
        yield functions.expand, "as its function body"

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
        self.notes[note] = None
