"""Complex steps, which only the tracer knows. Each stands for a pair of real ones, and only those reach a program.

Arithmetic makes a ``pair`` of its two results. Views, gathers, sums and the like treat both parts alike, so the
tracer records them as for any other type, and ``parts`` repeats them on each part when one is needed:

    >>> x, y = (steps.Input((), np.dtype(np.float32), (6,), position) for position in range(2))
    >>> z = steps.reduce(np.add, steps.reshape(pair(x, y), (2, 3)), [1])
    >>> z.dtype, parts(z)[1] is steps.reduce(np.add, steps.reshape(y, (2, 3)), [1])
    (dtype('complex64'), True)
"""

import weakref
from collections.abc import Sequence

import numpy as np

from ort_lite._base.element_types import DType
from ort_lite._compiler.program import constant_folding, steps
from ort_lite._compiler.program.program import name_of
from ort_lite._compiler.program.steps import Special, Step
from ort_lite._compiler.tracing.assumptions import refuse

ON_PARTS = "compute with its .real, its .imag or its np.abs"
_PAIR = np.frompyfunc(complex, 2, 1)  # a ufunc, so that constants fold
_MOVING = (*steps.VIEWS, steps.Concatenate, steps.Gather)
_parts: weakref.WeakKeyDictionary[Step, tuple[Step, Step]] = weakref.WeakKeyDictionary()


def is_complex(step: Step) -> bool:
    return step.dtype.kind == "c"


def part_type(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


def pair(real: Step, imaginary: Step) -> Step:
    """Both have one shape, and are float32 or float64."""
    dtype = np.promote_types(real.dtype, np.complex64)
    return constant_folding.folded(steps.Map((real, imaginary), dtype, real.shape, _PAIR))


def parts(whole: Step) -> tuple[Step, Step]:
    pending = [whole]
    while pending:  # with no recursion, since assignments may form a long chain
        step = pending.pop()
        if missing := [x for x in step.operands if is_complex(x) and x not in _parts]:
            pending += [step, *missing]
        elif step not in _parts:
            real, imaginary = map(constant_folding.folded, _split(step))
            _parts[step] = real, imaginary
    return _parts[whole]


def cast(source: Step, dtype: DType) -> Step:
    """As in numpy, a real type takes the real part, and bool looks at both."""
    if not is_complex(source) or dtype.kind == "c":
        return steps.cast(source, dtype)
    real, imaginary = (steps.cast(part, dtype) for part in parts(source))
    return steps.Map((real, imaginary), dtype, source.shape, np.bitwise_or) if dtype.kind == "b" else real


def _split(step: Step) -> Sequence[Step]:
    dtype = part_type(step.dtype)
    match step:
        case steps.Constant():
            return steps.constant(step.array.real), steps.constant(step.array.imag)
        case steps.Map() if step.function is _PAIR:
            return step.operands
        case steps.Map(function=Special.CAST) if not is_complex(step.source):
            return steps.cast(step.source, dtype), steps.broadcast(steps.constant(0, dtype), step.shape)
        case steps.MatMul():
            (a, b), (c, d) = (_parts[operand] for operand in step.operands)
            ac, bd, ad, bc = (steps.MatMul(two, dtype, step.shape) for two in ((a, c), (b, d), (a, d), (b, c)))
            return steps.Map((ac, bd), dtype, step.shape, np.subtract), steps.Map((ad, bc), dtype, step.shape, np.add)
    moves = isinstance(step, _MOVING) or (isinstance(step, steps.Update) and step.function is None)
    if not moves and getattr(step, "function", None) not in (Special.CAST, np.where, np.add):
        refuse(f"{name_of(step)} of a complex array", ON_PARTS)
    return [_repeated(step, [_parts[x][side] if is_complex(x) else x for x in step.operands]) for side in range(2)]


def _repeated(step: Step, operands: Sequence[Step]) -> Step:
    """The same step on real operands, in its simplest form."""
    match step:
        case steps.Broadcast():
            return steps.broadcast(operands[0], step.shape)
        case steps.Reshape() if not isinstance(step, steps.Windows):
            return steps.reshape(operands[0], step.shape)
        case steps.Transpose():
            return steps.transpose(operands[0], step.order)
        case steps.Slice():
            return steps.slice_of(operands[0], step.axis, step.start, step.shape[step.axis], step.stride)
    return steps.with_operands(step, operands, dtype=part_type(step.dtype))
