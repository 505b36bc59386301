"""``kernels.sort`` and ``kernels.partition``."""

from typing import TypeVar

import numpy as np
import pytest
from authoring import I64, session_for
from numpy.typing import NDArray

from ort_lite import kernels, onnx_op

Number = TypeVar("Number", np.float16, np.float32, np.uint64)


@pytest.mark.parametrize(
    "dtype", [np.float32, *(pytest.param(x, marks=pytest.mark.sweep) for x in (np.float16, np.uint64))]
)
def test_they_agree_with_numpy(dtype):
    @onnx_op("test::Ordered")
    def ordered(x: NDArray[Number], position: I64) -> tuple[NDArray[Number], NDArray[Number]]:
        return np.sort(x), np.partition(x, position)

    @ordered.kernel
    def resize(x, position, first, second):
        whole, split = first.allocate(x.shape), second.allocate(x.shape)
        whole.copy_from(0, x, 0, x.size)
        split.copy_from(0, x, 0, x.size)
        kernels.sort(whole)
        kernels.partition(split, position[0])

    session, _ = session_for(ordered, np.zeros(1, dtype), np.array([0]), outputs=2, kernels="checked")
    random = np.random.default_rng(0)
    for size in [*range(30), 100, 1000, 100_000]:
        rising = np.arange(size) % 60000
        patterns = [random.permutation(rising), rising, rising[::-1], np.minimum(rising, rising[::-1]), rising * 0]
        special = [2**64 - 1, 2**63, 0, 1] if dtype == np.uint64 else [np.nan, np.inf, -np.inf, 0, -1]
        for pattern in [*patterns, random.choice(np.array(special, dtype), size)]:
            x, position = pattern.astype(dtype), random.integers(max(size, 1))
            whole, split = session.run(None, {"x0": x, "x1": np.array([position])})
            np.testing.assert_array_equal(whole, np.sort(x), strict=True)
            for side in (slice(position), slice(position, position + 1), slice(position + 1, None)):
                np.testing.assert_array_equal(np.sort(split[side]), whole[side])
