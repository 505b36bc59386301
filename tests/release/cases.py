"""The inputs of the stored models, the user's operators in them, and their results by numpy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ort_lite import onnx_op

_random = np.random.default_rng(0)
FEEDS = {
    "x": _random.uniform(0.5, 2, (3, 2000)).astype(np.float32),
    "picks": _random.integers(-2000, 2000, 3000),
    "features": _random.standard_normal((1, 2, 8, 8)).astype(np.float32),
    "rois": np.array([[0, 2, 0, 5, 7]], np.float32),  # columns 2 to 5, and rows 0 to 7
}
_x = FEEDS["x"].astype(np.float64)
BUILT_IN = {
    "scores": _x - np.log(np.exp(_x).sum(1, keepdims=True)),
    "power": (2 * _x + 1) ** 2.5,
    "picked": _x[:, FEEDS["picks"]],
    "pooled": FEEDS["features"][..., 2:6].reshape(1, 2, 2, 4, 2, 2).max((3, 5)),
    **{f"row{row}": _x[row] for row in range(3)},
}
USERS = {"y": 3 * _x + 0.25}
CONTRIB = {"y": 1.5 * _x}
PRIVATE_DOMAINS = {
    "typed": {"y": _x / 2},
    "reference": {"y": _x == _x.max(1, keepdims=True)},
    "foreign": {"y": _x[[0, 1, 2], [7, 0, 1999]][:, None]},
    "fused": {"y": np.sqrt(_x * _x + _x) * _x + _x * _x + _x},
}


def define_operators():
    @onnx_op("release::Affine")
    def affine(x: NDArray[np.float32], *, scale: float = 1.0, shift: float = 0.0) -> NDArray[np.float32]:
        return scale * x + shift

    @affine.standard
    def standard(graph, x, *, scale, shift):
        return graph.call("Add", graph.call("Mul", x, np.float32(scale)), np.float32(shift))

    @onnx_op("ReleaseScale")  # a bare name is in ai.onnx.contrib
    def scale(x: NDArray[np.float32], *, by: float) -> NDArray[np.float32]:
        return by * x

    @onnx_op("release::Halve", output_types=lambda x: [x.dtype])
    def halve(x: NDArray[Any]) -> list[NDArray[Any]]:
        return [x / 2]

    return affine, scale
