"""Has a job emit its kernel as LLVM's text."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any, Protocol

from ort_lite._compiler.machine import optimizer
from ort_lite._compiler.machine.optimizer import KernelIR, Processor
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.target import Target


class Job(Protocol):
    """Something to compile: a hand-written kernel for some types, or a traced body."""

    @property
    def title(self) -> str: ...
    @property
    def identity(self) -> tuple[Any, ...]:
        """Everything that its code depends on, for the key of the cache."""

    def emit(self, unit: trace.Unit, symbol: str) -> None: ...


def _front_end(unit: trace.Unit) -> Any:
    from ort_lite._compiler.language.functions import Functions  # a warm start has no need of it

    return Functions(unit)


def ir_of(job: Job, target: Target, checked: bool = False) -> KernelIR:
    with optimizer.lock, _few_collections():
        unit = trace.Unit(target, checked, _front_end)
        job.emit(unit, optimizer.ENTRY)
        return KernelIR(
            tuple(map(str, unit.modules)), Processor(target.triple, target.cpu, target.features), unit.is_fallback
        )


@contextlib.contextmanager
def _few_collections() -> Iterator[None]:
    """Emitting makes so many objects that collecting garbage at the usual rate would add a fifth to its time."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], 50_000))
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def assembly(job: Job, target: Target) -> str:
    return optimizer.assembly(ir_of(job, target))
