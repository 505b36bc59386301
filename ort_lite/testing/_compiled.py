"""What checking a body with ``compiled=True`` adds, since it may loop over a size, or sum in an order of its own."""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_lite import TensorSpec
from ort_lite._compiler.refusals import SizeNeeded
from ort_lite._custom_ops.operator import AnyOperator
from ort_lite.testing._cases import Case

_LONGEST_UNROLLED = 7
_LARGEST_STEP = 1 << 24  # elements
_NUDGES = 8


def is_affordable(operator: AnyOperator, attributes: Mapping[str, Any], case: Case, given: Collection[int]) -> bool:
    """Not if a made-up length would be unrolled, or squared by an outer product. ``given`` has the example's."""
    specs = [None if x is None else TensorSpec(x.dtype, x.shape) for x in case]
    if (node := operator._compiled_node(specs, attributes, None)) is None:
        return True
    try:
        opened = node.with_dims(lambda _, dims: [n if n <= _LONGEST_UNROLLED or n in given else None for n in dims])  # type: ignore[operator,union-attr]
        opened.programs("general")
        (program,) = node.programs("general")
    except SizeNeeded:
        return False
    except Exception:  # whether the body refuses the case too is for the check to find
        return True
    return all(math.prod(step.shape) <= _LARGEST_STEP for step in program.steps)  # type: ignore[operator]


def rounding_margin(output: Callable[[Case], NDArray[Any]], case: Case, tolerance: float) -> NDArray[Any]:
    """How far each result moves when the inputs move by ``tolerance``, plus numpy's own rounding error.

    Where the terms of a sum cancel, that is more than ``tolerance`` of the result, in any order of adding them.
    """
    generator, wanted = np.random.default_rng(0), output(case).astype(np.float64)

    def moved_by(change: Callable[[NDArray[Any]], Any]) -> NDArray[Any]:
        try:
            moved = output([np.asarray(change(x)) if x is not None and x.dtype.kind == "f" else x for x in case])
        except Exception:  # the body may refuse the changed inputs
            moved = wanted
        return np.nan_to_num(abs(moved - wanted), posinf=0)

    def nudged(x: NDArray[Any]) -> Any:
        return (x * generator.uniform(1 - tolerance, 1 + tolerance, x.shape)).astype(x.dtype)

    sensitivity: NDArray[Any] = np.max([moved_by(nudged) for _ in range(_NUDGES)], axis=0)
    return sensitivity + moved_by(lambda x: x.astype(np.float64))
