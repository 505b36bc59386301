"""A program's steps as standard nodes."""

import functools
import math
from collections import Counter
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.blocks import Binding, Block, Branch, Check, Guard, Loop
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.program import Program, name_of
from ort_lite._compiler.program.sizes import Shape, maximum
from ort_lite._compiler.program.steps import Special, Step
from ort_lite._compiler.standard_form import layout, reductions, updates
from ort_lite._compiler.standard_form.sizes import SizeNodes
from ort_lite._compiler.standard_form.values import (
    BOOL,
    FORMS,
    INT64,
    GraphBuilder,
    Kind,
    Nodes,
    Subgraph,
    Value,
    applied,
)

DIFFERENCE = (
    "The standard form assumes valid inputs: of the body's errors, it keeps only an index out of range "
    "and an overflow of arithmetic on sizes. "
    "Floats may round differently, and a zero or a NaN may lose its sign."
)


def write(program: Program, graph: GraphBuilder, inputs: Sequence[Any]) -> list[Any]:
    """Add a general program to ``graph``, and return its outputs."""
    nodes = Nodes(graph)
    values = [None if dtype is None else nodes.input(x, dtype) for x, dtype in zip(inputs, program.dtypes, strict=True)]
    with np.errstate(all="ignore"):
        sizes, effects = SizeNodes(nodes, program, values), (*program.guards, *program.effects)
        outputs = _Translation(Block(effects, program.outputs, ()), sizes, values, {}).results()
    return [nodes.written(x if x.array is None else x.call("Identity")) for x in outputs]


