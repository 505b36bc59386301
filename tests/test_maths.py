import math
from typing import TypeVar

import numpy as np
import pytest
from authoring import Float, run
from numpy.typing import NDArray

from ort_lite import erf, onnx_op
from support import ulps

FUNCTIONS = [np.exp, np.expm1, np.log, np.log1p, np.tanh, np.sin, np.cos, np.sqrt, erf]
Number = TypeVar("Number", np.float32, np.float64, np.int8, np.int64, np.uint16)


def everywhere(dtype, count=40_000):
    """Random bit patterns, every special value, and dense samples where the functions bend or cancel."""
    generator, info = np.random.default_rng(0), np.finfo(dtype)
    patterns = np.frombuffer(generator.bytes(count * info.dtype.itemsize), dtype)
    edges = np.array([0, 0.5, 1, 1.5, 2.5, info.tiny, info.smallest_subnormal, info.max, np.inf, np.nan], dtype)
    dense = [generator.uniform(-limit, limit, count) for limit in (1, 5, 110, 760)]
    zeros_of_sine = np.pi / 2 * generator.integers(1, 100_000, count)
    with np.errstate(all="ignore"):
        return np.concatenate([patterns, edges, -edges, *dense, zeros_of_sine], dtype=dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_functions_are_within_four_ulps(dtype):
    @onnx_op("test::Functions", elementwise=True)
    def functions(x: NDArray[Float]) -> tuple[(NDArray[Float],) * len(FUNCTIONS)]:
        return tuple(function(x) for function in FUNCTIONS)

    x = everywhere(dtype)
    for function, found in zip(
        FUNCTIONS, run(functions, x, outputs=len(FUNCTIONS), kernels="compiled", threads=2), strict=True
    ):
        with np.errstate(all="ignore"):
            wide = (
                np.array([math.erf(item) for item in x.tolist()])
                if function is erf
                else function(x.astype(np.longdouble))
            )
        assert ulps(found, wide).max() <= 4, function.__name__


EXACT = [
    lambda x, y: x + y * x - y,
    lambda x, y: -abs(x),
    lambda x, y: np.where((x < y) | ~(x != 3), x, y),
    lambda x, y: np.minimum(x, y) + 0,
    lambda x, y: np.maximum(x, y) + 0,
    lambda x, y: np.clip(x, 1, 5),
    lambda x, y: np.floor(x),
    lambda x, y: np.ceil(x),
    lambda x, y: np.sign(x),
    lambda x, y: x * (y >= 2),
    lambda x, y: x**2,
    lambda x, y: x // y,
    lambda x, y: x % y,
    lambda x, y: (x > 1000).astype(x.dtype),
]


@pytest.mark.parametrize("dtype", Number.__constraints__)
def test_exact_operations_match_the_body(dtype):
    @onnx_op("test::Exact", elementwise=True)
    def exact(x: NDArray[Number], y: NDArray[Number]) -> tuple[(NDArray[Number],) * len(EXACT)]:
        return tuple(function(x, y) for function in EXACT)

    if np.dtype(dtype).kind == "f":
        values = np.array([np.nan, np.inf, -np.inf, 0, 0.3, -0.3, 1, -1, 2.5, -2.5, 3, 7, 1e9 + 0.5, -1e30], dtype)
    else:
        values = np.array([0, 1, -1, 2, 3, -7, 100, np.iinfo(dtype).min, np.iinfo(dtype).max]).astype(dtype)
    results = run(exact, values[:, None], values, outputs=len(EXACT), kernels="compiled")
    for position, (function, found) in enumerate(zip(EXACT, results, strict=True)):
        with np.errstate(all="ignore"):
            expected = np.broadcast_to(function(values[:, None], values), found.shape)
        np.testing.assert_array_equal(found, expected, str(position), strict=True)
