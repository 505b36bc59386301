"""What a program with barriers is scheduled to: statements, which run in order.

A step that has been computed is stood for by a ``Stored``. One of rank 0 is a number in a register. Any other lies in a
``Cell``, and when an array is updated in place, its new version lies in the same cell as the old.
"""

import math
from dataclasses import dataclass
from typing import TypeAlias

from ort_lite._base.element_types import DType
from ort_lite._compiler.program import steps
from ort_lite._compiler.program.blocks import Guard
from ort_lite._compiler.program.expressions import Computed, Size, Turn, late_in
from ort_lite._compiler.program.sizes import USUAL_SIZE, Shape, guess, maximum
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.scheduling.loop_body import Value
from ort_lite._compiler.scheduling.nests import Nest
from ort_lite._compiler.scheduling.schedule import Schedule


class Stored(steps.Input):
    """To the statements that read it, it is an input."""


@dataclass(eq=False)
class Cell:
    """Memory that is kept from one turn of a loop to the next, and only ever grows."""

    dtype: DType
    is_fixed: bool = True  # whether it keeps the memory that it first got
    output: tuple[int, Shape] | None = None  # the position and shape of the output whose memory it is


@dataclass(frozen=True)
class Let:
    number: Stored
    value: Value


@dataclass(frozen=True)
class Bind:
    size: Computed
    value: Value


@dataclass(frozen=True)
class Test:
    """A ``Check``, with values for its steps."""

    holds: Value
    message: str
    details: tuple[Value | Size | Shape | str, ...]


@dataclass(frozen=True)
class Reserve:
    """Makes room in the cell for the array, and keeps so many of its first elements."""

    array: Stored
    cell: Cell
    kept: Size = 0


@dataclass(frozen=True)
class Name:
    """The array is what the cell now holds."""

    array: Stored
    cell: Cell


@dataclass(frozen=True)
class Compute:
    """Runs groups of loops, whose results go to these arrays."""

    schedule: Schedule
    arrays: tuple[Stored, ...]
    names: dict[Step, Step]  # the program's step for each of the schedule's, to explain it
    work: Size


@dataclass(frozen=True)
class Scatter:
    """Runs a nest in its order. With a function, it combines each value with the one in memory."""

    nest: Nest
    is_threaded: bool  # whether the threads share its outermost loop


@dataclass(frozen=True)
class Call:
    routine: steps.Routine
    arrays: tuple[Step, ...]  # its operands, and then its results


@dataclass(frozen=True)
class Yield:
    """Ends a block: all at once, it sets the numbers, and gives each first cell the memory of the second."""

    numbers: tuple[tuple[Stored, Value], ...]
    cells: tuple[tuple[Cell, Cell], ...]


@dataclass(frozen=True)
class Choose:
    condition: Value
    then: list["Statement"]
    otherwise: list["Statement"]
    numbers: tuple[Stored, ...]  # that both arms yield


@dataclass(frozen=True)
class Repeat:
    """``prologue`` has the work that is the same in every turn. It runs once, unless there is no turn."""

    turns: Size | None
    turn: Turn
    flag: Stored | None
    numbers: tuple[tuple[Stored, Value], ...]  # that it carries, each with its first value
    prologue: list["Statement"]
    body: list["Statement"]
    shared: list[Cell] | None  # if the threads share the turns: the cells that those update


Statement: TypeAlias = Guard | Let | Bind | Test | Reserve | Name | Compute | Scatter | Call | Yield | Choose | Repeat


def cost_of(statements: list[Statement]) -> Size:
    """Roughly, in the bridge's simple operations. Late sizes are guessed."""

    def estimate(size: Size) -> Size:
        return guess(size) if late_in(size) else size

    cost: Size = 0
    for statement in statements:
        if isinstance(statement, Repeat):
            turns = USUAL_SIZE if statement.turns is None else maximum(estimate(statement.turns), 0)
            cost += turns * cost_of(statement.body)
        elif isinstance(statement, Choose):
            cost += max(cost_of(statement.then), cost_of(statement.otherwise), key=guess)
        else:
            cost += estimate(work_in(statement)) + 1
    return cost


def work_in(statement: Statement) -> Size:
    """How many elements it passes over, but for those of its blocks."""
    if isinstance(statement, Scatter):
        return math.prod(variable.extent for variable in statement.nest.variables)
    if isinstance(statement, Call):
        return sum(array.count for array in statement.arrays)
    return statement.work if isinstance(statement, Compute) else 0


def with_nested(statements: list[Statement]) -> list[Statement]:
    found = list(statements)
    for statement in found:
        if isinstance(statement, Choose):
            found += statement.then + statement.otherwise
        elif isinstance(statement, Repeat):
            found += statement.prologue + statement.body
    return found
