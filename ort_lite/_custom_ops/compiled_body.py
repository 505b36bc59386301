"""A body that the array compiler takes, and its globals as they were when a session opened."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ort_lite._base.element_types import NUMPY_CODES, DType
from ort_lite._base.schema import Schema
from ort_lite._compiler.machine.fingerprint import python_fingerprint
from ort_lite._compiler.snapshot import Snapshot

if TYPE_CHECKING:
    from ort_lite._compiler.program.steps import Step
    from ort_lite._compiler.tracing.array import Array
    from ort_lite._custom_ops.traced_body import TracedBody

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
    fingerprint: str | None = None  # of what the snapshot holds, unless some of that cannot be hashed

    def frozen(self) -> "CompiledBody":
        """The body with its globals as they are now, or as they first were under ``sharing_globals``."""
        if self.snapshot:
            return self
        frozen_bodies = _frozen_bodies.get({})
        if self not in frozen_bodies:
            fingerprint, snapshot = self.current_fingerprint(), Snapshot(self.function)
            frozen_bodies[self] = dataclasses.replace(
                self, snapshot=snapshot, fingerprint=None if snapshot.is_partial else fingerprint
            )
        return frozen_bodies[self]

    def current_fingerprint(self) -> str | None:
        """With the globals as they are now."""
        if not inspect.isfunction(self.function):  # a region, which is cached with its model
            return None
        return python_fingerprint(self.function, self.schema, self.copy_inputs, self.is_elementwise)

    def serves(self, dtypes: Sequence[DType | None]) -> bool:
        present = [dtype for dtype in (*dtypes, *self.schema.output_dtypes(dtypes)) if dtype is not None]
        return all(dtype.kind in "biuf" and dtype.newbyteorder("=") in NUMPY_CODES for dtype in present)

    def traced(self) -> "TracedBody":
        # A session that finds its kernels in the cache never comes here, and is spared the tracer's import.
        from ort_lite._custom_ops.traced_body import TracedBody

        snapshot = self.snapshot or Snapshot(self.function)
        return TracedBody(snapshot, self.schema, self.copy_inputs, self.is_elementwise, self.place)

    def results(
        self, arrays: Sequence["Array | None"], attributes: Mapping[str, Any], count: int | None
    ) -> list["Step"]:
        return self.traced().results(arrays, attributes, count)

    @property
    def place(self) -> str:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return f" ({code.co_filename}:{code.co_firstlineno} in {code.co_name})" if code else ""
