"""Tensors that are made from attributes and sizes, or drawn at random."""

import math
from collections.abc import Sequence

import numpy as np

from ort_lite.graphs._definitions.arrays import arange, require, tensor
from ort_lite.graphs._definitions.calls import DTypes
from ort_lite.graphs._definitions.node import Node
from ort_lite.graphs._definitions.operators.arithmetic import scalar
from ort_lite.graphs._definitions.operators.normalizations import trains_in_an_old_version
from ort_lite.graphs._definitions.sizes import larger, numbers_in
from ort_lite.graphs._definitions.table import Size, Tensor, defines

defines("Shape", widens=False)(lambda x, *, start=0, end=None: tensor(list(x.shape[start:end]), np.int64))
defines("Size", widens=False)(lambda x: tensor(x.size, np.int64))


def _holds_no_numbers(node: Node, dtypes: DTypes) -> str | None:
    return next((f"it has a {name}" for name in node.given if name.startswith(("value_string", "sparse"))), None)


@defines("Constant", unless=_holds_no_numbers)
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


@defines("ConstantOfShape", sizes=(0,))
def _constant_of_shape(shape: list[Size], *, value: Tensor = None) -> Tensor:
    return np.broadcast_to(scalar(tensor(np.float32(0) if value is None else value), "the value"), shape)


@defines("Range", sizes=(0, 1, 2), lists_sizes=False)
def _range(start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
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


# With a seed, onnx's own random operators give the same numbers in every run.


@defines("RandomNormal", compiles=False)
@defines("RandomNormalLike", compiles=False)
def _normal(like: Tensor = None, *, mean: float, scale: float, node: Node) -> Tensor:
    return node.random.standard_normal(node["shape"] if like is None else like.shape) * scale + mean


@defines("RandomUniform", compiles=False)
@defines("RandomUniformLike", compiles=False)
def _uniform(like: Tensor = None, *, low: float, high: float, node: Node) -> Tensor:
    return node.random.uniform(low, high, node["shape"] if like is None else like.shape)


defines("Bernoulli", compiles=False)(lambda chances, *, node: node.random.binomial(1, chances))


@defines("Dropout", compiles=False, unless=trains_in_an_old_version)
def _dropout(x: Tensor, ratio: Tensor = None, training: Tensor = None, *, node: Node) -> tuple[Tensor, Tensor]:
    if not training:
        return x, np.ones(x.shape, bool)
    dropped = 0.5 if ratio is None else ratio.item()
    kept = node.random.uniform(0, 1, x.shape) >= dropped
    return x * kept / (1 - dropped), kept
