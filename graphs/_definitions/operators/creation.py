"""Tensors that are made from attributes and sizes."""

import math
from collections.abc import Sequence

import numpy as np

from ort_lite.graphs._definitions.arrays import arange, require, tensor
from ort_lite.graphs._definitions.operators.arithmetic import scalar
from ort_lite.graphs._definitions.sizes import larger, numbers_in
from ort_lite.graphs._definitions.table import Size, Tensor, means

means("Shape", widens=False)(lambda x, *, start=0, end=None: tensor(list(x.shape[start:end]), np.int64))
means("Size", widens=False)(lambda x: tensor(x.size, np.int64))


@means("Constant")
def _constant(
    *,
    value: Tensor = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Tensor:
    options = [(value, None), (value_float, "f4"), (value_floats, "f4"), (value_int, "i8"), (value_ints, "i8")]
    given = [np.asarray(option, dtype) for option, dtype in options if option is not None]
    if len(given) != 1:
        raise ValueError(f"a Constant needs one value, but has {len(given)}")
    return tensor(given[0])


@means("ConstantOfShape", sizes=(0,))
def _constant_of_shape(shape: list[Size], *, value: Tensor = None) -> Tensor:
    return np.broadcast_to(scalar(tensor(np.float32(0) if value is None else value), "the value"), shape)


@means("Range", sizes=(0, 1, 2), lists_sizes=False)
def _range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    start, limit, delta = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
    first, last, step = (_whole_if_it_is(numbers_in(x)[0]) for x in (start, limit, delta))
    require(step != 0, "the delta of a Range is 0")
    if any(isinstance(number, float) for number in (first, last, step)):
        count = math.ceil((float(last) - float(first)) / float(step))
    else:
        count = -((first - last) // step) if step < 0 else (last - first + step - 1) // step
    return start + arange(larger(count, 0)).astype(start.dtype) * delta


def _whole_if_it_is(number: Size) -> Size:
    return int(number) if isinstance(number, float) and number.is_integer() else number
