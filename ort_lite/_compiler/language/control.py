"""A kernel's branches and loops as LLVM's blocks. This is the backend that ``syntax`` calls.

A path that ends, at the end of a side or at a ``break``, ``continue`` or ``return``, leaves its block open as an
``Edge``. Once all the edges to a place are known, so are the types there, and each edge converts its values and jumps.
A loop's own edges are not known beforehand. If they need wider types than its head has, it is written again.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llvmlite import ir

from ort_lite._compiler.language import operations, sequences, tables, values
from ort_lite._compiler.syntax.backend import UNBOUND, Backend, Block, Jump, Return, Signal, Variable
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.trace import builder
from ort_lite._compiler.vectors.vector import Vector

_MOST_WIDENINGS = 64  # only a type that nests without end needs more


class Unreachable(Exception):
    """No path gets past this statement."""


class Edge(NamedTuple):
    block: Any
    held: list[Any]


@dataclass
class _Loop:
    carried: Sequence[Variable]  # live at its head
    results: Sequence[Variable]  # live after it
    continues: list[Edge] = field(default_factory=list)
    breaks: list[Edge] = field(default_factory=list)
    errors: list[Exception] = field(default_factory=list)  # which wider types may yet mend


@dataclass
class Paths:
    """The open edges of the function that is being traced."""

    returns: list[Edge] = field(default_factory=list)
    loops: list[_Loop] = field(default_factory=list)


PATHS: ContextVar[Paths] = ContextVar("paths")


def _edge(variables: Sequence[Variable]) -> Edge:
    return Edge(builder().block, [variable.value for variable in variables])


def _assign(variables: Sequence[Variable], held: Sequence[Any]) -> None:
    for variable, value in zip(variables, held, strict=True):
        variable.value = value


def _unified(name: str, held: Sequence[Any]) -> Any:
    try:
        return functools.reduce(values.unified, held)
    except TypeError as error:
        name = "an expression" if name.startswith(".") else name
        raise TypeError(f"{name} must have one type, but has {error}") from None


def _with_variables(edge: Edge) -> Edge:
    builder().position_at_end(edge.block)
    return Edge(edge.block, [*map(tables.variable, edge.held)])


def _jump(edge: Edge, kinds: Sequence[Any], phis: Sequence[Any], target: Any) -> None:
    code = builder()
    code.position_at_end(edge.block)
    for phi, content in zip(phis, values.contents_as(tuple(edge.held), tuple(kinds)), strict=True):
        phi.add_incoming(content, code.block)
    code.branch(target)


def _meeting_place(kinds: Sequence[Any]) -> tuple[Any, list[Any], list[Any]]:
    """A new block, its phis, and the values that they make."""
    code = builder()
    code.position_at_end(block := code.append_basic_block())
    phis = [code.phi(leaf.llvm_type) for leaf in values.leaves(kinds)]
    return block, phis, values.filled(list(kinds), iter(phis))


def join(edges: Sequence[Edge], names: Sequence[str]) -> list[Any]:
    """Go on where the edges meet, and give their values there."""
    if not edges:
        raise Unreachable
    held = list(edges[0].held)
    if len(edges) == 1:
        builder().position_at_end(edges[0].block)
        return held
    differing = [at for at, value in enumerate(held) if any(edge.held[at] is not value for edge in edges)]
    edges = [_with_variables(Edge(edge.block, [edge.held[at] for at in differing])) for edge in edges]
    kinds = [_unified(names[at], [edge.held[place] for edge in edges]) for place, at in enumerate(differing)]
    block, phis, met = _meeting_place(kinds)
    for edge in edges:
        _jump(edge, kinds, phis, block)
    builder().position_at_end(block)
    for at, value in zip(differing, met, strict=True):
        held[at] = value
    return held


def _join_variables(edges: Sequence[Edge], live: Sequence[Variable], variables: Sequence[Variable]) -> None:
    held = join(edges, [variable.name for variable in live])
    _assign(variables, [UNBOUND] * len(variables))
    _assign(live, held)


def _reaches_its_end(block: Callable[[], Signal]) -> bool:
    """Run it, and keep the edge of a jump that ends it."""
    paths = PATHS.get()
    try:
        signal = block()
    except Unreachable:
        return False
    except Exception as error:
        if not paths.loops:
            raise
        paths.loops[-1].errors.append(error)
        return False
    if isinstance(signal, Return):
        paths.returns.append(Edge(builder().block, [signal.value]))
    elif signal is Jump.BREAK:
        paths.loops[-1].breaks.append(_edge(paths.loops[-1].results))
    elif signal is Jump.CONTINUE:
        paths.loops[-1].continues.append(_edge(paths.loops[-1].carried))
    return signal is None


def _fork(condition: Vector) -> tuple[Any, Any]:
    code = builder()
    sides = code.append_basic_block(), code.append_basic_block()
    code.cbranch(condition.value, *sides)
    return sides


class _Checkpoint:
    """What has been written so far, to which a loop goes back."""

    def __init__(self) -> None:
        self.function, self.block, self.paths = builder().function, builder().block, PATHS.get()
        self.lists = [self.function.blocks, self.paths.returns]
        self.lengths = [*map(len, self.lists)]
        self.known = set(self.function.module.globals)

    def restore(self) -> None:
        for items, length in zip(self.lists, self.lengths, strict=True):
            del items[length:]
        self.block.instructions.remove(self.block.terminator)
        self.block.terminator = None
        module = self.function.module
        for name in module.globals.keys() - self.known:  # the tasks of parallel()
            if isinstance(module.globals[name], ir.Function) and module.globals[name].blocks:
                del module.globals[name]


class Control(Backend):
    def truth(self, value: Any) -> Any:
        return operations.truth(value)

    def negation(self, condition: Any) -> Any:
        return operations.negation(condition)

    def identical(self, left: Any, right: Any) -> Any:
        return operations.identical(left, right)

    def branch(self, condition: Any, then: Block, otherwise: Block, variables: Sequence[Variable]) -> Signal:
        if not isinstance(condition, Vector):
            return then() if condition else otherwise()
        before, place = [variable.value for variable in variables], trace.current().place
        live, edges = [variable for variable in variables if variable.is_live()], []
        for block, side in zip(_fork(condition), (then, otherwise), strict=True):
            builder().position_at_end(block)
            _assign(variables, before)
            if _reaches_its_end(side):
                edges.append(_edge(live))
        trace.current().place = place
        _join_variables(edges, live, variables)
        return None

    def repeat(
        self, test: Callable[[], Any], body: Block, orelse: Block | None, variables: Sequence[Variable]
    ) -> Signal:
        endless = sequences.Iteration((), lambda state: test(), lambda state: None, lambda state: ())
        return self._loop(endless, lambda item: body(), orelse, variables)

    def iterate(self, iterable: Any, body: Block, orelse: Block | None, variables: Sequence[Variable]) -> Signal:
        if isinstance(iterable, tuple) and not iterable:
            return orelse() if orelse else None
        return self._loop(sequences.iteration_of(iterable), body, orelse, variables)

    def _loop(
        self, iteration: sequences.Iteration, body: Block, orelse: Block | None, variables: Sequence[Variable]
    ) -> Signal:
        carried = [variable for variable in variables if variable.is_live(Jump.CONTINUE)]
        results = [variable for variable in variables if variable.is_live(Jump.BREAK)]
        entry, place = _with_variables(_edge(carried)), trace.current().place
        kinds, checkpoint = [*map(values.loosened, entry.held)], _Checkpoint()
        for _ in range(_MOST_WIDENINGS):
            head, phis, (state, *held) = _meeting_place([iteration.first, *kinds])
            _jump(Edge(entry.block, [iteration.first, *entry.held]), [iteration.first, *kinds], phis, head)
            builder().position_at_end(head)
            _assign(variables, [UNBOUND] * len(variables))
            _assign(carried, held)
            loop = _Loop(carried, results)
            exhausted = self._turn(loop, iteration, state, body, variables)
            trace.current().place = place
            edges = [*map(_with_variables, loop.continues)]
            wider = [
                _unified(variable.name, [kinds[at], *(edge.held[at] for edge in edges)])
                for at, variable in enumerate(carried)
            ]
            if values.type_key(wider) == values.type_key(kinds):
                break
            kinds = wider
            checkpoint.restore()
        else:
            raise TypeError("the type of a variable grows with each turn of this loop")
        if loop.errors:
            raise loop.errors[0]
        if edges:  # through one latch, or LLVM would make a nest of loops
            latch, latch_phis, held = _meeting_place(kinds)
            back = Edge(latch, [iteration.following(state), *held])
            _jump(back, [iteration.first, *kinds], phis, head)
            for edge in edges:
                _jump(edge, kinds, latch_phis, latch)
        if exhausted:
            builder().position_at_end(exhausted.block)
            _assign(variables, exhausted.held)
            if orelse is None or _reaches_its_end(orelse):
                loop.breaks.insert(0, _edge(results))
        trace.current().place = place
        _join_variables(loop.breaks, results, variables)
        return None

    def _turn(
        self, loop: _Loop, iteration: sequences.Iteration, state: Any, body: Block, variables: Sequence[Variable]
    ) -> Edge | None:
        """Write the test and the body, and give the edge on which the test fails."""
        loops = PATHS.get().loops
        loops.append(loop)
        try:
            condition, exhausted = iteration.goes_on(state), None
            if isinstance(condition, Vector):
                inside, outside = _fork(condition)
                exhausted = Edge(outside, _edge(variables).held)
                builder().position_at_end(inside)
            elif not condition:
                return _edge(variables)
            if _reaches_its_end(lambda: body(iteration.item(state))):
                loop.continues.append(_edge(loop.carried))
            return exhausted
        except Unreachable:  # the test always fails the kernel
            return None
        finally:
            loops.pop()
