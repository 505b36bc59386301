"""Emits the statements of a program with barriers. Its numbers are stack slots, which LLVM promotes to registers."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ort_lite._compiler.codegen.cells import Allocation
from ort_lite._compiler.codegen.functions import as_vector
from ort_lite._compiler.codegen.groups import constant_tensor, emit_schedule
from ort_lite._compiler.codegen.loops import emit_nest, emit_rows
from ort_lite._compiler.codegen.scope import Scope
from ort_lite._compiler.kernels.arguments import Output
from ort_lite._compiler.kernels.resources import parallel
from ort_lite._compiler.kernels.tensor import Tensor
from ort_lite._compiler.program import steps
from ort_lite._compiler.program.blocks import Guard
from ort_lite._compiler.program.steps import BOOL, INT64, Step
from ort_lite._compiler.routines import control
from ort_lite._compiler.routines.control import when, while_loop
from ort_lite._compiler.scheduling.loop_body import Load, Value, walk
from ort_lite._compiler.scheduling.statements import (
    Bind,
    Call,
    Cell,
    Choose,
    Compute,
    Let,
    Name,
    Repeat,
    Reserve,
    Scatter,
    Statement,
    Test,
    Yield,
    cost_of,
    with_nested,
    work_in,
)
from ort_lite._compiler.vectors import trace
from ort_lite._compiler.vectors.failure import fail, fail_unless
from ort_lite._compiler.vectors.trace import I32, I64, builder
from ort_lite._compiler.vectors.vector import Vector, computed_as, constant, convert, smaller

_COST_OF_A_SCATTERED_ELEMENT = 4
_ENDLESS = 2**63 - 1
_WORK_BETWEEN_POLLS = 1 << 16  # turns and elements


def emit_statements(statements: Sequence[Statement], scope: Scope) -> None:
    _Function().emit(statements, scope)


def test_guard(guard: Guard, scope: Scope) -> None:
    assert guard.message is not None
    fail_unless(scope.size(guard.margin) >= 0, guard.message, *(detail_of(detail, scope) for detail in guard.details))


def detail_of(detail: Any, scope: Scope) -> Any:
    """For a message: text, a shape, a size or a value."""
    if isinstance(detail, tuple):
        return tuple(map(scope.size, detail))
    if isinstance(detail, Value):
        return _number(detail, scope)
    return detail if isinstance(detail, str) else scope.size(detail)


def _number(value: Value, scope: Scope) -> Vector:
    _add_constants([value], scope)
    number = scope.value(value)
    return as_vector(number.astype(np.float16) if value.dtype == np.float16 else number, value.dtype)


def _add_constants(values: Iterable[Value], scope: Scope) -> None:
    for value in walk(values):
        if isinstance(value, Load) and isinstance(value.detail, steps.Constant):
            scope.tensors[value.detail] = constant_tensor(value.detail)


class _Function:
    """The variables of one function: the kernel's, or a task's."""

    def __init__(self) -> None:
        self._allocations: dict[Cell, Allocation] = {}
        self._variables: dict[Step, control.Cell] = {}
        self._allowance = control.Cell(constant(_WORK_BETWEEN_POLLS, INT64))

    def _allocation(self, cell: Cell) -> Allocation:
        if cell not in self._allocations:
            self._allocations[cell] = Allocation(cell.dtype)
        return self._allocations[cell]

    def emit(self, statements: Sequence[Statement], scope: Scope) -> None:
        for statement in statements:
            self._emit(statement, scope)
            if scope.is_repeated and (work := work_in(statement)) not in (0, 1):
                self._spend(scope.size(work))

    def _emit(self, statement: Statement, scope: Scope) -> None:
        match statement:
            case Guard():
                test_guard(statement, scope)
            case Test():
                with builder().if_then((~convert(_number(statement.holds, scope), BOOL)).value, likely=False):
                    failing = scope.inner()
                    fail(statement.message, *(detail_of(detail, failing) for detail in statement.details))
            case Let():
                scope.numbers[statement.number] = _number(statement.value, scope)
            case Bind():
                scope.symbols[statement.size.text] = _number(statement.value, scope)
            case Reserve():
                scope.tensors[statement.array] = self._reserve(statement, scope)
            case Name():
                count = scope.size(statement.array.count)
                scope.tensors[statement.array] = self._allocation(statement.cell).first(count)
            case Compute():
                buffers = zip(statement.schedule.buffers, statement.arrays, strict=True)
                scope.tensors.update({buffer: scope.tensors[array] for buffer, array in buffers})
                emit_schedule(statement.schedule, scope.inner())
            case Scatter():
                _scatter(statement, scope)
            case Call():
                _call(statement, scope)
            case Yield():
                self._yield(statement, scope)
            case Choose():
                self._choose(statement, scope)
            case Repeat():
                self._repeat(statement, scope)

    def _reserve(self, statement: Reserve, scope: Scope) -> Tensor:
        allocation, array = self._allocation(statement.cell), statement.array
        if statement.cell.output is None:
            return allocation.reserve(array.shape, scope, statement.kept)
        position, shape = statement.cell.output
        allocation.set(Output(array.dtype, I64(position)).allocate(tuple(map(scope.size, shape))))
        return allocation.get()

    def _yield(self, statement: Yield, scope: Scope) -> None:
        for number, value in statement.numbers:
            self._variables[number].set(_number(value, scope))
        moves = dict(statement.cells)
        spare = [target for target in moves if target not in moves.values()]
        moves |= zip([source for source in moves.values() if source not in moves], spare, strict=True)
        held = {target: self._allocation(source).get() for target, source in moves.items()}
        for target, tensor in held.items():
            self._allocation(target).set(tensor)

    def _read(self, numbers: Iterable[Step], scope: Scope) -> None:
        scope.numbers.update({number: self._variables[number].get() for number in numbers})

    def _choose(self, statement: Choose, scope: Scope) -> None:
        for number in statement.numbers:
            self._variables[number] = control.Cell(constant(0, computed_as(number.dtype)))
        with builder().if_else(_number(statement.condition, scope).value) as arms:
            for arm, statements in zip(arms, (statement.then, statement.otherwise), strict=True):
                with arm:
                    self.emit(statements, scope.inner())
        self._read(statement.numbers, scope)

    def _repeat(self, statement: Repeat, outside: Scope) -> None:
        for number, value in statement.numbers:
            self._variables[number] = control.Cell(_number(value, outside))
        count = outside.size(_ENDLESS if statement.turns is None else statement.turns)
        with when(self._goes_on(statement, outside.size(0), count)):
            self.emit(statement.prologue, scope := outside.inner())
            if statement.shared is None:
                self._turns(statement, scope.size(0), count, scope)
            else:
                self._share_turns(statement, count, scope)
        self._read([number for number, _ in statement.numbers], outside)

    def _goes_on(self, statement: Repeat, turn: Vector, stop: Vector) -> Vector:
        return turn < stop if statement.flag is None else (turn < stop) & self._variables[statement.flag].get()

    def _turns(self, statement: Repeat, start: Vector, stop: Vector, scope: Scope) -> None:
        """A loop of scalar code polls between runs of turns, which leaves LLVM a plain loop to optimize."""
        turn, scope.is_repeated = control.Cell(start), True
        is_plain = not any(isinstance(x, Repeat) or work_in(x) not in (0, 1) for x in with_nested(statement.body))

        def make_turn() -> None:
            scope.symbols[statement.turn.text] = at = turn.get()
            self._read([number for number, _ in statement.numbers], scope)
            self.emit(statement.body, scope)
            turn.set(at + 1)

        with while_loop(lambda: self._goes_on(statement, turn.get(), stop)):
            first = turn.get()
            if is_plain:
                last = first + smaller(stop - first, _WORK_BETWEEN_POLLS)
                with while_loop(lambda: self._goes_on(statement, turn.get(), last)):
                    make_turn()
            else:
                make_turn()
            self._spend(turn.get() - first)
            with builder().if_then((self._allowance.get() <= 0).value, likely=False):
                self._poll()

    def _spend(self, work: Vector) -> None:
        self._allowance.set(self._allowance.get() - work)

    def _poll(self) -> None:
        trace.return_if(builder().icmp_signed("!=", trace.external("ort_lite_poll", I32), I32(0)))
        self._allowance.set(constant(_WORK_BETWEEN_POLLS, INT64))

    def _share_turns(self, statement: Repeat, count: Vector, scope: Scope) -> None:
        cells, body = statement.shared or [], with_nested(statement.body)
        unpacked, parcel = scope.parcel(_read_by(body))

        @trace.inline
        def run(start: Vector, stop: Vector, tensors: Sequence[Tensor], *received: Any) -> None:
            task = _Function()
            for cell, tensor in zip(cells, tensors, strict=True):
                task._allocation(cell).set(tensor)
            task._turns(statement, as_vector(start, INT64), as_vector(stop, INT64), unpacked(*received))

        cost = cost_of(statement.body)
        self._poll()  # which also tells the bridge that these tasks may be long
        parallel(run, count, scope.size(cost), tuple(self._allocation(cell).get() for cell in cells), *parcel)


def _read_by(statements: Sequence[Statement]) -> set[Step]:
    values: list[Value] = []
    arrays: set[Step] = set()
    for statement in statements:
        match statement:
            case Let() | Bind():
                values.append(statement.value)
            case Test():
                values += [x for x in (statement.holds, *statement.details) if isinstance(x, Value)]
            case Choose():
                values.append(statement.condition)
            case Yield() | Repeat():
                values += [value for _, value in statement.numbers]
            case Scatter():
                values += statement.nest.all_values
            case Call():
                arrays.update(statement.arrays)
            case Compute():
                nests = (nest for group in statement.schedule.groups for stage in group.stages for nest in stage.nests)
                values += [value for nest in nests for value in nest.all_values]
    loaded = {value.detail for value in walk(values) if isinstance(value, Load)}
    return {step for step in arrays | loaded if isinstance(step, steps.Input)}


def _scatter(statement: Scatter, scope: Scope) -> None:
    nest = statement.nest
    _add_constants(nest.all_values, scope)
    if not statement.is_threaded:
        emit_nest(nest, scope)
        return
    unpacked, parcel = scope.parcel({value.detail for value in nest.all_values if isinstance(value, Load)})

    @trace.inline
    def run(start: Vector, stop: Vector, *received: Any) -> None:
        emit_rows(nest, as_vector(start, INT64), as_vector(stop, INT64), unpacked(*received))

    rows, *others = (scope.size(variable.extent) for variable in nest.variables)
    with when(rows > 0):
        parallel(run, rows, math.prod(others) * (1 if nest.vector else _COST_OF_A_SCATTERED_ELEMENT), *parcel)


def _call(statement: Call, scope: Scope) -> None:
    routine = statement.routine
    tensors = tuple(
        Tensor.over(scope.tensors[array].pointer, scope.size(array.count), array.dtype) for array in statement.arrays
    )
    sizes = tuple(size if isinstance(size, int) else scope.size(size) for size in routine.arguments)

    @trace.inline
    def run(start: Any, stop: Any, *arguments: Any) -> None:
        trace.call(routine.function, *arguments, **dict(routine.settings))

    if scope.is_repeated:  # a task's scratch memory ends with it
        parallel(run, 1, 1, *tensors, *sizes)
    else:
        run(0, 1, *tensors, *sizes)
