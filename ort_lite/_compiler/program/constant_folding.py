"""Computes steps with numpy, where nothing in them has to wait for a run."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_lite._compiler.program import steps
from ort_lite._compiler.program.expressions import Size
from ort_lite._compiler.program.steps import Special, Step

_LARGEST_FOLDED = 1 << 14  # elements; a larger table is quicker to compute than to compile in and read


def folded(step: Step) -> Step:
    """A small step of constants as one constant, with exactly numpy's values."""
    if not step.is_known or any(math.prod(part.shape) > _LARGEST_FOLDED for part in (step, *step.operands)):  # type: ignore[operator]
        return step
    return steps.constant(array_of(step))


def array_of(result: Step, number: Callable[[Size], Any] = lambda size: size) -> NDArray[Any]:
    """``number`` gives the value of a size."""
    arrays: dict[Step, NDArray[Any]] = {}
    with np.errstate(all="ignore"):
        for step in steps.in_order([result]):
            arrays[step] = np.asarray(compute(step, [arrays[operand] for operand in step.operands], number), step.dtype)
    return arrays[result]


def compute(step: Step, operands: list[NDArray[Any]], number: Callable[[Size], Any] = lambda size: size) -> Any:
    """One step, from the values of its operands."""
    shape = tuple(map(number, step.shape))
    match step:
        case steps.Constant():
            return step.array
        case steps.SizeValue():
            return number(step.size)
        case steps.Range():
            return np.arange(shape[0])
        case steps.Map(function=Special.CAST):
            return operands[0].astype(step.dtype)
        case steps.Map(function=Special.BITS):
            return operands[0].view(step.dtype)
        case steps.Map(function=Special.POSITION):
            return operands[0] % np.maximum(operands[1], 1)
        case steps.Map():
            return step.function(*operands)
        case steps.Reduce():
            start = steps.identity_of(step.function, step.dtype)
            return step.function.reduce(operands[0], step.axes, step.dtype, keepdims=True, initial=start)
        case steps.Scan():
            return step.function.accumulate(operands[0], step.axis, step.dtype)
        case steps.MatMul():
            return operands[0] @ operands[1]
        case steps.Broadcast():
            return np.broadcast_to(operands[0], shape)
        case steps.Reshape():
            return operands[0].reshape(shape)
        case steps.Transpose():
            return operands[0].transpose(step.order)
        case steps.Slice():
            return operands[0].take(number(step.start) + step.stride * np.arange(shape[step.axis]), step.axis)
        case steps.Concatenate():
            return np.concatenate(operands, step.axis)
        case steps.Gather():
            return np.take_along_axis(operands[0], operands[1], step.axis)
        case steps.Places():
            return np.arange(math.prod(shape)).reshape(shape)
        case steps.Unwritten():
            return np.zeros(shape, step.dtype)
        case steps.Update():
            flat = operands[0].flatten()
            (step.function.at if step.function else np.put)(flat, operands[1].ravel(), operands[2].ravel())
            return flat.reshape(shape)
    raise TypeError("an input has no value before a run")
