"""A body that the array compiler takes, and one call of it on stand-ins."""

import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_lite._base.element_types import DType, name_of
from ort_lite._base.schema import Schema
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.tracing import handlers
from ort_lite._compiler.tracing.array import Array, as_array, is_number_type
from ort_lite._compiler.tracing.assumptions import NO_STATE, refuse
from ort_lite._compiler.tracing.rebinding import Rebinding, ReboundSnapshot
from ort_lite._compiler.tracing.selection import Selection, refuse_selection
from ort_lite._compiler.tracing.snapshot import Snapshot
from ort_lite._compiler.tracing.storage import Storage
from ort_lite._compiler.tracing.watch import watched

FrozenBodies = dict["CompiledBody", "CompiledBody"]
_frozen_bodies: ContextVar[FrozenBodies] = ContextVar("frozen bodies")


@contextlib.contextmanager
def sharing_globals(frozen_bodies: FrozenBodies) -> Iterator[None]:
    """A session keeps ``frozen_bodies``, so each later load of its model sees the globals that the first did."""
    token = _frozen_bodies.set(frozen_bodies)
    try:
        yield
    finally:
        _frozen_bodies.reset(token)


@dataclass(frozen=True, eq=False)
class CompiledBody:
    function: Callable[..., Any]
    schema: Schema
    copy_inputs: bool
    is_elementwise: bool
    has_standard_form: bool = False
    snapshot: Snapshot | None = None

    def frozen(self) -> "CompiledBody":
        """The body with its globals as they are now, or as they first were under ``sharing_globals``."""
        if self.snapshot:
            return self
        frozen_bodies = _frozen_bodies.get({})
        if self not in frozen_bodies:
            frozen_bodies[self] = dataclasses.replace(self, snapshot=Snapshot(self.function))
        return frozen_bodies[self]

    def serves(self, dtypes: Sequence[DType | None]) -> bool:
        return all(dtype is None or is_number_type(dtype) for dtype in (*dtypes, *self.schema.output_dtypes(dtypes)))

    def results(self, arrays: Sequence[Array | None], attributes: Mapping[str, Any], count: int | None) -> list[Step]:
        """Call the body on stand-ins, and hold what it returns to the signature."""
        snapshot = self.snapshot or Snapshot(self.function)
        run = functools.partial(self._repeatable_results, snapshot, arrays, attributes, count)
        with handlers.watching_warnings() if snapshot.names & handlers.SETTING_WARNINGS else contextlib.nullcontext():
            return watched(run, arrays) if snapshot.is_partial or snapshot.handles_errors else run()

    def _repeatable_results(
        self, snapshot: Snapshot, arrays: Sequence[Array | None], attributes: Mapping[str, Any], count: int | None
    ) -> list[Step]:
        rebind, known = Rebinding(), handlers.tracing()
        function = (ReboundSnapshot(snapshot, rebind) if known.rebinds_methods else snapshot).function
        inputs = [None if x is None else x.step for x in arrays]
        outputs = self._call(function, rebind, arrays, attributes, count)
        # While a pass still learns about sizes, two calls may spell them differently. Another pass then follows.
        if rebind.may_have_state and not known.has_learnt:
            first_call, known.call = known.call, object()
            again = [None if x is None else Array(Storage(x, self.copy_inputs), is_in_order=True) for x in inputs]
            if self._call(function, rebind, again, attributes, count) != outputs:
                refuse(f"a body that computes something else when it is called again{self.place}", NO_STATE)
            known.call = first_call  # a region goes on with the arrays that it had
        return outputs

    @property
    def place(self) -> str:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return f" ({code.co_filename}:{code.co_firstlineno} in {code.co_name})" if code else ""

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
    if isinstance(result, Selection):
        refuse_selection()
    if not isinstance(result, Array | np.ndarray | np.generic):
        raise TypeError(f"output {position} is {type(result).__name__}, but must be a numpy array of {declared}")
    if result.dtype != declared:
        raise TypeError(
            f"output {position} is {name_of(result.dtype)}, but is declared {declared}; convert it with .astype(), "
            "or change the annotation. A numpy scalar such as np.sqrt(2) widens float32, and math.sqrt(2) does not"
        )
    return as_array(result).step
