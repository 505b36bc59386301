"""Inputs to try an operator on."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_lite._base.element_types import STRING, DType, canonical
from ort_lite._base.schema import Schema

Case = list[NDArray[Any] | None]

# On both sides of every vector width, and past the size at which threads share the work.
_SIZES = (0, 1, 3, 17, 67, 1031)
_THREADED_SIZE = 150_001
_SHAPES = (
    (),
    (0,),
    (1,),
    (7,),
    (67,),
    (2, 0),
    (3, 5),
    (33, 33),
    (2, 3, 17),
    (2, 3, 5, 7),
    (_THREADED_SIZE,),
    (389, 389),
)
_MOST_COMBINATIONS = 24


def size_of(case: Case) -> int:
    return sum(array.size for array in case if array is not None)


def _type_combinations(schema: Schema) -> list[list[DType | None]]:
    """Enough of them for each slot to have each of its types once. The runtime's Python API has numpy's own only."""
    chosen, seen = list[Any](), set[Any]()
    for dtypes in itertools.islice(schema.type_combinations(), 100_000):
        novel = {(position, str(dtype)) for position, dtype in enumerate(dtypes)} - seen
        if (novel or not chosen) and all(dtype is None or dtype.isbuiltin == 1 for dtype in dtypes):
            chosen.append(dtypes)
            seen |= novel
    return chosen[:_MOST_COMBINATIONS]


def _random(generator: np.random.Generator, dtype: DType, shape: tuple[int, ...]) -> NDArray[Any]:
    if dtype.kind == "f":
        return np.asarray(generator.standard_normal(shape) * 2).astype(dtype)
    numbers = np.asarray(generator.integers(-9 if dtype.kind == "i" else 0, 2 if dtype.kind == "b" else 10, shape))
    return numbers.astype(str).astype(STRING) if dtype == STRING else numbers.astype(dtype)


def generated(schema: Schema) -> Iterator[Case]:
    """All inputs of a case have one shape, and a variadic slot gets two."""
    generator = np.random.default_rng(0)
    repeats = len(schema.inputs) - schema.fixed_input_count
    for dtypes, shape in itertools.product(_type_combinations(schema), _SHAPES):
        yield [None if dtype is None else _random(generator, dtype, shape) for dtype in dtypes + dtypes[-1:] * repeats]


def variations(schema: Schema, example: Case) -> Iterator[Case]:
    """The example in other types, and with each of its lengths changed wherever that length occurs."""
    for dtypes in _type_combinations(schema):
        wanted = [dtypes[min(position, len(dtypes) - 1)] for position in range(len(example))]
        yield [
            None if array is None or dtype is None else _cast(array, dtype)
            for array, dtype in zip(example, wanted, strict=True)
        ]
    for length in lengths_in(example):
        repeated = max(array.shape.count(length) for array in example if array is not None)
        rest = max(
            array.size // length ** array.shape.count(length)
            for array in example
            if array is not None and length in array.shape
        )
        threaded = int((_THREADED_SIZE / max(rest, 1)) ** (1 / repeated)) + 1
        for size in {*(size for size in _SIZES if size < threaded), threaded}:
            yield resized(example, length, size)


def lengths_in(case: Case) -> list[int]:
    return sorted({length for array in case if array is not None for length in array.shape if length}, reverse=True)


def resized(case: Case, length: int, size: int) -> Case:
    def resize(array: NDArray[Any]) -> NDArray[Any]:
        for axis in (axis for axis, found in enumerate(array.shape) if found == length):
            array = array.take(np.arange(size) % length, axis)
        return array

    return [None if array is None else resize(array) for array in case]


def _cast(array: NDArray[Any], dtype: DType) -> NDArray[Any]:
    if canonical(array.dtype) == dtype:
        return array
    if dtype == STRING:
        return array.astype(str).astype(STRING)
    with np.errstate(all="ignore"):
        return (np.zeros(array.shape) if canonical(array.dtype) == STRING else array).astype(dtype)


def as_case(inputs: Sequence[Any]) -> Case:
    return [None if given is None else np.asarray(given) for given in inputs]
