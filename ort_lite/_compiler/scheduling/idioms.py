"""Replaces a sum with 1 by a function that is quicker, since the sum rounds away what is costly to get right.

``1 + exp(x)``, as in a sigmoid, needs no subnormal powers. ``1 + erf(x)``, as in GELU, needs no series near 0.
"""

from collections import Counter

import numpy as np

from ort_lite._compiler.maths.exponentials import one_plus_exp
from ort_lite._compiler.maths.functions import erf, one_plus_erf
from ort_lite._compiler.program import steps
from ort_lite._compiler.program.program import Program
from ort_lite._compiler.program.steps import Step
from ort_lite._compiler.program.substitution import Substitution

_PLUS_ONE = {np.exp: one_plus_exp, erf: one_plus_erf}
_ONE = steps.constant(1, np.float32)


def with_idioms(program: Program) -> Program:
    """A function whose result something else reads stays as it is."""
    readers = Counter([*program.results, *(operand for step in program.steps for operand in step.operands)])
    substitution = Substitution({})
    for step in program.steps:
        if isinstance(step, steps.Map) and step.function is np.add and _ONE in step.operands:
            term: Step = step.operands[step.source is _ONE]
            if isinstance(term, steps.Map) and term.function in _PLUS_ONE and readers[term] == 1:
                operands = (substitution(term.source),)
                substitution.made[step] = steps.Map(operands, step.dtype, step.shape, _PLUS_ONE[term.function])
    return substitution.program(program) if substitution.made else program