class _Translation:
    """Of one block. ``known`` has the values from around it, and its parameters."""

    def __init__(
        self, block: Block, sizes: SizeNodes, inputs: Sequence[Value | None], known: dict[Step, Value]
    ) -> None:
        self._block, self._nodes, self._sizes, self._inputs, self._values = block, sizes.nodes, sizes, inputs, known
        self._checks = [x.holds for x in block.effects if isinstance(x, Check) and x.error is OverflowError]
        self._bindings = [effect for effect in block.effects if isinstance(effect, Binding)]
        needed = [*(binding.step for binding in self._bindings), *block.results]
        self._steps = steps.in_order([*needed, *self._checks], known)
        self._uses = Counter([*needed, *(operand for step in self._steps for operand in step.operands), *known])

    def results(self) -> list[Value]:
        self._bind(self._values)
        for step in self._steps:
            self._values[step] = self._translated(step, [self._values[operand] for operand in step.operands])
            self._bind([step])
        found = [self._values[step] for step in self._block.results]
        return [*map(self._checked, found[:1]), *found[1:]]

    def _bind(self, translated: Container[Step]) -> None:
        for binding in self._bindings:
            if binding.step in translated:
                self._sizes.bind(binding.size, self._values[binding.step])

    def _checked(self, output: Value) -> Value:
        """A Slice for a plain index never fails, nor does a Mul. A Gather does, and the output is made to need it."""
        guards = [guard for guard in self._block.effects if isinstance(guard, Guard)]
        failures = [self._sizes.scalar(guard.margin) < 0 for guard in guards if _is_enforced(guard)]
        failures += [~self._values[holds] for holds in self._checks]
        if not failures:
            return output
        is_outside = functools.reduce(np.logical_or, failures)
        zero = self._nodes.call("Gather", [[0], is_outside.cast(INT64)], INT64)
        return output.call("Reshape", output.call("Shape", dtype=INT64) + zero)

    def _translated(self, step: Step, operands: list[Any]) -> Any:
        match step:
            case steps.Input():
                return self._inputs[step.position]
            case steps.Constant():
                return self._nodes.constant(step.array)
            case steps.SizeValue():
                return self._sizes.scalar(step.size)
            case steps.Range():
                return self._sizes.counting(step.count)
            case steps.Map(function=Special.CAST | Special.BITS):
                return FORMS[step.function](operands[0], step.dtype)
            case steps.Map(function=Special.POSITION):  # Gather checks an index, and counts a negative one from the end
                return self._nodes.call("Range", [0, operands[1], 1], INT64).call("Gather", operands[0])
            case steps.Map(function=np.divide) if (mean := self._mean(*step.operands)) is not None:
                return mean
            case steps.Map():
                return applied(step.function, *(self._values[x] for x in _without_broadcasts(step.operands)))
            case steps.Reduce():
                return reductions.reduced(operands[0], step, True, self._sizes)
            case steps.Scan():
                return reductions.scanned(operands[0], step.function, step.axis, step.shape[step.axis])
            case steps.MatMul():
                return reductions.product(*(self._values[x] for x in _without_leading_ones(step)))
            case steps.Broadcast():
                return layout.expanded(operands[0], step.source.shape, step.shape, self._sizes)
            case steps.Reshape():
                return self._reshaped(step.source, step.shape)
            case steps.Transpose():
                return operands[0].call("Transpose", perm=list(step.order))
            case steps.Slice():
                return self._sliced(step)
            case steps.Concatenate():
                return self._nodes.call("Concat", operands, step.dtype, axis=step.axis)
            case steps.Gather():
                return self._gathered(step, step.shape)
            case steps.Places():
                return layout.reshaped(self._sizes.counting(step.count), (step.count,), step.shape, self._sizes)
            case steps.Unwritten():
                return layout.expanded(self._nodes.constant(0, step.dtype), (), step.shape, self._sizes)
            case steps.Update():
                return updates.updated(step, operands, self._sizes)
            case steps.Routine() if step.function in FORMS:
                return FORMS[step.function](step, operands, self._sizes)
            case Loop():
                return self._loop(step, operands)
            case Branch():
                return self._branch(step, operands)
            case steps.Result():
                return operands[0][step.position]
        raise NotImplementedError(f"standard ONNX has nothing for its {name_of(step)}, so the model needs the library")

    def _loop(self, loop: Loop, operands: list[Value]) -> list[Value]:
        nodes, count = self._nodes, len(loop.parameters)
        turn, goes_on = nodes.input(None, INT64), nodes.input(None, BOOL)
        carried = {parameter: nodes.input(None, parameter.dtype) for parameter in loop.parameters}
        sizes = self._sizes.for_block()
        sizes.bind(loop.turn, turn)
        nexts = _Translation(loop.body, sizes, self._inputs, self._values | carried).results()
        ranks = [len(parameter.shape) for parameter in loop.parameters]
        body = Subgraph(
            [(turn, 0), (goes_on, 0), *zip(carried.values(), ranks, strict=True)],
            [(goes_on if loop.flag is None else nexts[loop.flag], 0), *zip(nexts, ranks, strict=True)],
        )
        turns = self._sizes.scalar(layout.END if loop.turns is None else maximum(loop.turns, 0))
        starts = nodes.constant(True) if loop.flag is None else operands[loop.flag]
        captured = self._captured(loop, operands[count:])
        return nodes.control_flow("Loop", [turns, starts, *operands[:count]], captured, _kinds(loop.body), body=body)

    def _branch(self, branch: Branch, operands: list[Value]) -> list[Value]:
        kinds, arms = _kinds(branch.then), {}
        for name, block in (("then_branch", branch.then), ("else_branch", branch.otherwise)):
            results = _Translation(block, self._sizes.for_block(), self._inputs, dict(self._values)).results()
            arms[name] = Subgraph([], [(value, rank) for value, (_, rank) in zip(results, kinds, strict=True)])
        return self._nodes.control_flow("If", operands[:1], self._captured(branch, operands[1:]), kinds, **arms)

    def _captured(self, barrier: Step, values: list[Value]) -> list[Value]:
        return [*values, *(self._sizes.scalar(late.size) for late in sorted(barrier.late, key=str))]

    def _reshaped(self, source: Step, shape: Shape) -> Any:
        """A reduction or a Gather can often give the new shape itself."""
        if self._uses[source] == 1 and isinstance(source, steps.Gather):
            return self._gathered(source, shape)
        if self._uses[source] == 1 and isinstance(source, steps.Reduce) and shape == _without_axes(source):
            return reductions.reduced(self._values[source.source], source, False, self._sizes)
        return layout.reshaped(self._values[source], source.shape, shape, self._sizes)

    def _mean(self, dividend: Step, divisor: Step) -> Value | None:
        """ReduceMean, where the count is known. It would not give NaN for an empty axis."""
        total = dividend.source if isinstance(dividend, steps.Reshape) else dividend
        if not isinstance(total, steps.Reduce) or total.function is not np.add or self._uses[total] > 1:
            return None
        if self._values[total.source].op_type == "Pow":  # ONNX Runtime 1.24 takes any power here for a layer norm's 2
            return None
        count = math.prod(total.source.shape[axis] for axis in total.axes)
        if (
            not count
            or self._values[divisor].number != count
            or dividend.shape not in (total.shape, _without_axes(total))
        ):
            return None
        return reductions.reduction("Mean", self._values[total.source], total.axes, keepdims=total is dividend)

    def _sliced(self, step: Step) -> Value:
        slices: list[steps.Slice] = []
        while isinstance(step, steps.Slice) and all(step.axis != other.axis for other in slices):
            slices.insert(0, step)
            step = step.source
        return layout.sliced(self._values[step], slices, self._sizes)

    def _gathered(self, step: steps.Gather, shape: Shape) -> Value:
        """Its result, reshaped to ``shape``."""
        (table, positions), axis = step.operands, step.axis
        unshaped = positions.source if isinstance(positions, steps.Reshape) else positions
        indices = self._values[_unchecked(unshaped, table.shape[axis])]
        if positions.shape == steps.with_size((1,) * len(step.shape), axis, step.shape[axis]):
            picked = self._values[table].call("Gather", indices, axis=axis)
            made = (*table.shape[:axis], *unshaped.shape, *table.shape[axis + 1 :])
            return layout.reshaped(picked, made, shape, self._sizes)
        indices = layout.reshaped(indices, unshaped.shape, positions.shape, self._sizes)
        indices = layout.expanded(indices, positions.shape, step.shape, self._sizes)
        whole = steps.with_size(step.shape, axis, table.shape[axis])
        source = layout.expanded(self._values[table], table.shape, whole, self._sizes)
        return layout.reshaped(source.call("GatherElements", indices, axis=axis), step.shape, shape, self._sizes)


