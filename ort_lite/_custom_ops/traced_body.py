"""Calls a compiled body on stand-ins. It imports the tracer, so it is itself imported only for the first trace."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_lite._base.element_types import DType, name_of
from ort_lite._base.schema import Schema
from ort_lite._compiler.program.program import Program
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.snapshot import Snapshot
from ort_lite._compiler.tracing import bodies, handlers, views
from ort_lite._compiler.tracing.alternatives import Either, without
from ort_lite._compiler.tracing.array import Array, as_array
from ort_lite._compiler.tracing.assumptions import NO_STATE, refuse
from ort_lite._compiler.tracing.branches import readable
from ort_lite._compiler.tracing.dispatch import implements
from ort_lite._compiler.tracing.rebinding import Rebinding, ReboundSnapshot
from ort_lite._compiler.tracing.requirements import record_requirement
from ort_lite._compiler.tracing.storage import Storage
from ort_lite._compiler.tracing.watch import watched
from ort_lite._custom_ops.checks import require
from ort_lite._custom_ops.shapes import TensorSpec, broadcast_shapes, input_names

implements(require, elementwise=True, always=True)(record_requirement)
implements(broadcast_shapes)(views.broadcast_shapes)

Specs = Sequence[TensorSpec | None]


@dataclass(frozen=True)
class TracedBody:
    snapshot: Snapshot
    schema: Schema
    copy_inputs: bool
    is_elementwise: bool
    place: str

    def programs(
        self, specs: Specs, attributes: Mapping[str, Any], count: int | None, kind: bodies.Kind
    ) -> list[Program]:
        return bodies.programs(self._for_node(specs, attributes, count), kind)

    def program_for(
        self, specs: Specs, attributes: Mapping[str, Any], count: int | None, shapes: Sequence[Sequence[int] | None]
    ) -> Program:
        return bodies.program_for(self._for_node(specs, attributes, count), shapes)

    def short_names(self, specs: Specs, typical: Mapping[str, int]) -> set[str]:
        return bodies.short_names((spec.dims or () for spec in specs if spec), typical)

    def _for_node(self, specs: Specs, attributes: Mapping[str, Any], count: int | None) -> bodies.Body:
        operands = (
            bodies.Operand(name, spec.dtype, spec.dims or ()) if spec else None
            for name, spec in zip(input_names(self.schema, len(specs)), specs, strict=True)
        )
        return bodies.Body(
            lambda arrays: self.results(arrays, attributes, count),
            tuple(operands),
            self.copy_inputs,
            self.is_elementwise,
            self.place,
        )

    def results(self, arrays: Sequence[Array | None], attributes: Mapping[str, Any], count: int | None) -> list[Step]:
        """Call the body on stand-ins, and hold what it returns to the signature."""
        snapshot = self.snapshot
        run = functools.partial(self._repeatable_results, snapshot, arrays, attributes, count)
        with handlers.watching_warnings() if snapshot.names & handlers.SETTING_WARNINGS else contextlib.nullcontext():
            return watched(run, arrays) if snapshot.is_partial or snapshot.handles_errors else run()

    def _repeatable_results(
        self, snapshot: Snapshot, arrays: Sequence[Array | None], attributes: Mapping[str, Any], count: int | None
    ) -> list[Step]:
        rebind, known = Rebinding(), handlers.tracing()
        function = (ReboundSnapshot(snapshot, rebind) if known.rebinds_methods else snapshot).function
        inputs = [None if x is None else x.step for x in arrays]
        start = known.checkpoint()
        known.staging.changed_names.clear()
        outputs = self._call(function, rebind, arrays, attributes, count)
        rebind.verify_identity_tests(snapshot)
        # While a pass still learns about sizes, two calls may spell them differently. Another pass then follows.
        if rebind.may_have_state and not known.has_learnt:
            first_call, known.call = known.call, object()
            known.staging.changed_names.clear()
            with known.rewound(start):
                again = [None if x is None else Array(Storage(x, self.copy_inputs), is_in_order=True) for x in inputs]
                is_alike = self._call(function, rebind, again, attributes, count) == outputs
            known.has_learnt |= not is_alike and len(known.guards) > start.guard_count  # which spared it some tests
            if not is_alike and not known.has_learnt:
                refuse(f"a body that computes something else when it is called again{self.place}", NO_STATE)
            known.call = first_call  # a region goes on with the arrays that it had
        return outputs

    def _call(
        self,
        function: Any,
        rebind: Rebinding,
        arrays: Sequence[Array | None],
        attributes: Mapping[str, Any],
        count: int | None,
    ) -> list[Step]:
        given = {name: copy.copy(value) if isinstance(value, list) else value for name, value in attributes.items()}
        given |= {name: rebind(value) for name, value in attributes.items() if isinstance(value, np.ndarray)}
        returned = rebind(function)(*arrays, **given)
        if isinstance(returned, Either):
            returned = without(returned, lambda value: value is None, TypeError, "the body returned None")
        declared = self.schema.output_dtypes([None if x is None else x.dtype for x in arrays])
        if self.schema.returns_sequence and not isinstance(returned, list | tuple):
            raise TypeError("the body returned one array, but must return a tuple or list of them")
        results = list(returned) if self.schema.returns_sequence else [returned]
        if self.schema.outputs[-1].variadic:
            declared *= count or len(results)
        if len(results) != len(declared):
            raise ValueError(f"the node has {len(declared)} outputs, but the body returned {len(results)}")
        return list(map(_as_output, results, declared, itertools.count()))


def _as_output(result: Any, declared: DType, position: int) -> Step:
    if isinstance(result := readable(result), Either):
        message = f"output {position} is not a numpy array of {declared}"
        result = without(result, lambda x: getattr(x, "dtype", np.dtype(object)) != declared, TypeError, message)
        result = as_array(result)
    if not isinstance(result, Array | np.ndarray | np.generic):
        raise TypeError(f"output {position} is {type(result).__name__}, but must be a numpy array of {declared}")
    if result.dtype != declared:
        raise TypeError(
            f"output {position} is {name_of(result.dtype)}, but is declared {declared}; convert it with .astype(), "
            "or change the annotation. A numpy scalar such as np.sqrt(2) widens float32, and math.sqrt(2) does not"
        )
    return as_array(result).step
