"""The kernels of a fused region, and what a session knows of its regions. ``graphs`` finds them."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from ort_lite._base.errors import InvalidNode, describe_exception
from ort_lite._compiler.refusals import SizeNeeded
from ort_lite._custom_ops import node_cache
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite._custom_ops.shapes import TensorSpec, dtypes_of
from ort_lite._host import failures
from ort_lite._host.numpy_node import NumpyNode

if TYPE_CHECKING:
    from ort_lite._compiler.program.program import Program
    from ort_lite._compiler.tracing.bodies import Kind

_MOST_VARIANTS = 32  # compiled during runs, for each region; its numpy body serves any further shapes


class DamagedRegion(InvalidNode):
    """A saved model holds a region that nothing can run."""


class Unfit(Exception):
    """The nodes stay with the runtime. The message says why."""

    @staticmethod
    def because_of(error: Exception) -> Unfit:
        """Raises the error instead, if a signal's handler raised it."""
        if failures.is_interruption(error):
            raise error
        if "guard" in vars(error):  # a rule about sizes, in the compiler's own names for them
            return Unfit("its shapes, as far as they can be told before a run, do not fit together")
        return error if isinstance(error, Unfit) else Unfit(f"it does not compile: {describe_exception(error)}")


class RegionCode:
    """``expected`` has the shapes that most runs will bring. Other shapes get a kernel when they come."""

    def __init__(self, operator: AnyOperator, expected: Sequence[TensorSpec]) -> None:
        self.operator, count = operator, len(operator.schema.outputs)
        node = operator._compiled_node(expected, {}, count)
        if node is None:
            raise Unfit("no compiled kernel serves its types")
        self.node = node
        self.on_numpy = NumpyNode(operator, dtypes_of(expected), {}, count)
        # The runtime trusts what is declared to it, and the expected shapes are only guesses.
        operator.shape(lambda *inputs: None)
        self._known_kernel = functools.lru_cache(maxsize=256)(self._kernel_for)
        self._lock = threading.RLock()
        self._addresses: dict[tuple[str, bool], int] = {}

    def usual_program(self, kind: Kind) -> Program:
        try:
            return next(program for program in self.node.programs(kind) if program.outputs)
        except SizeNeeded as need:
            raise Unfit(f"it {need}, so each size would need a kernel") from None

    @functools.cached_property
    def program(self) -> Program:
        return self.usual_program("usual and large")

    def first_address(self, checked: bool) -> int:
        return self._load(self.program, checked)

    def kernel_for(self, checked: bool, *shapes: tuple[int, ...] | None) -> int | NumpyNode:
        with self._lock:  # so that threads which need one kernel wait for the first
            return self._known_kernel(checked, *shapes)

    def _kernel_for(self, checked: bool, *shapes: tuple[int, ...] | None) -> int | NumpyNode:
        """Without a kernel it gives the numpy body, which serves unusual shapes and raises the error for wrong ones."""
        try:
            program = self.node.program_for(shapes)
            if (program.text, checked) in self._addresses or len(self._addresses) <= _MOST_VARIANTS:
                return self._load(program, checked)
        except (SizeNeeded, Exception) as error:
            if failures.is_interruption(error):
                raise
        return self.on_numpy

    def _load(self, program: Program, checked: bool) -> int:
        key = program.text, checked
        if key not in self._addresses:
            # It declines shapes that break a rule, since the runtime's own nodes accept some of those.
            declining = replace(program, guards=tuple(type(guard)(guard.margin) for guard in program.guards))
            self._addresses[key] = node_cache.load(self.node, declining, checked)
        return self._addresses[key]


def compile_all(codes: Sequence[RegionCode], checked: bool) -> dict[RegionCode, str]:
    """Returns those that fail, each with the reason."""
    distinct, failed = list(dict.fromkeys(codes)), {}
    for number, code in enumerate(distinct, 1):
        if sys.stderr and sys.stderr.isatty():  # the loader's own line, if it must compile, follows on
            print(f"\r\033[K[{number}/{len(distinct)}] ", end="", file=sys.stderr, flush=True)
        try:
            code.first_address(checked)
        except Exception as error:  # whatever went wrong, the runtime still has the nodes
            failed[code] = f"in its region, {Unfit.because_of(error)}"
    if distinct and sys.stderr and sys.stderr.isatty():
        print("\r\033[K", end="", file=sys.stderr, flush=True)
    return failed


class RegionReport(NamedTuple):
    replaced: tuple[str, ...] = ()
    left_out: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Fusion:
    codes: tuple[RegionCode, ...] = ()
    reports: Mapping[str, RegionReport] = field(default_factory=dict)  # by the name of the region's node
    declined: tuple[tuple[str, str], ...] = ()  # nodes that could be in a region but are not, each with the reason

    def __add__(self, other: Fusion) -> Fusion:
        return Fusion(self.codes + other.codes, {**self.reports, **other.reports}, self.declined + other.declined)