def _kinds(block: Block) -> list[Kind]:
    return [(step.dtype, len(step.shape)) for step in block.results]


def _is_enforced(guard: Guard) -> bool:
    return guard.error is OverflowError or guard.bounds_an_index


def _unchecked(positions: Step, length: Size) -> Step:
    """The indices as the body gave them, where the node that reads by them makes the same check."""
    is_checked = isinstance(positions, steps.Map) and positions.function is Special.POSITION
    return positions.source if is_checked and positions.operands[1] is steps.size_value(length) else positions


def _without_axes(step: steps.Reduce) -> Shape:
    return tuple(size for axis, size in enumerate(step.shape) if axis not in step.axes)


def _without_broadcasts(operands: Sequence[Step]) -> list[Step]:
    """A broadcast is needless where the other operands have the sizes that it adds."""
    needed = list(operands)
    for position, operand in enumerate(operands):
        if isinstance(operand, steps.Broadcast):
            trial = [*needed[:position], operand.source, *needed[position + 1 :]]
            if _placed_sizes(operand) <= set().union(*map(_placed_sizes, trial)):
                needed = trial
    return needed


def _placed_sizes(step: Step) -> set[tuple[int, Size]]:
    """Each size with its axis, counted from the back. Every axis also counts as one of size 1."""
    return {(axis, size) for axis, found in enumerate(reversed(step.shape)) for size in (found, 1)}


def _without_leading_ones(step: steps.MatMul) -> list[Step]:
    """MatMul itself gives the operand of lower rank its leading axes."""
    left, right = step.operands
    for operand in (right, left):
        shape = operand.source.shape if isinstance(operand, steps.Reshape) else ()
        if len(shape) >= 2 and operand.shape == (1,) * (len(step.shape) - len(shape)) + shape:
            return [left, right.source] if operand is right else [left.source, right]
    return [left, right]
